"""The fork server, which imports torch once for all ranks. This module must not import it.

It hides the GPUs and blocks signals, so it is not the one that ``multiprocessing`` gives the
caller's own processes.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing import forkserver, resource_tracker, util
from threading import current_thread, main_thread

#: Forking is unsafe on macOS, and absent on Windows.
CAN_FORK = sys.platform == "linux"
#: What schedulers send before they end a job, and a terminal as it closes.
STOP_SIGNALS = () if sys.platform == "win32" else (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
#: A CPU run must not see a GPU: a device mesh would open NCCL groups on it.
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1"}
# By default, glibc returns each step's tensors to the system, and the next step faults them in.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
_servers = defaultdict[tuple[int, str | None], forkserver.ForkServer](forkserver.ForkServer)


def _server(number: int) -> forkserver.ForkServer:
    """Ranks on simulated GPUs need a server that was started with the simulator's library."""
    return _servers[number, os.environ.get("EVERYRANK_SIMULATOR_HOLLOW")]


def ensure_running(number: int = 0) -> None:
    """Start it, unless it runs already. It does its imports while this process goes on.

    The children of one server share its hash seed. Each ``number`` is another server.
    """
    keep_socket_paths_short()
    extras = ["torchvision"] if "torchvision" in sys.modules else []
    _server(number).set_forkserver_preload(["everyrank.launch.preload", *extras])
    # A signal to the whole job must spare the server, or ranks that are saving would seem dead.
    # It inherits the blocked signals, and ends by itself after the launcher.
    for start in (resource_tracker.ensure_running, _server(number).ensure_running):
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        with environment({**_KEEP_MEMORY, **os.environ, **NO_GPUS}), starting(number):
            start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def keep_socket_paths_short() -> None:
    """A socket's path has room for about 100 bytes, and a scheduler's ``TMPDIR`` can be longer.

    multiprocessing makes one folder for the sockets of a process and its children, at first use.
    """
    folder = tempfile.gettempdir()
    if sys.platform != "win32" and len(os.fsencode(folder)) > 60:
        tempfile.tempdir = "/tmp"
        try:
            util.get_temp_dir()
        finally:
            tempfile.tempdir = folder


@contextmanager
def on_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Handle them inside. SIGHUP stays ignored under ``nohup``."""
    with ExitStack() as restore:
        # Only the main thread can handle signals, and Ray Train runs a rank in another.
        for number in STOP_SIGNALS if current_thread() is main_thread() else ():
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def starting(number: int = 0) -> Iterator[None]:
    """Start processes inside: from that server, and without running the program's top level."""
    with ExitStack() as restore:
        restore.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = types.ModuleType("__main__")
        method = multiprocessing.get_start_method(allow_none=True)  # a start would settle it
        restore.callback(multiprocessing.set_start_method, method, force=True)
        name = "connect_to_new_process"
        restore.callback(setattr, forkserver, name, getattr(forkserver, name))
        setattr(forkserver, name, _server(number).connect_to_new_process)
        yield


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {key: os.environ.get(key) for key in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for key, value in before.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value

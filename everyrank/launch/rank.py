"""The life of one rank: what happens before and after the program's own function."""

import faulthandler
import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, NoReturn

import cloudpickle
import torch

from everyrank.errors import BadInput, Failure, Stopped
from everyrank.launch import connecting, server, waiting


@dataclass(frozen=True)
class Returned:
    pickled: bytes
    gpu_bytes: int  # all that the rank ever allocated on a GPU


@dataclass(frozen=True)
class Raised:
    summary: str
    trace: str
    waited: waiting.Waited | None = None
    #: The error itself, if it is a refusal or a stop. Others may not survive pickling.
    failure: Failure | None = None


@dataclass(frozen=True)
class Stuck:
    trace: str


#: To the launcher. It is ``None`` in a process that our launcher did not start.
_reports: Connection | None = None
_sending = threading.Lock()


def has_our_launcher() -> bool:
    return _reports is not None


def _report(message: Returned | Raised | Stuck | str) -> None:
    """Text is output for the launcher to print, which is in no log."""
    assert _reports
    with _sending:
        _reports.send(message)


@functools.cache
def _spool() -> IO[bytes]:
    """One file with no name for the rank's whole life, since a child process may keep it open."""
    return tempfile.TemporaryFile("a+b", buffering=0)


@contextmanager
def unlogged() -> Iterator[None]:
    """What is printed inside reaches the terminal afterwards, and not the rank's log.

    The log is in ``--out``, which people publish. Use this around what may print their data.
    """
    if not has_our_launcher():  # only our launcher keeps logs
        yield
        return
    sys.stdout.flush()
    log, spool = os.dup(1), _spool()
    _point_output_at(spool.fileno())
    try:
        yield
    finally:
        sys.stdout.flush()
        _point_output_at(log)
        os.close(log)
        spool.seek(0)
        if printed := spool.read():
            spool.truncate(0)
            _report(printed.decode(errors="replace"))


def _point_output_at(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def return_now(value: Any) -> NoReturn:
    """End a rank of our launcher from any thread, as if its function had returned ``value``."""
    _report(Returned(cloudpickle.dumps(value), 0))
    os._exit(0)


def call(fn: Callable[..., Any], args: Sequence[Any]) -> Returned:
    # A DataLoader worker that is spawned has to import the program, and would run all of it.
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
    multiprocessing.set_start_method(method, force=True)
    server.keep_socket_paths_short()
    with connecting.guarded():
        value = fn(*args)
    gpu_bytes = 0
    if torch.cuda.is_initialized():
        stats = map(torch.cuda.memory_stats, range(torch.cuda.device_count()))
        gpu_bytes = sum(gpu.get("allocated_bytes.all.allocated", 0) for gpu in stats)
    return Returned(cloudpickle.dumps(value), gpu_bytes)


def main(env: dict[str, str], log: Path, orders: Connection, reports: Connection) -> None:
    """The entry point of a rank that our launcher started."""
    global _reports
    _reports = reports
    _die_with_launcher()
    _write_output_to(log)
    os.environ.clear()
    os.environ.update(env)
    torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    if sys.platform == "linux" and env.get("CUDA_VISIBLE_DEVICES") == "-1":
        # When the ranks fill the cores, gloo's threads lose time by interrupting each other.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.seed()  # forked ranks would otherwise share one random state, unlike torchrun's
    torch.distributed.set_debug_level_from_env()
    report: Returned | Raised
    try:
        job = orders.recv_bytes()
        threading.Thread(target=_tell_where_stuck, args=(orders,), daemon=True).start()
        fn, args = cloudpickle.loads(job)
        # RPC sends a function or class by name, and the receiver looks for it in __main__.
        vars(sys.modules["__main__"]).update(getattr(fn, "__globals__", {}))
        report = call(fn, args)
    except BaseException as error:
        summary = "".join(traceback.format_exception_only(error)).strip()
        trace = "".join(traceback.format_exception(error)).rstrip()
        failure = error if isinstance(error, BadInput | Stopped) else None
        report = Raised(summary, trace, waiting.in_error(error), failure)
    with suppress(OSError):  # a full disk must not hide the report
        sys.stdout.flush()
        sys.stderr.flush()
    _report(report)
    if isinstance(report, Raised):
        os._exit(1)  # an orderly exit can wait for ever on the other ranks


def _die_with_launcher() -> None:
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the fork server blocks some
    os.setpgid(0, 0)  # Ctrl-C reaches the launcher alone, and loader workers die with their rank
    if sys.platform == "linux":
        import fcntl

        # The kernel kills the group when the launcher's end of this pipe closes, even if the
        # rank is stopped or never releases the GIL. Elsewhere, _tell_where_stuck does it.
        launcher = multiprocessing.parent_process()
        assert launcher is not None
        fcntl.fcntl(launcher.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(launcher.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(launcher.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _write_output_to(log: Path) -> None:
    with log.open("ab") as file:
        _point_output_at(file.fileno())
    sys.stdout = sys.stderr = os.fdopen(1, "w", 1, "utf-8", "backslashreplace", closefd=False)
    faulthandler.enable()


def main_thread_stack() -> str:
    """Where the rank's function is at this moment, as a traceback. Another thread calls it."""
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    ours = max(i for i, frame in enumerate(stack) if frame.filename == __file__)
    return "".join(traceback.format_list(stack[ours + 1 :])).rstrip()


def _tell_where_stuck(orders: Connection) -> None:
    try:
        while True:
            orders.recv_bytes()
            _report(Stuck(main_thread_stack()))
    except (EOFError, OSError):  # the launcher is gone
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

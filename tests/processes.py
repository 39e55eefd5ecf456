"""Starting programs as users do, in processes of their own."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from everyrank import catalog

# What was on the path stays: the simulated GPUs start from there.
_PATH = os.pathsep.join(filter(None, [str(catalog.ROOT), os.environ.get("PYTHONPATH")]))
ENV = {**os.environ, "PYTHONPATH": _PATH, "PYTHONUTF8": "1"}


@contextmanager
def started(*command, env=ENV, **options):
    """A process that is ended on the way out, with all that it started."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}
    with subprocess.Popen(list(map(str, command)), env=env, encoding="utf-8", **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in family(process):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def finished(*command, timeout=300, **options):
    """The exit status and the output."""
    with started(*command, **options) as process:
        output = process.communicate(timeout=timeout)[0]
        return process.returncode, output


def python(*arguments, **options):
    return finished(sys.executable, *arguments, **options)


def torchrun_command(folder, nproc, *arguments):
    """One node. ``--standalone`` listens on every interface, and this form on loopback only."""
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", folder / "rendezvous"]
    rendezvous += ["--rdzv-conf", "store_type=file", "--local-addr", "127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", nproc]
    return [*launcher, *rendezvous, *arguments]


def torchrun(folder, nproc, *arguments, env=ENV):
    env = {**env, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    return finished(*torchrun_command(folder, nproc, *arguments), env=env, cwd=folder)


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def survivors(processes, patience=15):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + patience
    while (left := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left

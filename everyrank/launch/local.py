"""Starting ranks on this machine, relaying their output and watching them."""

import importlib
import io
import marshal
import multiprocessing
import os
import shlex
import signal
import sys
import time
import types
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle

from everyrank.errors import RankFailure, Stopped, printable
from everyrank.launch import devices, server, store
from everyrank.launch import rank as rank_side
from everyrank.launch.blame import Died, Outcome, blame, is_at_fault
from everyrank.launch.rank import Raised, Returned, Stuck
from everyrank.launch.waiting import Waited, timeout_line

#: Seconds in which, after one rank fails, those that waited with it fail too.
GRACE = 1.5


def prepare(device_type: str) -> Any:
    """The multiprocessing context for ranks. The first call starts the fork server's imports."""
    if not server.CAN_FORK or device_type == "cuda":  # CUDA does not survive a fork
        return multiprocessing.get_context("spawn")
    server.ensure_running()
    return multiprocessing.get_context("forkserver")


def log_names(nproc: int) -> list[str]:
    """The files that :func:`launch` writes in its ``logs``."""
    return ["launcher.log", *(f"rank{rank}.log" for rank in range(nproc))]


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle knows plain modules only, and torch.backends.cudnn and others are subclasses.
        if isinstance(obj, types.ModuleType) and sys.modules.get(obj.__name__) is obj:
            return importlib.import_module, (obj.__name__,)
        # From 3.1.3 it drops the code's file name, and tracebacks would show no source.
        if isinstance(obj, types.CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


class _Rank:
    """The launcher's handle on one rank."""

    def __init__(
        self, context: Any, rank: int, env: dict[str, str], logs: Path, server_number: int
    ) -> None:
        self.rank = rank
        self.outcome: Outcome | None = None
        self.log = logs / f"rank{rank}.log"
        self.log.touch()
        self.start = self.printed = self.log.stat().st_size
        orders, self.orders = context.Pipe(duplex=False)
        self.reports, reports = context.Pipe(duplex=False)
        env = {**env, "RANK": str(rank), "LOCAL_RANK": str(rank)}
        self.process = context.Process(target=rank_side.main, args=(env, self.log, orders, reports))
        with server.starting(server_number):
            self.process.start()
        orders.close()
        reports.close()

    def send(self, message: bytes) -> None:
        with suppress(OSError):  # a dead rank is reported by poll()
            self.orders.send_bytes(message)

    def poll(self) -> Outcome | None:
        alive = self.process.is_alive()
        while self.outcome is None and (report := self._receive()):
            if isinstance(report, str):
                for line in report.expandtabs().splitlines():
                    print(f"[rank {self.rank}] {printable(line)}", flush=True)
            else:
                self.outcome = report
        if self.outcome is None and not alive:
            self.outcome = Died(self.process.exitcode, self.output())
        return self.outcome

    def _receive(self) -> Outcome | str | None:
        with suppress(EOFError, OSError):
            if self.reports.poll():
                return self.reports.recv()
        return None

    def output(self) -> str:
        return self._read(self.start).decode(errors="replace")

    def _read(self, offset: int) -> bytes:
        with self.log.open("rb") as file:
            file.seek(offset)
            return file.read()

    def print_output(self) -> None:
        new = self._read(self.printed)
        if self.outcome is None:
            new = new[: new.rfind(b"\n") + 1]
        self.printed += len(new)
        for line in new.decode(errors="replace").splitlines():
            print(f"[rank {self.rank}] {line}", flush=True)

    def end(self) -> None:
        if isinstance(self.outcome, Returned):
            self.process.join(GRACE)
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.orders.close()
        self.reports.close()


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any],
    *,
    nproc: int,
    device_type: str,
    timeout: timedelta,
    logs: Path,
    pass_signals: bool = False,
    rank_variables: Callable[[int], dict[str, str]] = lambda rank: {},
    hash_seeds: int = 1,
    simulated: bool = False,
) -> list[Returned]:
    """Each rank's result.

    :param hash_seeds: how many different ones forked ranks have. Under torchrun each has its own.
    :param simulated: ``os.environ`` has simulated GPUs, which a forked process can use.
    """
    job = io.BytesIO()
    Pickler(job).dump((fn, args))
    context = prepare("cpu" if simulated else device_type)
    if context.get_start_method() == "forkserver":
        for number in range(1, min(hash_seeds, nproc)):
            server.ensure_running(number)
    meeting = store.host(store.LOOPBACK, timeout)
    env = {
        "OMP_NUM_THREADS": str(max(1, devices.cores() // nproc)),
        **os.environ,
        **store.variables(store.LOOPBACK, meeting.port),
        **store.loopback_variables(),
        **(server.NO_GPUS if device_type == "cpu" else {}),
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
    }
    logs.mkdir(exist_ok=True)
    (verdict := logs / "launcher.log").unlink(missing_ok=True)
    ranks: list[_Rank] = []
    passed: list[int] = []
    with ExitStack() as cleanup:
        for number in range(nproc):
            variables = env | rank_variables(number)
            ranks.append(_Rank(context, number, variables, logs, number % hash_seeds))
            cleanup.callback(ranks[-1].end)
        if pass_signals:
            cleanup.enter_context(server.on_stop_signals(partial(_pass_on, ranks, passed)))
        for rank in ranks:
            rank.send(job.getvalue())
        outcomes = _watch(ranks, timeout.total_seconds())
    for rank in ranks:
        rank.print_output()
    returned = [rank.outcome for rank in ranks if isinstance(rank.outcome, Returned)]
    if len(returned) < nproc:
        failure = blame(outcomes)
        if passed and not isinstance(failure, Stopped):  # it came before or after the steps
            failure = Stopped.by_signal(passed[0])
        if isinstance(failure, RankFailure) and not failure.raised:
            with suppress(OSError):  # the failure may well be a full disk
                verdict.write_text(f"{failure}\n", "utf-8", "backslashreplace")
                command = f"everyrank diagnose {shlex.quote(str(logs))}"
                failure.add_note(f"For the usual cause and fix, run: {command}")
        raise failure
    return returned


def _pass_on(ranks: list[_Rank], passed: list[int], number: int, _: object) -> None:
    passed.append(number)
    for rank in ranks:
        if rank.outcome is None:
            with suppress(ProcessLookupError):
                os.kill(rank.process.pid, number)


def _watch(ranks: list[_Rank], timeout: float) -> list[tuple[int, Outcome]]:
    """Wait until every rank has returned, or until it is clear which one failed."""
    outcomes: list[tuple[int, Outcome]] = []
    deadline = float("inf")
    while (running := [r for r in ranks if r.outcome is None]) and time.monotonic() < deadline:
        # Output comes in rank order: the lowest rank that still runs is live, the rest wait.
        for rank in ranks[: running[0].rank + 1]:
            rank.print_output()
        wait([rank.reports for rank in running], 0.1)
        for rank in running:
            if outcome := rank.poll():
                outcomes.append((rank.rank, outcome))
                patience = timeout + GRACE if isinstance(outcome, Returned) else GRACE
                deadline = min(deadline, time.monotonic() + patience)
        if any(is_at_fault(outcome) for _, outcome in outcomes):
            return outcomes
    for rank in running:
        rank.send(b"where are you?")
    for rank in running:
        wait([rank.reports], GRACE)
        rank.outcome = rank.poll() or Stuck("")
        # NCCL's watchdog logs a timeout some time before it aborts the rank.
        if isinstance(rank.outcome, Stuck) and (line := timeout_line(rank.output())):
            rank.outcome = Raised(line, rank.outcome.trace, Waited.TIMED_OUT)
        outcomes.append((rank.rank, rank.outcome))
    return outcomes

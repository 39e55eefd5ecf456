"""Running a reader's code on several ranks, under the guard and a watchdog."""

import io
import multiprocessing
import os
import pickle
import re
import runpy
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np
import psutil

from everyrank.errors import BadInput, RankFailure
from everyrank.launch import local, server
from everyrank.tools import watchdog
from everyrank.tools.guard import Guard
from everyrank.tools.watchdog import Watchdog

Result = TypeVar("Result")
#: A context in which a rank runs the script. It yields the object that it fills as the script runs.
Observer = Callable[[Watchdog], AbstractContextManager[Result]]

_PACKAGE = re.escape(str(Path(__file__).parents[1]))
#: A frame of the launcher or of a tool, with its lines of source. A puzzle's script is neither.
_OUR_FRAME = re.compile(
    rf'^  File "(?:{_PACKAGE}/(?:launch|simulator|tools)/(?!puzzle/puzzles/)|<frozen runpy>)'
    r".*\n?(?:    .*\n?)*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Job:
    """One start of the ranks. If one fails, it raises :class:`RankFailure` without our frames.

    A job that its watchdog stopped does not raise: ask :meth:`timed_out` and :meth:`stack`.
    """

    #: For the ranks' logs and the watchdog's files. The guard must let writes to it through.
    folder: Path
    guard: Guard
    nproc: int
    #: The seconds after which a rank that has made no progress stops the job.
    timeout: float
    device_type: str = "cpu"
    #: The environment of simulated GPUs, if the ranks are to have those.
    simulator: Mapping[str, str] | None = None

    def run_script(
        self,
        argv: Sequence[str],
        observer: Observer[Result],
        output: TextIO | None = None,
        hash_seeds: int | None = None,
    ) -> list[Result]:
        """Run it as torchrun would. Each rank returns what its observer yielded."""
        with redirect_stdout(output or io.StringIO()), server.environment(self.simulator or {}):
            return self.call(
                partial(_run_script, argv, observer),
                rank_variables=self._torchrun_variables,
                hash_seeds=hash_seeds or self.nproc,
                simulated=self.simulator is not None,
            )

    def call(self, work: Callable[[Watchdog], Result], **launch_options: Any) -> list[Result]:
        """What ``work`` returns on each rank, or the watchdog's ``result`` on a stopped one."""
        __tracebackhide__ = True
        try:
            returned = local.launch(
                self._run_rank,
                (work,),
                nproc=self.nproc,
                device_type=self.device_type,
                timeout=timedelta(seconds=2 * self.timeout),  # so that the watchdog comes first
                logs=self.folder,
                **launch_options,
            )
        except RankFailure as error:
            if isinstance(error.raised, BadInput):
                raise error.raised from None
            raise RankFailure(without_our_frames(str(error)), error.ranks) from None
        return [pickle.loads(rank.pickled) for rank in returned]

    def timed_out(self) -> set[int]:
        return watchdog.ranks_with(self.folder, watchdog.TIMED_OUT)

    def deadlocked(self) -> bool:
        return bool(watchdog.ranks_with(self.folder, watchdog.DEADLOCK))

    def stack(self, rank: int) -> str:
        """Where the rank was when it was stopped. Empty if it had ended."""
        file = self.folder / f"{watchdog.STACK}.{rank}"
        return without_our_frames(file.read_text("utf-8")) if file.exists() else ""

    def output(self, rank: int) -> str:
        return (self.folder / f"rank{rank}.log").read_text("utf-8", "replace")

    def _torchrun_variables(self, rank: int) -> dict[str, str]:
        """Those that our launcher does not set. Lightning knows torchrun by the run's id."""
        variables = {
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "ROLE_NAME": "default",
            "ROLE_RANK": str(rank),
            "ROLE_WORLD_SIZE": str(self.nproc),
            "TORCHELASTIC_MAX_RESTARTS": "0",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_RUN_ID": "everyrank",
        }
        if self.device_type == "cpu":  # or Accelerate and the Trainer would each train alone
            variables["ACCELERATE_USE_CPU"] = "true"
        return variables

    def _run_rank(self, work: Callable[[Watchdog], Result]) -> Result:
        rank = int(os.environ["RANK"])
        self.guard.enter(rank)
        own_watchdog = Watchdog(self.folder, rank, self.nproc, self.timeout)
        try:
            result = work(own_watchdog)
        except BaseException:
            own_watchdog.finish(failed=True)
            raise
        own_watchdog.finish(failed=False)
        return result


def _run_script(argv: Sequence[str], observer: Observer[Result], own_watchdog: Watchdog) -> Result:
    # What a new interpreter would have, and a forked one has not.
    np.random.seed()
    multiprocessing.set_start_method(None, force=True)
    sys.argv = list(argv)
    sys.path[0] = str(Path(argv[0]).resolve().parent)
    with observer(own_watchdog) as result:
        own_watchdog.result = result
        try:
            runpy.run_path(argv[0], run_name="__main__")
        except SystemExit as error:
            if error.code:
                raise
    return result


def without_our_frames(traceback: str) -> str:
    return _OUR_FRAME.sub("", traceback).rstrip()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A command's temporary folder, in which each of its jobs has a folder.

    Inside, Ctrl-C and a signal to end raise an exception, so that no process or file is left.
    """

    def interrupt(number: int, _: object) -> None:
        ranks = {file.read_text("ascii") for file in scratch.glob(f"*/{watchdog.PID}.*")}
        for process in psutil.Process().children(recursive=True):
            if str(process.pid) in ranks:  # once the launcher has ended it, none finds its children
                watchdog.kill_detached_children(process)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="everyrank-")))
        cleanup.enter_context(server.on_stop_signals(interrupt))
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        yield scratch

"""Stopping a script's ranks together, from the outside.

The process ends on the spot. An exception would run the script's ``finally`` blocks, and those may
wait for a rank that has left. The ranks agree through files, because a collective of ours could get
between two of the script's.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from everyrank.launch import rank as rank_side
from everyrank.launch import server
from everyrank.tools.verify.traces import Trace

#: The file that tells that some rank made no progress for too long.
TIMED_OUT = "timed out"
_POLL = 0.02


class Stopper:
    def __init__(self, folder: Path, trace: Trace, timeout: float) -> None:
        self.folder, self.trace, self.timeout = folder, trace, timeout
        self.rank, self.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._began = self._last_progress = time.monotonic()
        self._leaving = threading.Lock()
        (folder / f"{os.getpid()}.pid").touch()
        threading.Thread(target=self._watch, daemon=True).start()

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def vote(self, step: int, go_on: bool) -> None:
        """Return if all the ranks reach this step, and one of them wants to go on."""
        (self.folder / f"step{step}.{self.rank}.{'on' if go_on else 'off'}").touch()
        # A rank that skips its optimizer's steps never comes.
        patience = min(max(10, time.monotonic() - self._began), self.timeout / 2)
        if not (
            self._wait_for(f"step{step}", patience) and any(self.folder.glob(f"step{step}.*.on"))
        ):
            self.stop()

    def stop(self) -> NoReturn:
        (self.folder / "stop").touch()
        while True:
            time.sleep(60)

    def finish(self, failed: bool) -> None:
        """The script has ended. After a stop, its error is only that of a broken connection."""
        if (failed and (self.folder / "stop").exists()) or not self._leaving.acquire(
            blocking=False
        ):
            self.stop()
        (self.folder / f"ended.{self.rank}.").touch()
        _end_children(psutil.Process())

    def _wait_for(self, event: str, seconds: float) -> bool:
        """Whether every rank has come to it, or has ended."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            files = [*self.folder.glob(f"{event}.*"), *self.folder.glob("ended.*")]
            if len({file.name.split(".")[1] for file in files}) == self.world_size:
                return True
            time.sleep(_POLL)
        return False

    def _watch(self) -> None:
        while not (self.folder / "stop").exists():
            if time.monotonic() - self._last_progress > self.timeout:
                (self.folder / TIMED_OUT).touch()
                (self.folder / "stop").touch()
            time.sleep(_POLL)
        if self._leaving.acquire(blocking=False):
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            self.trace.stack = "".join(traceback.format_stack(frame))
            (self.folder / f"left.{self.rank}.").touch()
            self._wait_for("left", 5)
            _end_children(psutil.Process())
            rank_side.return_now(self.trace)


@contextmanager
def ending_all_when_interrupted(folder: Path) -> Iterator[None]:
    """For the launching process. ``folder`` has those of the runs, in which the ranks stop.

    Ctrl-C, and a signal to end, then unwind it, so that no process or scratch folder stays.
    """

    def interrupt(number: int, _: object) -> None:
        ranks = {file.stem for file in folder.glob("*/*.pid")}
        for process in psutil.Process().children(recursive=True):
            if str(process.pid) in ranks:  # once the launcher has ended it, none finds its children
                _end_children(process)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    with ExitStack() as restore:
        restore.enter_context(server.on_stop_signals(interrupt))
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            restore.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        yield


def _end_children(rank: psutil.Process) -> None:
    """The launcher ends a rank's process group, but a script's service may have left that."""
    with suppress(psutil.NoSuchProcess):
        for child in rank.children(recursive=True):
            with suppress(psutil.Error, OSError):
                if os.getpgid(child.pid) != rank.pid:
                    child.kill()

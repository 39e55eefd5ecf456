"""Telling a hang from a slow machine: in a hang, every rank stays inside one call."""

import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

#: The file that tells that the ranks were stopped because they all waited.
FOUND = "deadlock"
#: A busy machine stretches these looks as much as it slows the ranks.
_LOOKS, _PAUSE = 50, 0.1


def watch(folder: Path, progress: Callable[[], int]) -> None:
    """Start a thread that has verify's ``Stopper`` end the ranks, once none of them moves."""
    threading.Thread(target=_watch, args=(folder, progress), daemon=True).start()


def _watch(folder: Path, progress: Callable[[], int]) -> None:
    flag, world_size = folder / f"waits.{os.environ['RANK']}", int(os.environ["WORLD_SIZE"])
    process, main = psutil.Process(), threading.main_thread().ident or 0
    last, looks = None, 0
    while frame := sys._current_frames().get(main):
        place = frame, frame.f_lasti, progress()
        looks = looks + 1 if place == last and process.status() != psutil.STATUS_DISK_SLEEP else 0
        last = place
        if looks < _LOOKS:
            flag.unlink(missing_ok=True)
        else:
            flag.touch()
            files = [*folder.glob("waits.*"), *folder.glob("ended.*")]
            if len({file.name.split(".")[1] for file in files}) == world_size:
                (folder / FOUND).touch()
                (folder / "stop").touch()
                return
        time.sleep(_PAUSE)

"""Running somebody's script so that it changes none of their files, and tells no tracker.

The launching process makes a guard for each run, and each rank enters it before the script starts::

    guard = Guard.create(scratch / "run1")
    ...  # in each rank: guard.enter(rank)
    guard.changes().saved

The script's writes, renames and deletes go to a copy-on-write overlay in the guard's folder, which
the ranks and their Python children share. This protects from accidents. It is no sandbox: other
programs, and native code that ``native_files.py`` does not list, reach the real files.
"""

import json
import multiprocessing.util
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from everyrank.errors import BadInput
from everyrank.launch import server
from everyrank.tools.guard import changes, hub, native_files, overlay, python_files, trackers
from everyrank.tools.guard.changes import Changes, describe
from everyrank.tools.guard.view import View

__all__ = ["Changes", "Guard", "describe"]

#: It tells a child process its guard and its rank.
_VARIABLE = "EVERYRANK_GUARD"
_entered = False


@dataclass(frozen=True)
class Guard:
    folder: str
    #: The folders in which writes stay real.
    direct: tuple[str, ...]

    @classmethod
    def create(cls, folder: Path, direct: Iterable[Path] = ()) -> "Guard":
        """The caller deletes the new ``folder`` in the end. Writes in ``direct`` stay real."""
        if sys.platform == "win32":
            raise BadInput("your files can be guarded on Linux and macOS only. Run this in WSL.")
        folder = folder.resolve()
        for name in ("cached", "staging", "temp"):
            (folder / name).mkdir(parents=True)
        (folder / "journal").touch()
        overlay.show_through("/", View(str(folder)).upper_root)
        # The ranks inherit this temporary folder, in which multiprocessing binds its sockets.
        server.keep_socket_paths_short()
        sockets = multiprocessing.util.get_temp_dir()
        return cls(str(folder), tuple(str(each.resolve()) for each in [*direct, Path(sockets)]))

    def enter(self, rank: int) -> None:
        """Guard this process for the rest of its life, with the Python processes that it starts."""
        global _entered
        if _entered:  # a guarded script has started a tool that guards: the first guard holds
            return
        _entered = True
        temp = f"{self.folder}/temp"
        sys.dont_write_bytecode = True
        os.environ[_VARIABLE] = json.dumps([self.folder, self.direct, rank])
        startup, path = str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH", "")
        if startup not in path.split(os.pathsep):
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, path]))

        files = overlay.Overlay(self.folder, self.direct, rank)
        python_files.install(files, temp)
        native_files.install(files)
        trackers.install(f"{temp}/trackers{rank}")
        hub.install()

    def changes(self) -> Changes:
        """Call it outside the guard, after the run."""
        return changes.read(Path(self.folder))


def enter_parents_guard() -> None:
    if _VARIABLE in os.environ:
        folder, direct, rank = json.loads(os.environ[_VARIABLE])
        Guard(folder, tuple(direct)).enter(rank)

"""The files of a project that have been chosen for a job so far, and those that stay behind."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from everyrank.errors import BadInput
from everyrank.recipes import kinds
from everyrank.runtime.ownership import RECORD

MAX_FILES, MAX_BYTES = 2000, 2**25
#: A recipe writes this file, so a folder that has one holds an earlier job.
JOB_NOTE = "JOB.md"
#: They mark an environment, an earlier job, or a run's results.
_NOT_SOURCE_MARKS = ("pyvenv.cfg", "conda-meta", JOB_NOTE, RECORD)
_LEFTOVERS = (".pyc", ".ipynb", ".log", ".out", ".orig", ".bak", "~")
#: A folder with more files than this, beside its code and settings, holds samples.
_MOST_OTHER_FILES = 20


def normalized(path: Path) -> Path:
    """Without ``..``, and with its links as they are."""
    return Path(os.path.normpath(path))


@dataclass
class Selection:
    entry: Path
    #: Nothing outside this folder is shipped.
    root: Path
    files: set[Path] = field(default_factory=set)
    #: Why each of these files and folders stays, although something names it.
    reasons: dict[Path, str] = field(default_factory=dict)
    #: Those of them that the job cannot do without.
    needed: set[Path] = field(default_factory=set)
    _bytes: int = 0

    @property
    def folder(self) -> Path:
        """Where the script starts."""
        return self.entry.parent

    def relative(self, path: Path) -> str:
        return os.path.relpath(path, self.folder)

    def find(self, text: str, start: Path | None = None) -> Path | None:
        """The project's file or folder at that path from ``start``, or from the script's folder."""
        if not os.path.exists(whole := os.path.normpath(os.path.join(start or self.folder, text))):
            return None
        path = Path(whole)
        is_inside = path.is_relative_to(self.root) and not self.folder.is_relative_to(path)
        return path if is_inside else None

    def is_hidden(self, path: Path) -> bool:
        return kinds.is_hidden(path.relative_to(self.root))

    def add(self, file: Path) -> None:
        if file in self.files:
            return
        if not str(file.relative_to(self.root)).isprintable():
            raise BadInput(f"the name of {str(file)!r} has a control character.")
        self.files.add(file)
        self._bytes += file.stat().st_size
        if len(self.files) > MAX_FILES or self._bytes > MAX_BYTES:
            raise BadInput(
                f"with {self.relative(file)}, the job would ship over {MAX_FILES:,} files or "
                f"{MAX_BYTES >> 20} MiB. Install the large packages on the cluster instead."
            )

    def leave_behind(self, path: Path, reason: str, is_needed: bool = False) -> None:
        if path not in self.reasons or reason == kinds.DATA:
            self.reasons[path] = reason
        if is_needed:
            self.needed.add(path)

    def holds_shipped_files(self, folder: Path) -> bool:
        return any(file.is_relative_to(folder) for file in self.files)

    def contents(self, top: Path, is_a_package: bool = False) -> Iterator[tuple[Path, str | None]]:
        """Each file under ``top``, with the reason why it stays if it does.

        Hidden files and those that tools leave behind are passed over. A folder of samples is
        given in place of its files.
        """
        for parent, folders, names in os.walk(top):
            folders[:] = sorted(name for name in folders if _is_source_folder(Path(parent, name)))
            visible = (n for n in sorted(names) if n[0] != "." and not n.endswith(_LEFTOVERS))
            files = [file for name in visible if (file := Path(parent, name)).is_file()]
            code_and_settings = list(filter(kinds.is_code_or_settings, files))
            if len(files) - len(code_and_settings) > _MOST_OTHER_FILES:
                files = code_and_settings
                yield Path(parent), kinds.DATA
            for file in files:
                yield file, kinds.why_it_stays(file, self.root, in_a_package=is_a_package)

    def why_it_stays(self, path: Path) -> str:
        """For a file or a folder. One called data may hold nothing but the code that loads it."""
        if not path.is_dir():
            return kinds.why_it_stays(path, self.root) or kinds.UNNAMED
        if self.is_hidden(path):
            return kinds.HIDDEN
        files = (file for file, _ in self.contents(path) if file not in self.files)
        if kinds.is_a_data_folder(path) and not all(map(kinds.is_code_or_settings, files)):
            return kinds.DATA
        return kinds.UNNAMED


def _is_source_folder(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name == "__pycache__":
        return False
    return not any((folder / name).exists() for name in _NOT_SOURCE_MARKS)

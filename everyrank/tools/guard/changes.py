"""What a guarded run saved and deleted, and which rank did so."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from everyrank.common.wording import listed
from everyrank.tools.guard.real import real_io
from everyrank.tools.guard.view import METADATA, View


@dataclass(frozen=True)
class Saved:
    #: The script's version of the file. It lasts as long as the guard's folder.
    copy: Path
    #: The ranks that wrote it, themselves or in a child process.
    ranks: frozenset[int]


@dataclass(frozen=True)
class Changes:
    """The state in which a run left the files, by the absolute paths that it would have changed."""

    saved: dict[Path, Saved]
    #: The user's files and folders that it deleted, or renamed to something else.
    deleted: frozenset[Path]


class Journal:
    """A line for each change, in the order of the changes. Hold the overlay's lock to add one."""

    def __init__(self, folder: str, rank: int) -> None:
        self._file, self._rank = f"{folder}/journal", rank

    def add(
        self, action: Literal["wrote", "moved", "deleted"], path: str, source: str = ""
    ) -> None:
        with real_io.open(self._file, "a", encoding="ascii") as file:
            file.write(json.dumps([self._rank, action, path, source]) + "\n")


def read(folder: Path) -> Changes:
    """The journal knows who wrote. The upper layer knows what is left of it."""
    writers: defaultdict[Path, set[int]] = defaultdict(set)
    deleted: set[Path] = set()
    # A process that was killed may have left half a line at the end.
    for line in (folder / "journal").read_text("ascii").split("\n")[:-1]:
        rank, action, path, source = json.loads(line)
        if action == "deleted":
            writers.pop(Path(path), None)
            deleted.add(Path(path))
            continue
        writers[Path(path)].add(rank)
        if action == "moved":
            deleted.add(Path(source))
            for old in [old for old in writers if old.is_relative_to(source)]:
                writers[Path(path) / old.relative_to(source)] |= writers.pop(old)
    view, saved = View(str(folder)), {}
    for place, folders, names in os.walk(view.upper_root):
        folders[:] = [name for name in folders if name != METADATA]
        for copy in (Path(place, name) for name in names):
            file = Path(view.as_seen(str(copy)))
            # The files of a folder that came from outside the overlay belong to whoever moved it.
            ranks = next((writers[p] for p in (file, *file.parents) if p in writers), None)
            if ranks and copy.is_file() and not _is_untouched(copy, file):
                saved[file] = Saved(copy, frozenset(ranks))
    gone = (path for path in deleted if os.path.lexists(path) and path not in saved)
    return Changes(saved, frozenset(gone))


def _is_untouched(copy: Path, file: Path) -> bool:
    """Whether it was only opened for writing, as SQLite opens a database that it reads."""
    return file.is_file() and all(
        getattr(copy.stat(), field) == getattr(file.stat(), field)
        for field in ("st_size", "st_mtime_ns")
    )


def describe(runs: Iterable[Changes]) -> list[str]:
    """A sentence for a report, or none if the runs would have changed nothing."""
    replaced, created, deleted = set(), set(), set()
    for changes in runs:
        for file in changes.saved:
            if file.exists():
                replaced.add(file)
            else:  # a new folder stands for all that is in it
                created.add([path for path in (file, *file.parents) if not path.exists()][-1])
        deleted |= {path for path in changes.deleted if path.parent not in changes.deleted}
    kinds = {"changed": replaced, "deleted": deleted, "created": created}
    parts = [
        f"{verb} {listed(sorted(map(_name, paths)), 4)}" for verb, paths in kinds.items() if paths
    ]
    note = f"Its writes were kept from your files. It would have {'; '.join(parts)}."
    return [note] if parts else []


def _name(path: Path) -> str:
    name = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return name if name.isprintable() else repr(name)

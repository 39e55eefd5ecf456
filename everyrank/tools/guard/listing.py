"""What ``os.scandir`` returns, for a folder of the view."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any


class DirEntry:
    """Like ``os.DirEntry``. Its ``os.stat`` is the guard's."""

    def __init__(self, name: Any, path: Any, absolute: str, real: os.DirEntry[str] | None) -> None:
        self.name, self.path, self._absolute = name, path, absolute
        # A real entry knows its type with no call to the system, which counts in a large data set.
        self._real = None if real is None or real.is_symlink() else real

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._real.is_dir() if self._real else stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._real.is_file() if self._real else stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return not self._real and stat.S_ISLNK(self._mode(False))

    def is_junction(self) -> bool:
        return False

    def _mode(self, follow: bool) -> int:
        try:
            return self.stat(follow_symlinks=follow).st_mode
        except FileNotFoundError:
            return 0


class Scandir(Iterator[DirEntry], AbstractContextManager["Scandir"]):
    def __init__(self, entries: Iterable[DirEntry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())

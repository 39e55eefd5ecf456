"""The files as a guarded script sees them: its own changes, laid over the real ones.

The words are those of Linux's overlayfs. The *lower* layer is the real file system. The *upper*
layer is a scratch folder with the script's changes, where ``/home/me/last.pt`` is kept as
``upper/home/me/last.pt``. It holds:

- What the script wrote: plain files, folders and links.
- For a real folder with a change inside, a folder with ``.everyrank-overlay/`` in it. There, the
  file ``lower`` names the real folder, whose entries show through, and ``deleted/`` has an empty
  file for each entry that does not.
- For a real file that was renamed, a *redirect*: a link to it, which counts as the file itself.

So no rename or delete copies anything. All the state is on disk, where the ranks and their children
share it. Looking up a path takes no lock.
"""

import errno
import os
import stat
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from everyrank.tools.guard.real import error, mode_of, real_io, real_os

METADATA = ".everyrank-overlay"
#: The kernel's own folders, which hold nobody's files.
_KERNEL = ("/proc", "/sys", "/dev/fd")
_MAX_LINKS = 40
#: A redirect's target is the real path after this, which tells it from a link of the script's.
REDIRECT = "/././."


class Entry(NamedTuple):
    """What is at one path of the view."""

    #: Absolute, and through no link.
    path: str
    #: The type and the permissions, or 0 if nothing is there.
    mode: int = 0
    #: Its place in the upper layer, if it has one.
    upper: str | None = None
    #: The real file or folder that shows here, if one does.
    lower: str | None = None
    #: Whether it lies outside the overlay, so that changes to it are real.
    direct: bool = False

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


class View:
    def __init__(self, folder: str, direct: Iterable[str] = ()) -> None:
        """``folder`` has the upper layer. It lies outside the overlay, as ``direct`` does."""
        self.upper_root = f"{folder}/upper"
        self._direct = {folder, *direct, *_KERNEL}

    def absolute(self, path: Any, dir_fd: int | None = None) -> str:
        """However a script names a file. Not normalised: ``link/..`` depends on the link."""
        if isinstance(path, int):
            return self.as_seen(_location_of(path))
        name = os.fsdecode(path)
        if not name:
            raise error(errno.ENOENT, name)
        if name.startswith("/"):
            return name
        folder = real_os.getcwd() if dir_fd is None else _location_of(dir_fd)
        return f"{self.as_seen(folder)}/{name}"

    def find(self, path: str, follow: bool = True) -> Entry:
        """Walk an absolute path as the kernel would. Only its last part may be missing."""
        trail = [Entry("/", stat.S_IFDIR, self.upper_root, "/")]
        names, links = _names_backwards(path), 0
        must_be_folder = path.endswith("/")
        while names:
            name, folder = names.pop(), trail[-1]
            if not folder.is_folder:
                raise error(errno.ENOTDIR if folder.mode else errno.ENOENT, path)
            if name == "..":
                trail = trail[:-1] or trail
            elif name != ".":
                entry = self.child(folder, name)
                if not (entry.is_link and (follow or names or must_be_folder)):
                    trail.append(entry)
                    continue
                if (links := links + 1) > _MAX_LINKS:
                    raise error(errno.ELOOP, path)
                target = real_os.readlink(self.location(entry))
                if entry.path.startswith("/proc/") and not _names_a_file(target):
                    trail.append(entry._replace(mode=real_os.stat(entry.path).st_mode))
                    continue
                trail = trail[:1] if target.startswith("/") else trail
                names += _names_backwards(target)
        if must_be_folder and trail[-1].mode and not trail[-1].is_folder:
            raise error(errno.ENOTDIR, path)
        return trail[-1]

    def existing(self, path: str, follow: bool = True) -> Entry:
        entry = self.find(path, follow)
        if not entry.mode:
            raise error(errno.ENOENT, path)
        return entry

    def parent(self, entry: Entry) -> Entry:
        return self.find(os.path.dirname(entry.path))

    def child(self, folder: Entry, name: str) -> Entry:
        path = os.path.join(folder.path, name)
        if folder.direct or path in self._direct:
            mode = mode_of(path)
            # A native library may hand a path of the upper layer back to Python.
            if path.startswith(self.upper_root) and (lower := _redirected(path, mode)):
                return Entry(path, mode_of(lower), lower=lower)
            return Entry(path, mode, lower=path, direct=True)
        if folder.upper:
            upper = self.upper_root + path
            if mode := mode_of(upper):
                return self._in_upper(path, upper, mode)
            if mode_of(f"{folder.upper}/{METADATA}/deleted/{name}"):
                return Entry(path)
        if folder.lower and (mode := mode_of(lower := os.path.join(folder.lower, name))):
            return Entry(path, mode, lower=lower)
        return Entry(path)

    def _in_upper(self, path: str, upper: str, mode: int) -> Entry:
        if stat.S_ISDIR(mode) and mode_of(f"{upper}/{METADATA}"):
            with real_io.FileIO(f"{upper}/{METADATA}/lower") as file:
                return Entry(path, mode, upper, os.fsdecode(file.read()))
        if lower := _redirected(upper, mode):
            return Entry(path, mode_of(lower), upper, lower)
        return Entry(path, mode, upper)

    def location(self, entry: Entry) -> str:
        """The path at which the system has the entry's content."""
        if entry.lower == entry.path:
            return entry.path
        if entry.lower and not (entry.is_folder and entry.upper):
            return entry.lower
        return self.upper_root + entry.path

    def as_seen(self, location: str) -> str:
        """The script's name for what the system calls ``location``."""
        in_upper = location.startswith(f"{self.upper_root}/")
        return location.removeprefix(self.upper_root) if in_upper else location

    def listing(self, folder: Entry) -> dict[str, os.DirEntry[str] | None]:
        """A folder's names. Those of the lower layer come with the system's own entry."""
        if not folder.is_folder:
            raise error(errno.ENOTDIR, folder.path)
        names: dict[str, os.DirEntry[str] | None] = {}
        if folder.lower:
            with real_os.scandir(folder.lower) as entries:
                names = {entry.name: entry for entry in entries}
        if folder.lower and folder.upper:
            for name in real_os.listdir(f"{folder.upper}/{METADATA}/deleted"):
                names.pop(name, None)
        if folder.upper:
            names |= {name: None for name in real_os.listdir(folder.upper) if name != METADATA}
        return names


def _location_of(descriptor: int) -> str:
    os.fstat(descriptor)  # one that is not open gets the system's error
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return real_os.readlink(f"/proc/self/fd/{descriptor}")


def _redirected(location: str, mode: int) -> str | None:
    target = real_os.readlink(location) if stat.S_ISLNK(mode) else ""
    return target.removeprefix(REDIRECT) if target.startswith(REDIRECT) else None


def _names_backwards(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name]


def _names_a_file(target: str) -> bool:
    """Only the kernel can follow a link in /proc to ``pipe:[7]``, or to a deleted file."""
    return target.startswith("/") and not target.endswith(" (deleted)")

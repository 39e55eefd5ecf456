"""Changing the files of the view, by copy on write. Paths are absolute, and errors the system's."""

import errno
import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from everyrank.tools.guard.caches import Caches
from everyrank.tools.guard.changes import Journal
from everyrank.tools.guard.real import error, mode_of, real_io, real_os
from everyrank.tools.guard.view import METADATA, REDIRECT, Entry, View

if sys.platform != "win32":  # where no guard is made
    import fcntl

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


class Overlay:
    def __init__(self, folder: str, direct: Iterable[str], rank: int) -> None:
        self.view = View(folder, direct)
        self._folder = folder
        self._caches = Caches(f"{folder}/cached")
        self._journal = Journal(folder, rank)
        self._thread = threading.local()

    def for_reading(self, path: str, follow: bool = True) -> str:
        """The path at which the system can read it."""
        entry = self.view.existing(path, follow)
        if entry.is_folder and not entry.upper and entry.lower != entry.path:
            # It lies in a renamed folder. Once it is open, its location must tell its new name.
            with self._locked():
                entry = self._copy_folder_up(self.view.existing(path, follow))
        return self.view.location(entry)

    def for_native_reading(self, path: str) -> str:
        """A renamed file goes by its new name. Its real one would look deleted to Python."""
        entry = self.view.existing(path)
        if path.startswith(self.view.upper_root):  # one library has passed it on to another
            return path
        if not entry.is_file or entry.lower in (None, entry.path):
            return self.for_reading(path)
        with self._locked():
            upper = self.view.upper_root + entry.path
            if not mode_of(upper):
                self._copy_folder_up(self.view.parent(entry))
                self._refer_to(entry, upper)
            return upper

    def for_writing(self, path: str, keep_content: bool, follow: bool = True) -> str:
        """The path at which the system can write it, or create it."""
        with self._locked():
            entry = self.view.find(path, follow)
            if self._is_direct(entry):
                return entry.path
            if not entry.mode:
                location = self._make_room(entry)
            elif entry.is_file:
                if not real_os.access(self.view.location(entry), os.W_OK):
                    raise error(errno.EACCES, path)
                location = self._copy_file_up(entry, keep_content)
            else:  # a device or a pipe keeps nothing, and the system refuses to write the others
                return self.view.location(entry)
            self._note_write(entry.path)
            return location

    def for_new_files(self, path: str) -> str:
        """The path of a folder into which the system can write files under names of its own."""
        with self._locked():
            entry = self.view.existing(path)
            if self._is_direct(entry):
                return entry.path
            return self.view.upper_root + self._copy_folder_up(entry).path

    def for_attributes(self, path: str, follow: bool) -> str | None:
        """Where to change a mode, an owner or a time. For a real folder or link, nowhere."""
        with self._locked():
            entry = self.view.existing(path, follow)
            if self._is_direct(entry) or not entry.lower:
                return self.view.location(entry)
            return self._copy_file_up(entry, keep_content=True) if entry.is_file else None

    def open(self, path: str, flags: int, mode: int) -> int:
        exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        follow = not (exclusive or flags & os.O_NOFOLLOW)
        if flags & (_WRITING | os.O_CREAT):
            with self._locked():
                entry = self.view.find(path, follow)
                if entry.mode and exclusive:
                    raise error(errno.EEXIST, path)
                creates = not entry.mode and flags & os.O_CREAT
                if creates or (entry.is_file and flags & _WRITING):
                    location = self.for_writing(path, not flags & os.O_TRUNC, follow)
                    return real_os.open(location, flags, mode)
        # Outside the lock, since opening a pipe waits for its other end.
        return real_os.open(self.for_reading(path, follow), flags, mode)

    def create(self, path: str, make: Callable[[str], None]) -> None:
        """Add a folder, a link or a pipe. ``make`` does so at the path that it is given."""
        with self._locked():
            entry = self.view.find(path, follow=False)
            if entry.mode:
                raise error(errno.EEXIST, path)
            if self._is_direct(entry):
                make(entry.path)
            else:
                make(self._make_room(entry))

    def make_folder(self, path: str, mode: int) -> None:
        with self._locked():
            entry = self.view.find(path, follow=False)
            if self._caches.are_inside(entry.path) and self._is_really_free(entry):
                real_os.mkdir(entry.path, mode)
            else:
                self.create(path, lambda location: real_os.mkdir(location, mode | stat.S_IRWXU))

    def link(self, source: str, path: str, follow: bool) -> None:
        """A real file gets no second name, through which it could be written."""
        with self._locked():
            old, new = self.view.existing(source, follow), self.view.find(path, follow=False)
            if old.is_folder:
                raise error(errno.EPERM, source)
            if self._is_direct(old) and self._is_direct(new):
                self.create(path, lambda to: real_os.link(old.path, to, follow_symlinks=False))
            elif self._is_direct(old) or self._is_direct(new):
                self.create(path, lambda to: _copy(old, to))
            elif old.lower:
                self.create(path, lambda to: self._refer_to(old, to))
            else:
                self.create(path, lambda to: real_os.link(old.upper, to, follow_symlinks=False))
            self._note_write(new.path)

    def remove(self, path: str, folder: bool) -> None:
        with self._locked():
            entry = self.view.existing(path, follow=False)
            if self._is_direct(entry):
                (real_os.rmdir if folder else real_os.unlink)(entry.path)
                return
            self._require_replaceable(entry, by_folder=folder)
            self._hide_lower(entry)
            self._discard_upper(entry)
            self._journal.add("deleted", entry.path)

    def rename(self, source: str, target: str) -> None:
        with self._locked():
            old, new = self.view.find(source, follow=False), self.view.find(target, follow=False)
            if not old.mode:
                raise error(errno.ENOENT, source)
            if old.path == new.path:
                return
            if new.path.startswith(f"{old.path}/"):
                raise error(errno.EINVAL, source)
            if old.path.startswith(f"{new.path}/"):
                raise error(errno.ENOTEMPTY, target)
            if new.mode:
                self._require_replaceable(new, by_folder=old.is_folder)
            if self._is_direct(old) and self._is_direct(new):
                real_os.rename(old.path, new.path)
            elif self._is_direct(new):
                self._move_out(old, new)
            else:
                self._move_in(old, new)

    def _move_in(self, old: Entry, new: Entry) -> None:
        location = self._make_room(new)
        if self._is_direct(old):
            shutil.move(old.path, moving := self._staging_path())
        elif old.is_folder:
            moving = self.view.upper_root + self._copy_folder_up(old).path
        elif old.upper:
            moving = old.upper
        else:
            self._refer_to(old, moving := self._staging_path())
        if not self._is_direct(old):
            self._hide_lower(old)
        if new.is_folder:
            self._hide_lower(new)
            self._discard_upper(new)
        real_os.rename(moving, location)
        if not self._caches.contain(new.path):
            self._journal.add("moved", new.path, source=old.path)

    def _move_out(self, old: Entry, new: Entry) -> None:
        _copy(old, copy := self._staging_path())
        if new.is_folder:
            real_os.rmdir(new.path)
        shutil.move(copy, new.path)
        self._hide_lower(old)
        self._discard_upper(old)
        self._journal.add("deleted", old.path)

    def _is_direct(self, entry: Entry) -> bool:
        """Whether a change to it is real: it is scratch, or the run adds it to a cache."""
        if entry.direct:
            return True
        if not self._caches.contain(entry.path):
            return False
        if self._is_really_free(entry):
            self._caches.note_added(entry.path)
        return entry.lower in (None, entry.path) and self._caches.was_added(entry.path)

    def _is_really_free(self, entry: Entry) -> bool:
        parent = self.view.parent(entry)
        return not entry.mode and not mode_of(entry.path) and parent.lower == parent.path

    def _note_write(self, path: str) -> None:
        if not self._caches.contain(path):
            self._journal.add("wrote", path)

    def _require_replaceable(self, entry: Entry, by_folder: bool) -> None:
        if entry.is_folder != by_folder:
            raise error(errno.ENOTDIR if by_folder else errno.EISDIR, entry.path)
        if entry.is_folder and self.view.listing(entry):
            raise error(errno.ENOTEMPTY, entry.path)

    def _make_room(self, entry: Entry) -> str:
        """The entry's place in the upper layer, with the folders that lead to it."""
        parent = self.view.parent(entry)
        if parent.lower and not real_os.access(parent.lower, os.W_OK):
            raise error(errno.EACCES, entry.path)
        self._copy_folder_up(parent)
        return self.view.upper_root + entry.path

    def _copy_folder_up(self, folder: Entry) -> Entry:
        """Give a real folder a place in the upper layer. Its entries show through, uncopied."""
        if folder.upper:
            return folder
        assert folder.lower
        self._copy_folder_up(self.view.parent(folder))
        show_through(folder.lower, staged := self._staging_path())
        _copy_times(folder.lower, staged)
        real_os.rename(staged, upper := self.view.upper_root + folder.path)
        return folder._replace(upper=upper)

    def _copy_file_up(self, file: Entry, keep_content: bool) -> str:
        upper = self.view.upper_root + file.path
        if file.lower:
            self._copy_folder_up(self.view.parent(file))
            with real_io.open(staged := self._staging_path(), "wb") as copy:
                if keep_content:
                    with real_io.open(file.lower, "rb") as original:
                        shutil.copyfileobj(original, copy)
            real_os.chmod(staged, stat.S_IMODE(file.mode))
            _copy_times(file.lower, staged)
            real_os.rename(staged, upper)
        return upper

    def _refer_to(self, entry: Entry, location: str) -> None:
        """Let a real file or link show at another place of the upper layer."""
        assert entry.lower
        if entry.is_link:
            real_os.symlink(real_os.readlink(entry.lower), location)
        else:
            real_os.symlink(REDIRECT + entry.lower, location)

    def _hide_lower(self, entry: Entry) -> None:
        """Call this before the upper entry goes, or the real one would show for a moment."""
        parent, name = self.view.parent(entry), os.path.basename(entry.path)
        if parent.lower and mode_of(f"{parent.lower}/{name}"):
            folder = os.path.dirname(self._make_room(entry))
            real_io.open(f"{folder}/{METADATA}/deleted/{name}", "wb").close()

    def _discard_upper(self, entry: Entry) -> None:
        if entry.upper and entry.is_folder:
            real_os.rename(entry.upper, self._staging_path())
        elif entry.upper:
            real_os.unlink(entry.upper)

    def _staging_path(self) -> str:
        """Entries are built there and then renamed, so that no lookup meets half of one."""
        return f"{self._folder}/staging/{os.urandom(8).hex()}"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """One change at a time, over all processes and threads. A thread may enter again."""
        if getattr(self._thread, "has_lock", False):
            yield
            return
        with real_io.open(f"{self._folder}/lock", "ab") as lock:
            try:
                self._thread.has_lock = True
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was just forked has it open too
                self._thread.has_lock = False


def show_through(lower: str, upper: str) -> None:
    """Make a folder of the upper layer that shows the entries of a real one."""
    for folder in (upper, f"{upper}/{METADATA}", f"{upper}/{METADATA}/deleted"):
        real_os.mkdir(folder)
    # Not a link: whoever deletes the scratch folder by hand might follow that.
    with real_io.open(f"{upper}/{METADATA}/lower", "wb") as file:
        file.write(os.fsencode(lower))


def _copy(entry: Entry, target: str) -> None:
    """Copy it as the script sees it: shutil goes through the guard."""
    if entry.is_folder:
        shutil.copytree(entry.path, target, symlinks=True)
    else:
        shutil.copy2(entry.path, target, follow_symlinks=False)


def _copy_times(source: str, target: str) -> None:
    status = real_os.stat(source)
    real_os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))

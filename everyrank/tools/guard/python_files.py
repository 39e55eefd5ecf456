"""Python's file functions, sent through the overlay.

pathlib, shutil, tempfile, logging, NumPy, PIL, fsspec and the import system all stand on these.
"""

import errno
import functools
import os
import stat
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from everyrank.tools.guard.listing import DirEntry, Scandir
from everyrank.tools.guard.overlay import Overlay
from everyrank.tools.guard.patching import replace_everywhere, wrap
from everyrank.tools.guard.real import real_io, real_os
from everyrank.tools.guard.view import Entry

_READERS = ("stat", "lstat", "statvfs", "chdir", "getxattr", "listxattr")
_ATTRIBUTE_SETTERS = ("chmod", "chown", "chflags", "utime", "setxattr", "removexattr")
#: These take the link itself, and not what it leads to.
_OF_LINKS = ("lstat", "lchmod", "lchown", "lchflags")
#: The modules that keep file functions in their classes too.
_WITH_CLASSES = ("glob", "pathlib", "pathlib._local", "tempfile")


class _Os:
    """The functions of ``os``, with their own parameters."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self._view = overlay, overlay.view
        self._absolute = overlay.view.absolute

    def _folder(self, path: Any) -> Entry:
        if isinstance(path, int) and not stat.S_ISDIR(os.fstat(path).st_mode):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path)
        return self._view.existing(self._absolute(path))

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        return self._overlay.open(self._absolute(os.fspath(path), dir_fd), flags, mode)

    def read(self, name: str, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(path, int):
            follow = kwargs.get("follow_symlinks", name not in _OF_LINKS)
            absolute = self._absolute(path, kwargs.pop("dir_fd", None))
            path = self._overlay.for_reading(absolute, follow)
        return getattr(real_os, name)(path, *args, **kwargs)

    def access(self, path: Any, mode: int, **kwargs: Any) -> bool:
        try:
            return self.read("access", path, mode, **kwargs)
        except OSError:
            return False

    def readlink(self, path: Any, *, dir_fd: int | None = None) -> Any:
        location = self._overlay.for_reading(self._absolute(path, dir_fd), follow=False)
        return _typed_like(path, real_os.readlink(location))

    def getcwd(self) -> str:
        return self._view.as_seen(real_os.getcwd())

    def getcwdb(self) -> bytes:
        return os.fsencode(self.getcwd())

    def listdir(self, path: Any = None) -> list[Any]:
        folder = self._folder("." if path is None else path)
        return [_typed_like(path, name) for name in self._view.listing(folder)]

    def scandir(self, path: Any = None) -> Scandir:
        path = "." if path is None else path
        folder = self._folder(path)
        prefix = "" if isinstance(path, int) else os.path.join(os.fsdecode(path), "")
        return Scandir(
            DirEntry(
                _typed_like(path, name),
                _typed_like(path, prefix + name),
                f"{folder.path}/{name}",
                real,
            )
            for name, real in self._view.listing(folder).items()
        )

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        self._overlay.make_folder(self._absolute(path, dir_fd), mode)

    def mkfifo(self, path: Any, mode: int = 0o666, *, dir_fd: int | None = None) -> None:
        self._overlay.create(self._absolute(path, dir_fd), lambda at: real_os.mkfifo(at, mode))

    def mknod(self, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        absolute = self._absolute(path, dir_fd)
        self._overlay.create(absolute, lambda at: real_os.mknod(at, *args, **kwargs))

    def symlink(
        self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        self._overlay.create(self._absolute(dst, dir_fd), lambda at: real_os.symlink(src, at))

    def link(
        self,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        follow_symlinks: bool = True,
    ) -> None:
        source, target = self._absolute(src, src_dir_fd), self._absolute(dst, dst_dir_fd)
        self._overlay.link(source, target, follow_symlinks)

    def rename(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        self._overlay.rename(self._absolute(src, src_dir_fd), self._absolute(dst, dst_dir_fd))

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._absolute(path, dir_fd), folder=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._absolute(path, dir_fd), folder=True)

    replace, remove = rename, unlink

    def truncate(self, path: Any, length: int) -> None:
        if not isinstance(path, int):
            file = self._view.existing(self._absolute(path))
            path = self._overlay.for_writing(file.path, keep_content=length > 0)
        real_os.truncate(path, length)

    def set_attribute(self, name: str, /, path: Any, *args: Any, **kwargs: Any) -> None:
        """A descriptor that was opened for reading can change a real file's attributes too."""
        if not isinstance(path, int) or _has_a_name(path):
            follow = kwargs.get("follow_symlinks", name not in _OF_LINKS)
            absolute = self._absolute(path, kwargs.pop("dir_fd", None))
            path = self._overlay.for_attributes(absolute, follow)
        if path is not None:
            getattr(real_os, name)(path, *args, **kwargs)

    def fchmod(self, fd: int, mode: int) -> None:
        self.set_attribute("chmod", fd, mode)

    def fchown(self, fd: int, uid: int, gid: int) -> None:
        self.set_attribute("chown", fd, uid, gid)

    def function(self, name: str) -> Callable[..., Any]:
        if name in _READERS:
            return functools.partial(self.read, name)
        if name in _ATTRIBUTE_SETTERS or name in _OF_LINKS:
            return functools.partial(self.set_attribute, name)
        return getattr(self, name)


def _has_a_name(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_nlink > 0 and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR)


def _typed_like(path: Any, name: str) -> str | bytes:
    given = os.fspath(path) if isinstance(path, os.PathLike) else path
    return os.fsencode(name) if isinstance(given, bytes) else name


def _opener(path: Any, flags: int) -> int:
    """With an opener, a file object keeps the name that the script gave it."""
    return os.open(path, flags, 0o666)


def _open(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    opener = opener or _opener
    return real_io.open(file, mode, buffering, encoding, errors, newline, closefd, opener)


class _CountsRealFiles(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(real_io.FileIO if cls is _FileIO else cls, instance)


class _FileIO(real_io.FileIO, metaclass=_CountsRealFiles):  # type: ignore[name-defined]
    def __init__(
        self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None
    ) -> None:
        super().__init__(file, mode, closefd, opener or _opener)


class _Builtin:
    """Stands in for a built-in function. Like one, it does not become a method inside a class."""

    def __init__(self, original: Any, function: Callable[..., Any]) -> None:
        self._function = function
        self.__name__ = self.__qualname__ = original.__name__
        self.__module__, self.__doc__ = original.__module__, original.__doc__

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._function(*args, **kwargs)
        except OSError as error:
            # The script should meet its own name for the file, and none of our frames.
            if error.filename and args and not isinstance(args[0], int):
                named = args[1] if self.__name__ == "symlink" and args[1:] else args[0]
                error.filename = os.fspath(named)
            raise error.with_traceback(None) from None


def install(overlay: Overlay, temp: str) -> None:
    def in_our_temp(original: Any, prefix: Any, suffix: Any, dir: Any) -> Any:
        """Temporary files are real, for compilers and sockets, and go with the guard."""
        prefix, suffix, default, kind = original(prefix, suffix, dir)
        ours = os.fsencode(temp) if kind is bytes else temp
        return prefix, suffix, ours if dir is None else default, kind

    wrap("tempfile", "_sanitize_params", in_our_temp)
    guarded = _Os(overlay)
    functions = {original: guarded.function(name) for name, original in vars(real_os).items()}
    functions[real_io.open] = _open
    functions[real_io.open_code] = lambda path: _open(path, "rb")
    replacements: dict[Any, Any] = {old: _Builtin(old, new) for old, new in functions.items()}
    for able in (
        os.supports_dir_fd,
        os.supports_effective_ids,
        os.supports_fd,
        os.supports_follow_symlinks,
    ):
        able.update([replacements[each] for each in able if each in replacements])
    replace_everywhere({**replacements, real_io.FileIO: _FileIO})
    for module in filter(None, map(sys.modules.get, _WITH_CLASSES)):
        for owner in [each for each in vars(module).values() if isinstance(each, type)]:
            _replace_in_class(owner, {id(old): new for old, new in replacements.items()})


def _replace_in_class(owner: type, by_id: dict[int, Any]) -> None:
    """As in ``scandir = staticmethod(os.scandir)`` and ``def close(self, unlink=os.unlink)``."""
    for name, value in list(vars(owner).items()):
        if isinstance(value, staticmethod) and id(value.__func__) in by_id:
            setattr(owner, name, by_id[id(value.__func__)])
        elif isinstance(value, FunctionType) and value.__defaults__:
            value.__defaults__ = tuple(by_id.get(id(each), each) for each in value.__defaults__)

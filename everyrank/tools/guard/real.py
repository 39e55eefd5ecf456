"""Python's own file functions, as they are before the guard takes their place."""

import io
import os
from types import SimpleNamespace

#: The functions of ``os`` that take or return a path. Not every system has all of them.
_NAMES = """
    access chdir chflags chmod chown fchmod fchown getcwd getcwdb getxattr lchflags lchmod lchown
    link listdir listxattr lstat mkdir mkfifo mknod open readlink remove removexattr rename replace
    rmdir scandir setxattr stat statvfs symlink truncate unlink utime
"""

# In namespaces, since the guard replaces these functions among the globals of every module.
real_os = SimpleNamespace(**{n: getattr(os, n) for n in _NAMES.split() if hasattr(os, n)})
real_io = SimpleNamespace(open=io.open, open_code=io.open_code, FileIO=io.FileIO)


def mode_of(path: str) -> int:
    """The type and the permissions of what is really there, or 0 if nothing is."""
    try:
        return real_os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def error(number: int, path: str) -> OSError:
    """The error that the system would raise, such as ``FileNotFoundError``."""
    return OSError(number, os.strerror(number), path)

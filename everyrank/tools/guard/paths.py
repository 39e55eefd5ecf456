"""From the many ways in which a script names a file to one absolute path of its view."""

import errno
import os
import sys
from typing import Any

from everyrank.tools.guard.real import error, real_os
from everyrank.tools.guard.view import View


def absolute(view: View, path: Any, dir_fd: int | None = None) -> str:
    """Not normalised: what ``link/..`` means depends on where the link leads."""
    name = os.fsdecode(path)
    if not name:
        raise error(errno.ENOENT, name)
    if name.startswith("/"):
        return name
    return f"{working_folder(view) if dir_fd is None else of_descriptor(view, dir_fd)}/{name}"


def working_folder(view: View) -> str:
    return view.as_seen(real_os.getcwd())


def of_descriptor(view: View, descriptor: int) -> str:
    os.fstat(descriptor)  # one that is not open gets the system's error
    if sys.platform == "darwin":
        import fcntl

        location = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    else:
        location = real_os.readlink(f"/proc/self/fd/{descriptor}")
    return view.as_seen(location)

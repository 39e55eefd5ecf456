"""Taking this machine's folders, names and addresses out of what a reader may send."""

import getpass
import os
import re
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from everyrank import catalog

#: These identify nobody, and are words that the logs need.
_COMMON = {"", "root", "user", "localhost", "127.0.0.1", "::1", "gpu", "cuda", "torch", "python"}


def _folders() -> dict[str, str]:
    folders = {
        os.getcwd(): "<folder>",
        os.path.expanduser("~"): "<home>",
        tempfile.gettempdir(): "<tmp>",
        str(catalog.PACKAGE.parent): "<install>",
        sys.base_prefix: "<python>",
        sys.prefix: "<python>",
    }
    folders |= {os.path.realpath(path): label for path, label in folders.items()}
    return {path: label for path, label in folders.items() if Path(path).parent != Path(path)}


def _names() -> dict[str, str]:
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for addresses in psutil.net_if_addrs().values():
        names |= {entry.address.partition("%")[0]: "<address>" for entry in addresses}
    return {name: label for name, label in names.items() if name not in _COMMON}


def redact(text: str) -> str:
    labels = _names() | _folders()
    longest_first = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    # An underscore ends a name, as in /tmp/torchinductor_alice.
    whole = rf"(?<![^\W_])(?:{longest_first})(?![^\W_])"
    return re.sub(whole, lambda found: labels[found[0]], text)


def redact_all(value: Any) -> Any:
    """Every string among a JSON value's values."""
    if isinstance(value, dict):
        return {key: redact_all(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [redact_all(inner) for inner in value]
    return redact(value) if isinstance(value, str) else value

"""Flags to hyperparameters and back, so that no shell or parser on the way changes them.

The SDK writes each value between single quotes into a shell script, without escaping it. So text
travels percent-encoded, as in a URL. A switch has no value, and travels as "true" or "false".
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from urllib.parse import quote, unquote

MAX_COUNT, MAX_LENGTH = 100, 2500  # the API's limits
# The SDK makes the name of a shell variable out of each key.
_FLAG = re.compile(r"--([A-Za-z][A-Za-z0-9_-]{0,255})(?:=(.*))?", re.DOTALL)


def from_flags(words: Sequence[str]) -> dict[str, str]:
    """Of a flag that is given twice, the last counts. Raises ``ValueError`` for what cannot go."""
    values, left = {}, list(words)
    while left:
        if not (flag := _FLAG.fullmatch(word := left.pop(0))):
            raise ValueError(f"{word!r} is not a --flag. Each flag can have one value at most")
        name, text = flag.groups()
        if text is None and left and not _FLAG.fullmatch(left[0]):
            text = left.pop(0)
        if text is None:
            values[name.removeprefix("no-")] = "false" if name.startswith("no-") else "true"
        else:
            values[name] = _encoded(text)
            if len(values[name]) > MAX_LENGTH:
                raise ValueError(f"--{name} is over {MAX_LENGTH:,} characters long once encoded")
    if len(values) > MAX_COUNT:
        raise ValueError(f"a job can have {MAX_COUNT} hyperparameters at most")
    return values


def _encoded(text: str) -> str:
    if text in ("true", "false") or text.startswith("-"):  # it would pass for a switch or a flag
        return f"%{ord(text[0]):02X}{quote(text[1:])}"
    return quote(text)


def to_flags(values: Mapping[str, str]) -> list[str]:
    switches = {"true": "--{}", "false": "--no-{}"}
    return [
        switches[text].format(name) if text in switches else f"--{name}={unquote(text)}"
        for name, text in values.items()
    ]


def for_script(
    name: str, words: Sequence[str], backend: str, imports: Sequence[str], outputs: Sequence[str]
) -> dict[str, str]:
    """``imports`` is for its ``PYTHONPATH``, and ``outputs`` has the paths that it writes to."""
    values = {
        "script": _encoded(name),
        "arguments": _encoded(shlex.join(words)),
        "backend": backend,
    }
    if len(values["arguments"]) > MAX_LENGTH:
        raise ValueError(f"the script's flags are over {MAX_LENGTH:,} characters once encoded")
    for key, paths in (("imports", imports), ("outputs", outputs)):
        if paths:
            values[key] = _encoded(shlex.join(paths))
    return values


def to_list(values: Mapping[str, str], key: str) -> list[str]:
    return shlex.split(unquote(values.get(key, "")))


def to_script(values: Mapping[str, str]) -> tuple[str, list[str]]:
    """The script's name, and its words."""
    return unquote(values["script"]), to_list(values, "arguments")

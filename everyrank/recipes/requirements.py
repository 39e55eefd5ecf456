"""A project's ``requirements.txt``, as one file that pip can read on another machine."""

import re
from pathlib import Path

from everyrank.errors import BadInput

_ANOTHER_FILE = re.compile(r"(?:-r\s*|--requirement[ =]\s*)(?!\w+://)(\S+)")
_THE_PROJECT = re.compile(r"((-e|--editable)[ =]?\s*)?\./?(\[.*\])?")
_LOCAL = re.compile(r"((-e|--editable)[ =]?\s*)?\.\.?/|(-c|--constraint[ =])\s*(?!\w+://)\S")


def lines_of(file: Path, read_by: tuple[Path, ...] = ()) -> list[str]:
    """With the lines of each ``-r FILE``, and without ``-e .``: the project's code is shipped."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from None
    lines, read_by = [], (*read_by, file.resolve())
    for line in text.splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if other := _ANOTHER_FILE.fullmatch(line):
            if (path := file.parent / other[1]).resolve() not in read_by:
                lines += lines_of(path, read_by)
        elif _THE_PROJECT.fullmatch(line) or not line:
            continue
        elif _LOCAL.match(line):
            raise BadInput(f"{file} has {line!r}, a path that the cluster would not have.")
        else:
            lines.append(line)
    return lines

"""``--env`` and ``--secret``. No message here quotes a value."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from everyrank.errors import BadInput

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_LIKE_A_SECRET = re.compile(r"(.*_)?(TOKEN|API_KEY|ACCESS_KEY|SECRET|SECRET_KEY|PASSWORD)")
_SET_BY_LAUNCHER = re.compile(r"(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)")
#: A shorter value could be in a file by chance.
_SHORTEST_SECRET = 8


def assignment(text: str) -> tuple[str, str]:
    """An argparse type for ``NAME=VALUE``."""
    name, equals, value = text.partition("=")
    if not equals or not _NAME.fullmatch(name):
        raise argparse.ArgumentTypeError("it must be NAME=VALUE, with a NAME of A-Z, 0-9 and _")
    if not value.isprintable():
        raise argparse.ArgumentTypeError(f"{name} has a line break or a control character")
    if _LIKE_A_SECRET.fullmatch(name.upper()):
        raise argparse.ArgumentTypeError(
            f"that would write {name}'s value into the job's files. Give --secret {name}"
        )
    return _unless_set_by_launcher(name), value


def secret_name(text: str) -> str:
    """An argparse type that tells ``--secret HF_TOKEN`` from ``--secret $HF_TOKEN``."""
    is_a_name = _NAME.fullmatch(text) and (text.isupper() or re.fullmatch("[a-z_]+", text))
    if not is_a_name or (len(text) >= _SHORTEST_SECRET and text in os.environ.values()):
        raise argparse.ArgumentTypeError("give a variable's name alone, such as HF_TOKEN")
    return _unless_set_by_launcher(text)


def _unless_set_by_launcher(name: str) -> str:
    if _SET_BY_LAUNCHER.fullmatch(name):
        raise argparse.ArgumentTypeError(f"the launcher sets {name} for each rank")
    return name


def refuse_secrets_in(flags: argparse.Namespace, files: Sequence[Path], requirements: str) -> None:
    """If this shell has a secret's value, see that the job's flags and files do not."""
    words = [*flags.arguments, *dict(flags.env).values()]
    for name in flags.secret:
        if len(value := os.environ.get(name, "")) < _SHORTEST_SECRET:
            continue
        places: list[object] = ["the flags"] if any(value in word for word in words) else []
        places += [file for file in files if os.fsencode(value) in file.read_bytes()]
        if value in requirements:
            places.append("requirements.txt, or a file that it names")
        if places:
            raise BadInput(
                f"the value of --secret {name} is in {places[0]}. Take it out, and have your code "
                "read the variable."
            )

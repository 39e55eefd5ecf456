"""The arguments that several commands take: a script, its flags, a folder. It imports no torch."""

import argparse
import shlex
from collections.abc import Mapping
from pathlib import Path

from everyrank import flags
from everyrank.errors import BadInput
from everyrank.launch import environ


def parse_with_script(parser: flags.Parser, argv: list[str], timed: str) -> argparse.Namespace:
    """The parser's own flags, and those of a tool that runs a script. ``timed`` is for --help."""
    add = parser.add_argument
    add(
        "--timeout",
        type=flags.number(float, 1, 86_400),
        default=300,
        metavar="S",
        help=f"seconds that it may take to {timed} (default: %(default)s)",
    )
    add("--show-output", action="store_true", help="pass on what the script prints")
    add("--json", action="store_true", help="print the report as one line of JSON")
    add("script", metavar="SCRIPT")
    add("flags", nargs=argparse.REMAINDER, metavar="FLAGS", help="the script's own flags")
    args = parser.parse_args(argv)
    if not Path(args.script).is_file():
        raise BadInput(f"there is no file {args.script}. Give the script that torchrun would run.")
    environ.refuse_to_be_a_rank(parser.prog.removeprefix("everyrank "))
    return args


def split_flags(text: str) -> list[str]:
    """An argparse type for flags that are passed on."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{str(error).lower()} in {text!r}") from None


def write_new_files(folder: Path, contents: Mapping[Path, bytes]) -> None:
    """Write those files in the reader's folder, or none if one of them exists."""
    try:
        if taken := [path for path in contents if path.exists() or path.is_symlink()]:
            raise BadInput(
                f"{taken[0]} exists already, so nothing was written. Choose another folder."
            )
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error}") from None

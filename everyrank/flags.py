"""The flags that every program takes, and flags that follow from a dataclass's fields."""

import argparse
import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, get_args

from everyrank.errors import BadInput


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See --help.")


def number(kind: type[int] | type[float], low: float, high: float) -> Callable[[str], float]:
    """An argparse type for an ``int`` or ``float`` from ``low`` to ``high``."""

    def parse(text: str) -> float:
        value = kind(text)
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(f"must be from {low:,} to {high:,}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse says "invalid int value"
    return parse


def divisors(n: int) -> list[int]:
    """The world sizes that split ``n`` samples, heads or layers evenly."""
    return [d for d in range(1, n + 1) if n % d == 0]


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser().absolute()


def add_device(parser: argparse.ArgumentParser, help: str) -> None:
    choices = ["auto", "cpu", "cuda"]
    parser.add_argument("--device", choices=choices, type=str.lower, default="auto", help=help)


def setting(
    default: Any = dataclasses.MISSING,
    help: str | None = None,
    *,
    limits: tuple[float, float] | None = None,
    heading: str | None = None,
    **options: Any,
) -> Any:
    """A dataclass field that has a flag. ``kv_heads: int = setting(4)`` gives ``--kv-heads N``.

    The annotation says how the flag is read: as an ``int``, a ``float``, a ``Path`` or text. A
    ``bool`` gets ``--name`` and ``--no-name``. With no default, each preset gives a value.

    :param limits: a number's lowest and highest value. An ``int`` without them is from 1 to 2**20.
    :param heading: begins a section of ``--help``, which the fields after it are in too.
    :param options: for argparse's ``add_argument``, such as ``choices``, ``metavar`` or ``type``.
    """
    metadata = {"heading": heading, "limits": limits, "options": {"help": help, **options}}
    return dataclasses.field(default=default, metadata=metadata)


def parser_for(config_type: type) -> argparse.ArgumentParser:
    """A flag for each :func:`setting` of a dataclass: first its own, then those that it inherits.

    A subclass may give a field another default or annotation, and keep the flag of its base.
    """
    parser = argparse.ArgumentParser(add_help=False)
    add, seen = parser.add_argument, set()
    for owner in filter(dataclasses.is_dataclass, config_type.__mro__):
        annotations = inspect.get_annotations(owner, eval_str=True)
        for field in dataclasses.fields(owner):
            if not field.metadata or field.name not in annotations or field.name in seen:
                continue
            seen.add(field.name)
            if heading := field.metadata["heading"]:
                add = parser.add_argument_group(heading).add_argument
            options = _reading(annotations[field.name], field) | field.metadata["options"]
            add(f"--{field.name.replace('_', '-')}", **options)
    return parser


def _reading(annotation: Any, field: dataclasses.Field[Any]) -> dict[str, Any]:
    """The arguments of ``add_argument`` that turn a flag's text into the field's type."""
    kind = (get_args(annotation) or [annotation])[0]  # the int of `int | None`
    limits = field.metadata["limits"]
    if "choices" in field.metadata["options"]:
        return {"type": str.lower if kind is str else kind}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind is int:
        return {"type": number(int, *(limits or (1, 2**20))), "metavar": "N"}
    if kind is float:
        return {"type": number(float, *(limits or (-math.inf, math.inf))), "metavar": "X"}
    return {"type": path} if kind is Path else {}


def parse(
    argv: Sequence[str],
    *,
    program: str,
    nproc: int | str,
    timeout: float,
    steps: int | None,
    max_steps: int,
    data: str | None,
    own: argparse.ArgumentParser | None,
    defaults: argparse.Namespace | None = None,
) -> argparse.Namespace:
    """The common flags, and those of ``own``. What ``defaults`` has overrides their defaults."""
    parser = Parser(prog=program, parents=[own] if own else [])
    add = parser.add_argument
    add("--nproc", type=int, metavar="N", help=f"all ranks on this machine (default: {nproc})")
    add_device(parser, "auto uses GPUs where it can; cuda never falls back to the CPU")
    add(
        "--share-gpus",
        action="store_true",
        help="with fewer GPUs than ranks, use NCCL all the same. It is slow: for trying things",
    )
    add("--seed", type=number(int, 0, 2**32 - 1), default=0, metavar="N", help="default: 0")
    add("--out", type=path, metavar="DIR", help="all that the run writes (default: under runs/)")
    add(
        "--timeout",
        type=number(float, 1, 604_800),
        default=timeout,
        metavar="S",
        help="seconds that a rank waits for the others (default: %(default)g)",
    )
    parser.set_defaults(steps=steps or 0, data=None)
    if steps is not None:
        default = f"default: {steps or 'as many as the data needs'}"
        add("--steps", type=number(int, 1, max_steps), metavar="N", help=default)
    if data:
        add("--data", type=path, metavar="PATH", help=data)
    return parser.parse_args(argv, defaults)

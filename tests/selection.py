"""Which of the collected tests run: by ``ONLY``, by ``SHARD``, and by their turn in a rotation."""

import re
import zlib
from itertools import groupby

import pytest


def belongs_to(item, names):
    """``ONLY=ddp`` keeps that program's tests: its own file, and its cases of the shared ones.

    The name of a folder of tests, such as ``verify``, keeps all of that folder.
    """
    case = getattr(item, "callspec", None)
    own = {item.path.stem.removeprefix("test_"), item.path.parent.name}
    return any(name in own or (case and case.params.get("name") == name) for name in names)


def in_shard(test_id, shard):
    """``SHARD=2/4`` keeps the second of four parts, which together have every test once."""
    match = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise pytest.UsageError(f"SHARD={shard} must be one of N parts, from 1/N to N/N.")
    return zlib.crc32(test_id.encode()) % int(match[2]) + 1 == int(match[1])


def turn(cases, count, day):
    """The ``count`` cases of that day. The days that follow take the others, and start again."""
    return [cases[(day * count + i) % len(cases)] for i in range(min(count, len(cases)))]


def resting(items, day):
    """The nightly cases of tests marked ``rotates`` whose turn is another day."""
    rotating = [
        i for i in items if i.get_closest_marker("rotates") and i.get_closest_marker("full")
    ]
    rest = set()
    for _, group in groupby(rotating, lambda item: (item.path, item.originalname)):
        cases = list(group)
        (count,) = cases[0].get_closest_marker("rotates").args
        rest |= set(cases) - set(turn(cases, count, day))
    return rest

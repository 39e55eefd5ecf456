"""Finding users' files, and telling one data set from another."""

import hashlib
import os
import unicodedata
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import torch

from everyrank.errors import BadInput

#: The files of each class.
Classes = dict[str, list[Path]]
MAX_FILES = 200_000
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


def entries(folder: Path) -> list[Path]:
    """What a folder holds, in the same order on every system, without hidden files."""
    found = (p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _CLUTTER)
    return sorted(found, key=name_of)


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def name_of(path: Path) -> str:
    name = os.fsencode(path.name).decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", name)  # macOS spells accents its own way


def files_under(
    folder: Path, suffixes: Collection[str] | None, limit: int = MAX_FILES
) -> list[Path]:
    """Those with one of the ``suffixes``, or all for ``None``."""

    def walk(folder: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
        for path in entries(folder):
            if path.is_dir():
                if path.resolve() not in parents:  # a link back up would never end
                    yield from walk(path, (*parents, path.resolve()))
            elif suffixes is None or path.suffix.lower() in suffixes:
                yield path

    found = list(islice(walk(folder, (folder.resolve(),)), limit + 1))
    if len(found) > limit:
        raise BadInput(f"{folder} holds more than the limit of {limit:,} files.")
    return found


def paths_in(classes: Classes) -> list[Path]:
    return [path for paths in classes.values() for path in paths]


def hold_out(classes: Classes, every: int) -> tuple[Classes, Classes]:
    """Split each class by file: the second, and every ``every``-th after it, is held out."""
    train = {c: [f for i, f in enumerate(files) if i % every != 1] for c, files in classes.items()}
    return train, {name: files[1::every] for name, files in classes.items()}


def fingerprint(*tensors: torch.Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(tuple(tensor.shape)).encode())
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]

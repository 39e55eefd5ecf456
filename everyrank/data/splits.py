"""Which files of a data set to train on, which to hold out, and which to leave alone."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from everyrank.data import files, formats
from everyrank.errors import BadInput

WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}
SPLIT_OF = {word: split for split, words in WORDS.items() for word in words}
_SOURCE_CODE = {".md", ".py", ".rst"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|citation|dataset_(infos?|dict))\b.*", re.I)


@dataclass(frozen=True)
class Splits:
    train: list[Path]
    #: Empty if the caller is to hold out a part of ``train``.
    held_out: list[Path]
    unused: list[Path]


def words_in(name: str) -> list[str]:
    """``train`` and ``labels`` for ``trainLabels_02``."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_in(name: str) -> str | None:
    """``train``, ``validation`` or ``test``, if the name has a word for one, and only one."""
    found = {SPLIT_OF[word] for word in words_in(name) if word in SPLIT_OF}
    return found.pop() if len(found) == 1 else None


def find(
    data: Path, val_data: Path | None, suffixes: Collection[str], usable: Callable[[Path], bool]
) -> Splits:
    """The files of ``--data`` and ``--val-data``. In a folder, those with ``suffixes`` count.

    ``usable`` looks into a file. It tells a shard from a table that only describes the shards.
    """
    held_out: list[Path] = []
    everything, groups = _groups(data, suffixes, usable)
    if val_data:
        beside, theirs = _groups(val_data, suffixes, usable)
        held_out = next(theirs[s] for s in ("validation", "test", None, "train") if s in theirs)
        everything += beside
    named = {file.resolve() for file in held_out}
    groups = {
        split: kept
        for split, paths in groups.items()
        if (kept := [path for path in paths if not named or path.resolve() not in named])
    }
    if not groups:
        raise BadInput("--val-data names all of --data, which leaves nothing to train on.")
    if "train" in groups and _size(groups.get(None, [])) > _size(groups["train"]):
        raise BadInput(
            f"{data} has a training split, and more data beside it, such as "
            f"{groups[None][0].name}. Name what to train on with --data, and the rest with "
            "--val-data."
        )
    if len(groups) > 1 and not groups.keys() & {"train", None}:
        raise BadInput(
            f"{data} has validation and test files, and none for training. "
            "Name what to train on with --data, and what to hold out with --val-data."
        )
    train = groups.pop(next(s for s in ("train", None, "validation", "test") if s in groups))
    # A competition's test file has no answers.
    others = (groups[s] for s in ("validation", "test") if s in groups and usable(groups[s][0]))
    held_out = held_out or next(others, [])
    used = {*train, *held_out}
    return Splits(train, held_out, [path for path in dict.fromkeys(everything) if path not in used])


def _groups(
    path: Path, suffixes: Collection[str], usable: Callable[[Path], bool]
) -> tuple[list[Path], dict[str | None, list[Path]]]:
    """All files, and those with data by their split."""
    if not path.is_dir():
        path.stat()
        return [path], {None: [path]}
    everything = files.files_under(path, None, limit=10 * files.MAX_FILES)
    found = _data_files([file for file in everything if formats.suffix(file) in suffixes], usable)
    if len(found) > files.MAX_FILES:
        raise BadInput(f"{path} holds more than the limit of {files.MAX_FILES:,} files.")
    if rest := [file for file in everything if formats.suffix(file) not in suffixes]:
        largest = max(rest, key=lambda file: file.stat().st_size)
        if all(_ABOUT_THE_DATA.fullmatch(file.name) for file in found):
            formats.head(largest)  # it may be an archive, say
            found = []
    if not found:
        raise BadInput(f"{path} has no data in files that end in {', '.join(sorted(suffixes))}.")
    groups: dict[str | None, list[Path]] = {}
    for file, split in zip(found, _splits_of(found, path), strict=True):
        groups.setdefault(split, []).append(file)
    if None in groups and len(groups) > 1:  # such as sample_submission.csv
        groups[None] = list(filter(usable, groups[None]))
    return everything, {split: paths for split, paths in groups.items() if paths}


def _data_files(found: list[Path], usable: Callable[[Path], bool]) -> list[Path]:
    """Without what describes the data, and without a second copy of it in another format."""
    for state in [file for file in found if file.name == "state.json"]:
        if listed := _saved_by_datasets(state):  # `map` leaves its caches beside these
            found = [file for file in found if file.parent != state.parent or file.name in listed]
    sizes: Counter[str] = Counter()
    for file in found:
        if not _ABOUT_THE_DATA.fullmatch(file.name):
            sizes[formats.suffix(file)] += file.stat().st_size
    main = max(sizes, key=sizes.__getitem__, default="")
    if main in formats.SUFFIXES or (any(map(_is_a_split, found)) and main not in _SOURCE_CODE):
        found = [file for file in found if not _ABOUT_THE_DATA.fullmatch(file.name)]
    copies: dict[Path, Path] = {}
    for file in sorted(found, key=lambda file: formats.suffix(file) != main):
        name, is_rows = formats.unpacked_name(file), formats.suffix(file) in formats.SUFFIXES
        if not is_rows or formats.suffix(file) == main or usable(file):
            copies.setdefault(name.with_suffix("") if is_rows else name, file)
    kept = set(copies.values())
    return [file for file in found if file in kept]


def _saved_by_datasets(state: Path) -> list[str]:
    try:
        return [entry["filename"] for entry in json.loads(state.read_bytes())["_data_files"]]
    except (ValueError, LookupError, TypeError):
        return []


def _is_a_split(file: Path) -> bool:
    return split_in(file.name) is not None and not rest_of(_stem(file))


def _stem(file: Path) -> str:
    return formats.unpacked_name(file).stem


def rest_of(name: str) -> tuple[str, ...]:
    """What a name says beside its split, and beside a shard's number."""
    return tuple(word for word in words_in(name) if word not in SPLIT_OF and word != "of")


def _splits_of(found: Sequence[Path], root: Path) -> list[str | None]:
    """The split in each file's path.

    Among other files, ``night-train.txt`` is only a book and ``test/`` a part of some source code.
    There a name counts if it says nothing else, or if its like is there for another split.
    """
    paths = [(*file.relative_to(root).parts[:-1], _stem(file)) for file in found]
    names = [next((part for part in parts if split_in(part)), "") for parts in paths]
    if not all(names):
        if 2 * _size(file for file in found if formats.suffix(file) in _SOURCE_CODE) > _size(found):
            return [None] * len(found)
        kinds = Counter(rest for rest, _ in {(rest_of(n), split_in(n)) for n in names if n})
        names = [n if not rest_of(n) or kinds[rest_of(n)] > 1 else "" for n in names]
    return [split_in(name) for name in names]


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)

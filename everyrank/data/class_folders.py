"""Labels from folders: which ones are classes, which are splits, and which are neither."""

import re
from collections.abc import Sequence
from pathlib import Path

from everyrank.data import files, splits
from everyrank.errors import BadInput

#: They say what a folder holds, or how it was packed, and not what its images show.
_HOLDERS = {"image", "images", "img", "imgs", "photos", "pictures", "jpegimages", "data", "set"}
_PARTS = {"part", "batch", "shard", "chunk", "fold"}
_UNLABELLED = {"unlabeled", "unlabelled", "unsup", "unsupervised", "pred", "predict", "inference"}
_NO_CLASS = {"masks", "annotations", "labels", *_HOLDERS, *_UNLABELLED}
_SPLIT_WORDS = set(splits.SPLIT_OF)


class NoLabels(BadInput):
    """The folders do not give the images their classes."""


def _by_subfolder(folder: Path, images: Sequence[Path]) -> dict[str, list[Path]]:
    """The images at any depth in each subfolder, by its name."""
    found: dict[str, list[Path]] = {}
    depth = len(folder.parts)
    for image in images:
        if len(parts := image.parts) > depth + 1 and parts[:depth] == folder.parts:
            found.setdefault(parts[depth], []).append(image)
    return found


def _inner(folder: Path, images: Sequence[Path]) -> Path:
    """An archive often unpacks into one more folder, as in ``seg_train/seg_train/forest``."""
    while len(only := files.subfolders(folder)) == 1 and files.subfolders(only[0]):
        is_loop = folder.resolve().is_relative_to(only[0].resolve())
        if is_loop or any(image.parent == folder for image in images):
            break
        if splits.split_in(only[0].name) is None and len(files.subfolders(only[0])) == 1:
            break
        folder = only[0]
    return folder


def find_splits(folder: Path, images: Sequence[Path]) -> dict[str, Path]:
    """The folder of each split. One without class folders, such as ``train``, may be a class."""
    folder = _inner(folder, images)
    subfolders = files.subfolders(folder)
    found: dict[str, Path] = {}
    for word, split in splits.SPLIT_OF.items():
        for path in subfolders:
            if word in splits.words_in(path.name) and files.subfolders(path):
                found.setdefault(split, _inner(path, images))
    others = [p for p in subfolders if not _is_no_class(p.name, [])]
    if "train" not in found:
        return {"train": folder} if others or not found else found
    if len(found) == 1:
        others = [p for p in others if "train" not in map(splits.split_in, splits.words_in(p.name))]
        with_images = _by_subfolder(folder, images)
        if odd := [p.name for p in others if p.name in with_images]:
            raise BadInput(
                f"{found['train']} looks like a training set, so what are {odd}? Name the training "
                "set with --data, and the held-out set with --val-data. If it is a class, put its "
                "images right in it."
            )
    return found


def _is_no_class(name: str, siblings: list[str]) -> bool:
    words = set(splits.words_in(name))
    if words == {"train"}:  # beside "bus", it is a class
        return any(splits.split_in(other) in ("validation", "test") for other in siblings)
    if "valid" in words and any("invalid" in other.lower() for other in siblings):
        return False
    numbered = [other for other in siblings if re.sub(r"\d", "", other) == re.sub(r"\d", "", name)]
    if len(numbered) > 1 and words & (_PARTS | _HOLDERS):
        return True
    twins = {splits.split_in(o) for o in siblings if splits.rest_of(o) == splits.rest_of(name)}
    if words & _SPLIT_WORDS and len(twins - {None}) > 1:  # dogs_train and dogs_test
        return True
    return bool(words & {"unlabeled", "unlabelled"}) or (
        bool(words) and words <= _NO_CLASS | _SPLIT_WORDS
    )


def classes_in(folder: Path, images: Sequence[Path], every_folder: bool) -> files.Classes:
    """With ``every_folder``, a folder is a class whatever it is called."""
    paths = files.subfolders(folder)
    names = [path.name for path in paths]
    # There may be thousands of classes, so compare only the names that have one of these words.
    doubtful_words = _NO_CLASS | _SPLIT_WORDS | _PARTS
    suspects = [name for name in names if doubtful_words.intersection(splits.words_in(name))]
    siblings = suspects[:50] + [name for name in names if "invalid" in name.lower()]
    excluded = set() if every_folder else {n for n in suspects if _is_no_class(n, siblings)}
    inside = _by_subfolder(folder, images)
    found = {files.name_of(p): inside.get(p.name, []) for p in paths if p.name not in excluded}
    if len(found) > 1 and (odd := [name for name in excluded if name.lower() == "train"]):
        raise BadInput(
            f"in {folder}, is {odd[0]} a class, or the training set? If every folder there is a "
            "class, add --labels folders. Or else move those away that are none."
        )
    if len(found) < 2 and excluded:
        verdict = "are no classes" if len(excluded) > 1 else "is no class"
        raise NoLabels(
            f"the images in {folder} have no labels: {', '.join(sorted(excluded)[:5])} "
            f"{verdict}. Put them in a subfolder for each class, or give the trainer a CSV with "
            "--labels FILE. If these are classes, give it --labels folders."
        )
    return found

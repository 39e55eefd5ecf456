"""Your image files with their classes, to train on and to hold out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from everyrank.common.wording import counted, listed
from everyrank.data import class_folders, files, formats, label_tables, rows
from everyrank.data.class_folders import NoLabels
from everyrank.data.files import Classes
from everyrank.data.summary import Summary, file_names
from everyrank.errors import BadInput

# Pillow may not read all of these. Then it is better to name a photo than to leave it out.
SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png"}
SUFFIXES |= {".ppm", ".tif", ".tiff", ".webp"}
#: The value of ``--labels`` that makes every folder a class.
FOLDERS = "folders"


@dataclass(frozen=True)
class LabelledImages:
    train: Classes
    #: It has the same classes, some perhaps with no file.
    held_out: Classes
    summary: Summary


def find(
    data: Path,
    limit: int = files.MAX_FILES,
    options: rows.Options = rows.DEFAULTS,
    labels: str | None = None,
) -> LabelledImages:
    """``data`` is a folder, or a table in one. ``labels`` is a table's path, or ``folders``."""
    summary = Summary()
    by_split, source, everything = _read(data, limit, options, labels, summary)
    if "train" not in by_split and len(by_split) > 1:
        raise BadInput(
            f"{data} has no training set. Name one with --data, and one with --val-data."
        )
    train = by_split.get("train") or next(iter(by_split.values()))
    others = {split: classes for split, classes in by_split.items() if classes is not train}
    if options.val_data:
        their_labels = labels if labels == FOLDERS else None  # a table is for --data alone
        others, _, their_files = _read(options.val_data, limit, options, their_labels, summary)
        everything += their_files
    split = next(
        (s for s in ("validation", "test", "train") if _has_labels(others.get(s), train)), None
    )
    if split:
        held_out = _with_the_classes_of(train, others[split])
        named = {path.resolve() for path in files.paths_in(held_out)} if options.val_data else set()
        train = {
            c: [p for p in ps if not named or p.resolve() not in named] for c, ps in train.items()
        }
        origin = "from --val-data" if options.val_data else f"from the {split} set"
    elif options.val_data:
        raise BadInput(
            f"--val-data {options.val_data} has no image of these classes: {listed(train)}."
        )
    else:
        (train, held_out), origin = files.hold_out(train, every=10), "every tenth of each class"
    if len(train) < 2:
        raise BadInput(f"{data} needs a subfolder of images for each of two or more classes.")
    for name, paths in train.items():
        if not paths:
            raise BadInput(f"the class {name!r} in {data} has no images to train on.")
    counts = len(files.paths_in(train)), len(files.paths_in(held_out))
    if not counts[1]:
        raise BadInput(f"some class in {data} needs two files or more: one is held out.")
    if sum(counts) > limit:
        raise BadInput(f"{data} holds more than the limit of {limit:,} files.")

    summary.add("training", f"{counted(counts[0], 'image')}, labelled by {source}")
    summary.add("held out", f"{counted(counts[1], 'image')}, {origin}")
    if absent := [name for name, paths in held_out.items() if not paths]:
        summary.add("held out", f"none of {listed(absent, 6)}, which the scores so leave out")
    used = {*files.paths_in(train), *files.paths_in(held_out)}
    unused = [path for path in dict.fromkeys(everything) if path not in used]
    roots = [root if root.is_dir() else root.parent for root in (data, options.val_data) if root]
    if images := [path for path in unused if path.suffix.lower() in SUFFIXES]:
        folders = dict.fromkeys(path.parent for path in images)
        summary.add("unused", f"{counted(len(images), 'image')} in {file_names(folders, roots)}")
    summary.add(
        "unused", file_names([p for p in unused if p.suffix.lower() not in SUFFIXES], roots)
    )
    return LabelledImages(train, held_out, summary)


def _has_labels(classes: Classes | None, train: Classes) -> bool:
    """``test/unknown`` is only there to please a loader that wants a class folder."""
    known = {name.casefold() for name in train}
    names = [name for name, paths in (classes or {}).items() if paths]
    return len(names) > 1 or any(name.casefold() in known for name in names)


def _with_the_classes_of(train: Classes, classes: Classes) -> Classes:
    spelt = {name.casefold(): name for name in train} | {name: name for name in train}
    matched: Classes = {name: [] for name in train}
    odd = []
    for name, paths in classes.items():
        if own := spelt.get(name) or spelt.get(name.casefold()):
            matched[own] += paths
        elif paths:
            odd.append(name)
    if odd:
        raise BadInput(f"these classes are held out, and no training image has them: {odd[:10]}")
    return matched


def _read(
    data: Path, limit: int, options: rows.Options, labels: str | None, summary: Summary
) -> tuple[dict[str, Classes], str, list[Path]]:
    """Each split's classes, the source of their labels in words, and all files but that source."""
    tables = [Path(labels).expanduser().absolute()] if labels and labels != FOLDERS else []
    root = data
    if not data.is_dir():
        if data.exists():
            formats.head(data)
        if not data.exists() or formats.suffix(data) not in formats.SUFFIXES:
            raise BadInput(f"{data} is not a folder of images, or a table of their labels.")
        root, tables = data.parent, [data]
    everything = files.files_under(root, None, 10 * limit)
    images = [path for path in everything if path.suffix.lower() in SUFFIXES]
    if not images:
        for path in sorted(everything, key=lambda path: path.stat().st_size)[-1:]:
            formats.head(path)  # it may be an archive, say
        raise BadInput(f"{root} has no image files. Pixels inside a table are not read.")

    in_folders, refusal = {}, None
    if not tables:
        try:
            in_folders = _by_folders(root, images, labels == FOLDERS)
        except BadInput as error:
            refusal = error
    candidates = [] if labels == FOLDERS else label_tables.candidates(everything, root)
    reader = label_tables.Tables(root, images if tables or candidates else [], options)
    # Images that are all in one folder need a table for their classes.
    has_classes = sum(bool(paths) for some in in_folders.values() for paths in some.values()) > 1
    needs_table = not has_classes or bool(options.columns)
    tables = tables or reader.naming_images(candidates, or_refuse=needs_table)
    if refusal and not tables:
        raise refusal
    in_tables = _grouped(reader.read(tables), root) if tables else {}
    if in_folders and not options.columns and (has_classes or not tables):
        if not _agree(in_tables.values(), in_folders.values()):
            raise BadInput(
                f"the folders in {root} and {tables[0].name} give the images different classes. "
                f"Say which count: --labels {tables[0]} or --labels folders."
            )
        if len(in_tables) <= len(in_folders):  # or else only the table knows the splits
            return in_folders, "their folders", everything
    if not tables:
        raise BadInput(f"--columns needs a table of labels, and {root} has none. See --labels.")
    summary.add("columns", *reader.reader.columns())
    summary.add("unused", *reader.reader.unused_columns())
    summary.add("skipped", *reader.reader.skipped())
    return in_tables, file_names(tables, [root]), [p for p in everything if p not in tables]


def _by_folders(root: Path, images: Sequence[Path], every_folder: bool) -> dict[str, Classes]:
    found = {}
    for split, folder in class_folders.find_splits(root, images).items():
        try:
            found[split] = class_folders.classes_in(folder, images, every_folder)
        except NoLabels:
            if split == "train":
                raise
    if not any(map(files.paths_in, found.values())):
        raise NoLabels(
            f"the images in {root} have no labels. Put them in a subfolder for each class, or "
            "give the trainer a CSV with --labels FILE."
        )
    return found


def _grouped(labels: Sequence[label_tables.Label], root: Path) -> dict[str, Classes]:
    """In an order that does not depend on that of the rows."""
    by_split: dict[str, Classes] = {}
    for label in sorted(labels, key=lambda label: (label.name, label.image.parts)):
        by_split.setdefault(label.split, {}).setdefault(label.name, []).append(label.image)
    if not by_split:
        raise BadInput(f"the table of labels names none of the images in {root}.")
    return by_split


def _agree(first: Iterable[Classes], second: Iterable[Classes]) -> bool:
    """Whether both sort the images alike, under whatever names."""
    a, b = (
        {path: name for classes in each for name, paths in classes.items() for path in paths}
        for each in (first, second)
    )
    pairs = {(name, b.get(path)) for path, name in a.items()}
    return len(pairs) == len({x for x, _ in pairs}) == len({y for _, y in pairs} - {None})

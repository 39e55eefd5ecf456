"""Labels from a table beside the images: Kaggle's CSV, or Hugging Face's ``metadata.csv``."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from everyrank.data import columns, formats, rows, splits
from everyrank.data.columns import Columns, ColumnsByRole
from everyrank.errors import BadInput

ROLES = ("image", "label", "split")
_IMAGE = (
    "file_name filename file image_path img_path filepath filepaths file_path path image_name "
    "img_name image_id imageid img_id image img id_code id name"
)
_LABEL = "label labels class class_name category target"
_SPLIT = ("split", "subset", "data set")
_NO_LABEL = {"text", "caption", "prompt", "description", "width", "height", "url", "size"}
_NOT_THE_LABELS = re.compile("submission|sample.?sub|prediction", re.I)


@dataclass(frozen=True)
class Label:
    image: Path
    name: str
    split: str
    place: str


def candidates(everything: Sequence[Path], root: Path) -> list[Path]:
    """The files that may be tables of labels. A competition's sample has made-up ones."""
    return [
        path
        for path in everything
        if formats.suffix(path) in formats.SUFFIXES - {".json", ".arrow"}
        and (len(path.relative_to(root).parts) <= 2 or path.name.lower().startswith("metadata."))
        and not _NOT_THE_LABELS.search(path.name)
    ]


def _key(text: str) -> str:
    """A spreadsheet drops an id's leading zeros, and pandas may write 7 as 7.0."""
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", normalize("NFC", text).casefold())


class Tables:
    """Reads tables whose ids name some of ``images``, with or without folders and extensions."""

    def __init__(self, root: Path, images: Sequence[Path], options: rows.Options) -> None:
        self.root, self.asked = root, columns.parse(options.columns, ROLES)
        self.reader = rows.Reader(self._choose, self._label, self.asked, options.max_skipped)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            for name in (image.name, image.stem):
                self._by_name[_key(name)].append(image)

    def _choose(self, found: Columns) -> ColumnsByRole:
        image = found.given("image") or found.among(*_IMAGE.split())[:1]
        split = found.given("split") or found.among(*_SPLIT)[:1]
        label = found.given("label") or found.among("label") or found.among(*_LABEL.split())
        rest = [name for name in found.names if name and name not in (*image, *split)]
        if not image and label and len(rest) == 2:
            image = tuple(name for name in rest if name not in label)
        elif not label and len(rest) == 1 and columns.spelling(rest[0]) not in _NO_LABEL:
            label = (rest[0],)
        if not (image and label):
            lacking = "label" if image else "image"
            raise found.missing(f"has no column for the {lacking}", "image=NAME,label=NAME")
        if len(label) > 1 and "label" not in self.asked:
            raise columns.undecided("label", label)
        return {"image": image, "label": label, "split": split}

    def _split_of(self, path: Path) -> str | None:
        parts = path.relative_to(self.root).parts if path.is_relative_to(self.root) else [path.name]
        return next(filter(None, map(splits.split_in, parts)), None)

    def _find(self, text: str, table: Path) -> Path:
        *folders, name = text.strip().replace("\\", "/").split("/")
        found = self._by_name.get(_key(name), [])
        tail = [_key(folder) for folder in folders if folder not in ("", ".", "..")]
        split = self._split_of(table) or "train"
        for is_meant in (
            lambda path: [*map(_key, path.parent.parts[-len(tail) :])] == tail or not tail,
            lambda path: path.is_relative_to(table.parent),
            lambda path: (self._split_of(path.parent) or "train") == split,
            lambda path: path.parent == table.parent.joinpath(*folders),
            lambda path: name in (path.name, path.stem),
        ):
            if len(found) > 1:
                found = list(filter(is_meant, found)) or found
        if len(found) > 1:
            raise BadInput(
                f"names {text}, which may be {found[0]} or {found[1]}. Write its folder and its "
                "extension too."
            )
        # train/7.jpg is missing, and test/7.jpg is another image.
        elsewhere = found and self._split_of(found[0].parent)
        if not found or (elsewhere == "test" != split and not tail and self._split_of(table)):
            raise rows.Skip("names no image that is there")
        return found[0]

    def _label(self, cells: rows.Cells) -> Label:
        text, name = cells.text("image").strip(), " ".join(cells.text("label", " ").split())
        if not text or not name or name.lower() in ("nan", "n/a", "#n/a"):
            raise rows.Skip(f"has no {'label' if text else 'image'}")
        image = self._find(text, cells.path)
        if re.fullmatch(r"-?\d+[.,]0*", name):  # pandas writes these where one label is missing
            name = re.sub(r"[.,].*", "", name)
        split = self._split_of(cells.path) or self._split_of(image.parent) or "train"
        written = cells.text("split").strip()
        if written and not splits.split_in(written):
            raise BadInput(f"has the split {written!r}, which is not train, val or test.")
        return Label(image, normalize("NFC", name), splits.split_in(written) or split, cells.place)

    def naming_images(self, tables: Sequence[Path], or_refuse: bool) -> list[Path]:
        """Those that give an image a label. With ``or_refuse``, it says why there is none."""
        found, refusals = [], []
        for table in tables:
            trial = rows.Reader(self._choose, self._label, self.asked)
            try:
                found += [table for _ in islice(trial.read(table), 1)]
            except BadInput as error:
                refusals.append((self._split_of(table) == "test", str(error)))
        # The training set's own table must not be passed over for that of another split.
        lacks_training = all(self._split_of(table) in ("validation", "test") for table in found)
        if or_refuse and refusals and lacks_training:
            raise BadInput(min(refusals)[1])
        return found

    def read(self, tables: Sequence[Path]) -> list[Label]:
        """One label for each image."""
        labels = [label for table in tables for label in self.reader.read(table)]
        names = self._spellings(Counter(label.name for label in labels), tables[0])
        by_image: dict[Path, Label] = {}
        for label in labels:
            label = Label(label.image, names[label.name], label.split, label.place)
            first = by_image.setdefault(label.image, label)
            if first.name != label.name:
                raise BadInput(
                    f"{label.image.name} is {first.name!r} in {first.place} and {label.name!r} in "
                    f"{label.place}. An image takes one label. Of several tables, name one with "
                    "--labels."
                )
            if first.split == "train":  # a table of all images may stand beside those of the splits
                by_image[label.image] = label
        return list(by_image.values())

    def _spellings(self, counts: Counter[str], table: Path) -> dict[str, str]:
        """``Cat`` is ``cat``, where that is commoner. ``A`` and ``a`` stay two classes."""
        if "label" not in self.asked:
            doubt = None
            if any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in counts):
                doubt = "are measurements"
            elif counts.total() > 20 and len(counts) > 0.9 * counts.total():
                doubt = "are nearly all different"
            elif sum(_is_several(name, counts) for name in counts) > 1:
                doubt = "seem to be several for one image"
            if doubt:
                raise BadInput(
                    f"the labels in {table} {doubt}, such as {list(counts)[-1][:40]!r}. Name the "
                    "column of classes, even if it is this one, with --columns label=NAME."
                )
        commonest: dict[str, str] = {}
        return {
            name: commonest.setdefault(_loosely(name) if len(name) > 2 else name, name)
            for name in sorted(counts, key=lambda name: (-counts[name], name))
        }


def _loosely(name: str) -> str:
    return normalize("NFKC", name).casefold().removesuffix(".")


def _is_several(name: str, counts: Counter[str]) -> bool:
    parts = re.split(r"[\s|;,]+", name)
    return len(parts) > 1 and (
        any(mark in name for mark in "|[") or all(p in counts for p in parts)
    )

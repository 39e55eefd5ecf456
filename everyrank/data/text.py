"""Text for the lessons: the running Python's own standard library, or your files."""

import re
import sysconfig
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from everyrank.data import files
from everyrank.errors import BadInput

TEXT_HELP = "a UTF-8 text file, or a folder of them"
LINES_HELP = "a folder with a subfolder of UTF-8 text files for each class"
MAX_BYTES = 64 * 2**20
MIN_BYTES = 4096
PACKAGES = ("asyncio", "email", "importlib", "multiprocessing", "unittest", "xml")
WORDS_PER_LINE = 16
SUFFIXES = {".md", ".py", ".rst", ".text", ".txt"}
_STDLIB = Path(sysconfig.get_path("stdlib"))


@dataclass(frozen=True)
class Text:
    """Text as ``uint8`` byte tokens. The last 10% is held out."""

    train: torch.Tensor
    val: torch.Tensor

    @property
    def fingerprint(self) -> str:
        return files.fingerprint(self.train, self.val)

    def batches(self, steps: int, size: int, length: int, seed: int) -> torch.Tensor:
        """Global batches of random windows, as ``int64`` of shape ``[steps, size, length + 1]``.

        The inputs are ``[..., :-1]`` and the targets ``[..., 1:]``.
        """
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(self.train) - length, (steps, size), generator=generator)
        return self.train.unfold(0, length + 1, 1)[starts].long()


@dataclass(frozen=True)
class Lines:
    """Lines of text as hashed word ids of shape ``[n, 16]``, padded with 0, and their classes."""

    #: One more than the largest word id.
    vocabulary: ClassVar[int] = 8192
    train_words: torch.Tensor
    train_labels: torch.Tensor
    val_words: torch.Tensor
    val_labels: torch.Tensor
    classes: tuple[str, ...]

    @property
    def fingerprint(self) -> str:
        return files.fingerprint(
            self.train_words, self.train_labels, self.val_words, self.val_labels
        )

    def batches(self, steps: int, size: int, seed: int) -> torch.Tensor:
        """Global batches of random training lines, as indices of shape ``[steps, size]``."""
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(len(self.train_labels), (steps, size), generator=generator)


def sample_files() -> list[Path]:
    return sorted(_STDLIB.glob("[a-z]*.py"), key=files.name_of)


def load_text(path: Path | None = None) -> Text:
    """Your text from ``path``, or the standard library's top-level modules."""
    if path is None:
        paths = sample_files()
    else:
        paths = files.files_under(path, SUFFIXES) if path.is_dir() else [path]
    _refuse_large(paths)
    text = bytearray("\n".join(map(_read, paths)), "utf-8")
    if len(text) < MIN_BYTES:
        raise BadInput(
            f"{path or _STDLIB} has {len(text):,} bytes of text, and {MIN_BYTES:,} are needed. "
            f"In a folder, these files count: {' '.join(sorted(SUFFIXES))}."
        )
    tokens, cut = torch.frombuffer(text, dtype=torch.uint8), len(text) * 9 // 10
    return Text(tokens[:cut].clone(), tokens[cut:].clone())


def load_lines(path: Path | None = None) -> Lines:
    """Your classes of text from ``path``, or the lines of six standard-library packages.

    Every fourth file of a class is held out whole. Lines of fewer than three words are left out.
    """
    if path is None:
        classes = {name: _package_source(name) for name in PACKAGES}
    elif path.is_dir():
        classes = {files.name_of(p): files.files_under(p, SUFFIXES) for p in files.subfolders(path)}
    else:
        raise BadInput(f"{path} is not a folder. --data takes {LINES_HELP}.")
    if len(classes) < 2:
        raise BadInput(f"{path} needs a subfolder of text files for each of two or more classes.")
    _refuse_large(files.paths_in(classes))
    for name, paths in classes.items():
        if len(paths) < 2:
            raise BadInput(f"the class {name!r} needs two text files or more: one is held out.")
    train, val = files.hold_out(classes, every=4)
    return Lines(*_hash_lines(train), *_hash_lines(val), tuple(classes))


def _package_source(name: str) -> list[Path]:
    paths = files.files_under(_STDLIB / name, {".py"})
    # Some builds of Python ship a package's tests inside it, and some do not.
    return [path for path in paths if "test" not in path.relative_to(_STDLIB).parts]


def _hash_lines(classes: dict[str, list[Path]]) -> tuple[torch.Tensor, torch.Tensor]:
    rows, labels = [], []
    for label, (name, paths) in enumerate(classes.items()):
        for line in (line for path in paths for line in _read(path).split("\n")):
            words = re.findall(r"[^\W_]+", line.lower())[:WORDS_PER_LINE]
            if len(words) >= 3:
                # hash() differs from one process to the next; a checksum does not.
                ids = [1 + zlib.crc32(word.encode()) % (Lines.vocabulary - 1) for word in words]
                rows.append(ids + [0] * (WORDS_PER_LINE - len(ids)))
                labels.append(label)
        if label not in labels[-1:]:
            raise BadInput(f"the class {name!r} has no line of three words or more in {paths[0]}.")
    return torch.tensor(rows), torch.tensor(labels)


def _refuse_large(paths: Sequence[Path]) -> None:
    size = sum(path.stat().st_size for path in paths)
    if size > MAX_BYTES:
        raise BadInput(f"--data has {size / 2**20:,.1f} MiB of text. The lessons' limit is 64 MiB.")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 (byte {error.start:,}). Save it as UTF-8.") from None

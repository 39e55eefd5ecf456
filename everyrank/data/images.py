"""Small grey images for the lessons: the Fashion-MNIST sample, IDX files or class folders."""

import gzip
import math
import re
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from everyrank.data import files, labels, pixels, splits
from everyrank.errors import BadInput

IMAGES_HELP = "a folder of images, with a subfolder for each class or a CSV of labels, or IDX files"
SAMPLE = Path(__file__).parent / "fashion_mnist"
SAMPLE_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
SIZE = 28
MAX_IDX_BYTES = 2**30
_TRAIN = splits.WORDS["train"]
_HELD_OUT = (*splits.WORDS["validation"], "t10k", *splits.WORDS["test"])
Split = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Images:
    """Grey images as ``uint8`` of shape ``[n, 1, 28, 28]``, with ``int64`` labels."""

    train_images: torch.Tensor
    train_labels: torch.Tensor
    val_images: torch.Tensor
    val_labels: torch.Tensor
    classes: tuple[str, ...]

    @property
    def fingerprint(self) -> str:
        return files.fingerprint(
            self.train_images, self.train_labels, self.val_images, self.val_labels
        )


def load_images(path: Path | None = None) -> Images:
    """Your images from ``path``, or 6,000 + 1,000 of Fashion-MNIST (Zalando Research, MIT)."""
    folder = path or SAMPLE
    if paths := idx_files(folder):
        train, val, classes = read_idx_splits(paths)
        return Images(_shrink_all(train[0]), train[1], _shrink_all(val[0]), val[1], classes)
    found = labels.find(folder)
    scale = pixels.find_scale(files.paths_in(found.train))
    train, val = (_read_classes(classes, scale) for classes in (found.train, found.held_out))
    return Images(*train, *val, tuple(found.train))


def idx_files(folder: Path) -> list[Path]:
    paths = files.entries(folder) if folder.is_dir() else []
    return [p for p in paths if re.search(r"idx\d-ubyte(\.gz)?$", p.name, re.I)]


def read_idx_splits(paths: list[Path]) -> tuple[Split, Split, tuple[str, ...]]:
    """The training and the held-out images with their labels, and the names of the classes."""
    train, val = _idx_split(paths, _TRAIN), _idx_split(paths, _HELD_OUT)
    if odd := sorted(set(val[1].tolist()) - set(train[1].tolist())):
        raise BadInput(f"these labels are held out, and no training image has them: {odd}")
    names = tuple(map(str, range(int(train[1].max()) + 1)))
    return train, val, SAMPLE_CLASSES if paths[0].parent == SAMPLE else names


def read_idx(path: Path, dimensions: int) -> torch.Tensor:
    """The bytes of an IDX file, in its shape. The file may be gzipped."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            magic, *shape = struct.unpack(f">{dimensions + 1}I", file.read(4 * dimensions + 4))
            size = math.prod(shape)
            if magic != 0x800 + dimensions or size == 0:
                raise BadInput(f"{path} is not an IDX file of bytes in {dimensions} dimensions.")
            if size > MAX_IDX_BYTES:
                raise BadInput(f"{path} is larger than the limit of 1 GiB.")
            body = file.read(size + 1)
    except (gzip.BadGzipFile, EOFError, struct.error, zlib.error) as error:
        raise BadInput(f"{path} is damaged: {error}") from None
    if len(body) != size:
        raise BadInput(f"{path} is damaged: it does not hold the {size:,} bytes that it declares.")
    return torch.frombuffer(bytearray(body), dtype=torch.uint8).view(shape)


def _idx_split(paths: list[Path], words: tuple[str, ...]) -> Split:
    def find(kind: str) -> Path:
        pattern = rf"(^|[-_.])({'|'.join(words)})[-_.]{kind}"
        matches = [p for p in paths if re.search(pattern, p.name, re.I)]
        if len({p.name.lower().removesuffix(".gz") for p in matches}) != 1:
            raise BadInput(
                f"{paths[0].parent} needs one IDX file named like {words[0]}-{kind}-idx…-ubyte, "
                f"and has {len(matches)}."
            )
        return matches[0]

    images, numbers = read_idx(find("images"), 3), read_idx(find("labels"), 1)
    if len(images) != len(numbers):
        raise BadInput(f"{find('images')} has {len(images):,} images for {len(numbers):,} labels.")
    return images, numbers.long()


def _read_classes(classes: dict[str, list[Path]], scale: pixels.Scale) -> Split:
    images = [_shrink(pixels.open_image(path, SIZE, scale)) for path in files.paths_in(classes)]
    numbers = [label for label, some in enumerate(classes.values()) for _ in some]
    return torch.stack(images).unsqueeze(1), torch.tensor(numbers)


def _shrink_all(images: torch.Tensor) -> torch.Tensor:
    if images.shape[1:] != (SIZE, SIZE):
        images = torch.stack([_shrink(Image.fromarray(image.numpy())) for image in images])
    return images.unsqueeze(1)


def _shrink(image: Image.Image) -> torch.Tensor:
    small = image.convert("L").resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(small))

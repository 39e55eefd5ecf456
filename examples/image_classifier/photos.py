"""Your images, decoded once into one file of pixels that every rank maps into memory."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

import network
import settings
from everyrank import BadInput, training
from everyrank.common.wording import listed
from everyrank.data import images, labels, pixels
from everyrank.data.summary import EXAMPLES, Summary, file_names
from everyrank.launch import devices
from settings import Config

MAX_FILES = 2_000_000
MAX_CLASSES = 10_000


@dataclass(frozen=True)
class ImageDataset:
    """The training images, and after them the held-out ones."""

    path: Path
    fingerprint: str
    labels: np.ndarray
    train_count: int
    #: For these images: it has their classes, and how their pixels are scaled.
    model_config: network.ModelConfig
    summary: Summary

    @property
    def held_out(self) -> np.ndarray:
        return np.arange(self.train_count, len(self.labels))

    @property
    def held_out_labels(self) -> torch.Tensor:
        return torch.from_numpy(self.labels[self.train_count :]).long()

    def take(self, indices: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Pixels as ``uint8`` of shape ``[n, height, width, channels]``, and labels."""
        size, channels = self.model_config.size, self.model_config.channels
        taken = _mapped(self.path).reshape(-1, size, size, channels)[indices]
        return torch.from_numpy(taken), torch.from_numpy(self.labels[indices])


@functools.cache
def _mapped(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, mode="r"))


def fitted(image: Image.Image, size: int, channels: int) -> bytes:
    """The largest square in the middle of an image, at that size."""
    image = image.convert("RGB" if channels == 3 else "L")
    return ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR).tobytes()


def in_threads(function: Callable[[Path], Any], paths: Sequence[Path]) -> Iterator[Any]:
    with ThreadPoolExecutor(devices.cores()) as pool:
        for start in range(0, len(paths), 256):
            yield from pool.map(function, paths[start : start + 256])


def decode(
    paths: Sequence[Path], size: int, channels: int, scale: pixels.Scale | None = None
) -> Iterator[bytes]:
    """Each file's pixels. In the end, it names up to ten files that it could not read."""

    def read(path: Path) -> bytes | BadInput:
        try:
            return fitted(pixels.open_image(path, size, scale), size, channels)
        except BadInput as error:
            return error

    problems: list[str] = []
    for result in in_threads(read, paths):
        if isinstance(result, BadInput):
            problems.append(str(result))
        else:
            yield result
        if len(problems) == 10:
            break
    if problems:
        raise BadInput("\n".join(problems))


def prepare(config: Config, path: Path | None) -> ImageDataset:
    """Read ``path``, or the shipped sample, unless ``--cache`` has its pixels already."""
    size, idx_files = config.size, images.idx_files(path or images.SAMPLE)
    channels = 1 if idx_files and config.model == "convnet" else 3
    scale: dict[str, Sequence[float]] = {}
    if idx_files:
        if config.val_data or config.labels:
            raise BadInput("IDX files have labels and a held-out set of their own.")
        (train, train_labels), (val, val_labels), classes = images.read_idx_splits(idx_files)
        numbers, count = torch.cat([train_labels, val_labels]).numpy(), len(train)
        files, chunks, summary = idx_files, _resized([train, val], size, channels), Summary()
        summary.add("training", f"{count:,} images, from IDX files")
        summary.add("held out", f"{len(val):,} images")
    else:
        assert path is not None
        found = labels.find(path, MAX_FILES, config.reading, config.labels)
        classes, summary, splits = tuple(found.train), found.summary, (found.train, found.held_out)
        numbers = np.array([i for s in splits for i, name in enumerate(classes) for _ in s[name]])
        files = [file for split in splits for name in classes for file in split[name]]
        chunks, count = _decoded(files, size, scale), sum(map(len, found.train.values()))
    if len(classes) > MAX_CLASSES:
        raise BadInput(f"{path} has {len(classes):,} classes. The limit is {MAX_CLASSES:,}.")

    key, needed = ((size, size, channels), count), len(numbers) * size * size * channels
    assert config.cache
    cached = training.cached(config.cache, files, key, needed, chunks, lambda: scale)
    digest = hashlib.sha256(f"{cached.fingerprint} {count}".encode() + numbers.tobytes())
    model_config = settings.model_config(config, classes, channels, cached.notes)
    data = ImageDataset(cached.path, digest.hexdigest()[:16], numbers, count, model_config, summary)
    summary.add("classes", f"{len(classes):,}: {listed(classes, 10)}")
    summary.add("pixels", pixels.describe(cached.notes))
    for index in np.unique(np.linspace(0, count - 1, EXAMPLES).astype(int)):
        name = f"image {index:,}" if idx_files else file_names([files[index]], [path])
        values, label = data.take(np.array([index]))
        seen = f"{size} × {size} × {channels} values from {values.min()} to {values.max()}"
        summary.examples.append(f"{name}, as {seen}  →  {classes[label]}")
    return data


def _decoded(files: list[Path], size: int, scale: dict[str, Sequence[float]]) -> Iterator[bytes]:
    """It fills in ``scale``. Nothing is read if the cache has the pixels."""
    scale.update(pixels.find_scale(files, in_threads))
    yield from decode(files, size, 3, scale)


def _resized(splits: list[torch.Tensor], size: int, channels: int) -> Iterator[bytes]:
    for grey in (split.numpy() for split in splits):
        if (*grey.shape[1:], channels) == (size, size, 1):
            yield grey.tobytes()
        else:
            yield from (fitted(Image.fromarray(image), size, channels) for image in grey)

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


def find_scale(paths: Sequence[Path]) -> pixels.Scale:
    return pixels.find_scale(paths, _in_threads)


def _in_threads(function: Callable[[Path], Any], paths: Sequence[Path]) -> Iterator[Any]:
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
    for result in _in_threads(read, paths):
        if isinstance(result, BadInput):
            problems.append(str(result))
        else:
            yield result
        if len(problems) == 10:
            break
    if problems:
        raise BadInput("\n".join(problems))


@dataclass(frozen=True)
class _Source:
    """The images, before they are decoded."""

    files: list[Path]
    channels: int
    chunks: Iterator[bytes]
    labels: np.ndarray
    train_count: int
    classes: tuple[str, ...]
    summary: Summary
    #: It is filled in while ``chunks`` is read.
    scale: dict[str, Sequence[float]]


def prepare(config: Config, path: Path | None) -> ImageDataset:
    """Read ``path``, or the shipped sample, unless ``--cache`` has its pixels already."""
    size = config.size
    if idx_files := images.idx_files(path or images.SAMPLE):
        if config.val_data or config.labels:
            raise BadInput("IDX files have labels and a held-out set of their own.")
        source = _from_idx(idx_files, size, 1 if config.model == "convnet" else 3)
    else:
        assert path is not None
        source = _from_files(labels.find(path, MAX_FILES, config.reading, config.labels), size)
    classes, count, shape = source.classes, source.train_count, (size, size, source.channels)
    if len(classes) > MAX_CLASSES:
        raise BadInput(f"{path} has {len(classes):,} classes. The limit is {MAX_CLASSES:,}.")
    needed = len(source.labels) * size * size * source.channels
    assert config.cache
    cached = training.cached(
        config.cache, source.files, (shape, count), needed, source.chunks, lambda: source.scale
    )
    digest = hashlib.sha256(f"{cached.fingerprint} {count}".encode() + source.labels.tobytes())
    fingerprint, summary = digest.hexdigest()[:16], source.summary
    model_config = settings.model_config(config, classes, source.channels, cached.notes)
    data = ImageDataset(cached.path, fingerprint, source.labels, count, model_config, summary)
    summary.add("classes", f"{len(classes):,}: {listed(classes, 10)}")
    summary.add("pixels", pixels.describe(cached.notes))
    for index in np.unique(np.linspace(0, count - 1, EXAMPLES).astype(int)):
        name = f"image {index:,}" if idx_files else file_names([source.files[index]], [path])
        values, label = data.take(np.array([index]))
        seen = f"{size} × {size} × {source.channels} values from {values.min()} to {values.max()}"
        summary.examples.append(f"{name}, as {seen}  →  {classes[label]}")
    return data


def _from_idx(files: list[Path], size: int, channels: int) -> _Source:
    (train, train_labels), (val, val_labels), classes = images.read_idx_splits(files)
    chunks = (chunk for split in (train, val) for chunk in _resized(split.numpy(), size, channels))
    summary, numbers = Summary(), torch.cat([train_labels, val_labels]).numpy()
    summary.add("training", f"{len(train):,} images, from IDX files")
    summary.add("held out", f"{len(val):,} images")
    return _Source(files, channels, chunks, numbers, len(train), classes, summary, {})


def _from_files(found: labels.LabelledImages, size: int) -> _Source:
    pairs = [
        (file, label)
        for split in (found.train, found.held_out)
        for label, name in enumerate(found.train)
        for file in split[name]
    ]
    files, numbers = [file for file, _ in pairs], np.array([label for _, label in pairs])
    count = sum(map(len, found.train.values()))
    scale: dict[str, Sequence[float]] = {}

    def chunks() -> Iterator[bytes]:
        scale.update(find_scale(files))
        yield from decode(files, size, 3, scale)

    return _Source(files, 3, chunks(), numbers, count, tuple(found.train), found.summary, scale)


def _resized(grey: np.ndarray, size: int, channels: int) -> Iterator[bytes]:
    if (*grey.shape[1:], channels) == (size, size, 1):
        yield grey.tobytes()
    else:
        yield from (fitted(Image.fromarray(image), size, channels) for image in grey)

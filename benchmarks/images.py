"""The classifier's ``cpu`` preset against a plain loop with the settings of pytorch/examples."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.measure import Result, cpu_preset, outside_file
from everyrank.data import load_images
from everyrank.runtime.checks import Check


def baseline(folder: Path) -> tuple[float, float]:
    """The seconds of its training steps alone, on batches that are ready, and its accuracy."""
    torch.manual_seed(0)
    data = load_images(folder)
    train, val = ((x / 255 - 0.286) / 0.353 for x in (data.train_images, data.val_images))
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Dropout(0.25), nn.Flatten(), nn.Linear(64 * 12 * 12, 128), nn.ReLU()),
        *(nn.Dropout(0.5), nn.Linear(128, 10)),
    )
    optimizer = torch.optim.Adadelta(model.parameters())
    began = time.monotonic()
    for epoch in range(3):
        optimizer.param_groups[0]["lr"] = 0.7**epoch
        for images, labels in zip(train.split(64), data.train_labels.split(64), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
    seconds = time.monotonic() - began
    with torch.no_grad():
        guesses = torch.cat([model.eval()(part).argmax(1) for part in val.split(100)])
    return seconds, float((guesses == data.val_labels).float().mean())


def measure(scratch: Path) -> Iterator[Result]:
    folder = outside_file(
        "FASHION_MNIST",
        "/usr/share/datasets/fashion-mnist",
        "train-images-idx3-ubyte.gz",
        "Debian's dataset-fashion-mnist",
    ).parent
    theirs, their_accuracy = baseline(folder)
    ours, scores = cpu_preset("image_classifier", folder, scratch, "val_accuracy")
    detail = f"{', '.join(f'{x:.4f}' for x in scores)}, against the baseline's {their_accuracy:.4f}"
    yield Result(Check("accuracy on Fashion-MNIST", min(scores), ">=", 0.915), detail)
    detail = f"the whole command takes {ours:.1f} s, and the baseline's steps {theirs:.1f} s"
    yield Result(Check("speed-up on Fashion-MNIST", theirs / ours, ">=", 6.0), detail)

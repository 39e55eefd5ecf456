"""Classify new images with a trained model: ``python predict.py OUT IMAGE_OR_FOLDER...``.

``OUT`` is the trainer's ``--out``. The output is CSV: the file, its class and the probability.
With ``--csv FILE``, it goes into that file, with a header and each file's id.
"""

import argparse
import csv
import hashlib
import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

import network
import photos
import report
from everyrank import BadInput
from everyrank.data import files, labels, pixels
from everyrank.training.cache import default_cache

#: A file, its class and that class's probability.
Prediction = tuple[Path, str, float]


def load(out: Path, device: torch.device) -> tuple[nn.Module, network.ModelConfig]:
    config = network.ModelConfig(**json.loads((out / network.CONFIG).read_bytes()))
    model = config.build()
    model.load_state_dict(load_file(out / "model.safetensors"))
    return model.to(device).eval(), config


@torch.no_grad()
def predict(out: Path, paths: Sequence[Path], device: torch.device) -> Iterator[Prediction]:
    model, config = load(out, device)
    scale = config.pixel_scale
    if scale is not None:
        unseen = [path for path in paths if pixels.type_of(path) not in ("8-bit", *scale)]
        if own := pixels.find_scale(unseen, photos.in_threads):
            print(f"the model has seen no such pixels: {pixels.describe(own)}", file=sys.stderr)
            scale = {**scale, **own}
    for start in range(0, len(paths), 64):
        batch = paths[start : start + 64]
        raw = bytearray().join(photos.decode(batch, config.size, config.channels, scale))
        shape = len(batch), config.size, config.size, config.channels
        images = torch.frombuffer(raw, dtype=torch.uint8).view(shape).to(device)
        best = model(network.as_input(images, config)).softmax(1).max(1)
        rows = zip(batch, best.indices.tolist(), best.values.tolist(), strict=True)
        for path, label, probability in rows:
            yield path, config.classes[label], round(probability, 4)


def print_csv(predictions: Iterable[Prediction]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for path, name, probability in predictions:
        writer.writerow([report.as_cell(str(path)), report.as_cell(name), probability])


def write_csv(file: Path, predictions: Iterable[Prediction]) -> None:
    """An error in the predictions leaves no half of a file."""
    earlier = file.read_bytes() if file.is_file() else b""
    if earlier and not _receipt(earlier).exists():
        raise BadInput(
            f"{file} exists, and is not as predict.py wrote it. Move it away, or change --csv."
        )
    writer = csv.writer(table := io.StringIO())
    writer.writerow(["id", "file", "class", "probability"])
    for path, name, probability in predictions:
        writer.writerow([*map(report.as_cell, (path.stem, str(path), name)), probability])
    file.write_bytes(content := table.getvalue().encode())
    with suppress(OSError, BadInput):  # with no cache folder, the file is never replaced
        _receipt(content).touch()


def _receipt(content: bytes) -> Path:
    """An empty file in the user's cache, which records that ``predict.py`` wrote these bytes."""
    return default_cache() / f"predictions-{hashlib.sha256(content).hexdigest()[:32]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--csv", type=Path, metavar="FILE")
    args = parser.parse_args()
    try:
        if not (args.out / network.CONFIG).exists():
            raise BadInput(f"{args.out} has no model.json. Is it the --out of a finished run?")
        found: list[Path] = []
        for given in args.images:
            if given.is_dir():
                found += files.files_under(given, labels.SUFFIXES, photos.MAX_FILES)
            else:
                found.append(given)
        if not found:
            raise BadInput("there is no image in " + ", ".join(map(str, args.images)))
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if args.csv:
            write_csv(args.csv, predict(args.out, found, device))
        else:
            print_csv(predict(args.out, found, device))
    except (OSError, ValueError, SafetensorError, BadInput) as error:
        parser.exit(2, f"error: {error}\n")

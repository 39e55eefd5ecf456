"""Cut the sample from the published Fashion-MNIST files: ``cut.py SOURCE DESTINATION``."""

import gzip
import struct
import sys
from pathlib import Path

import torch

from everyrank.data.images import read_idx


def cut(source: Path, destination: Path) -> None:
    for split, per_class in (("train", 600), ("t10k", 100)):
        names = f"{split}-images-idx3-ubyte.gz", f"{split}-labels-idx1-ubyte.gz"
        images, labels = read_idx(source / names[0], 3), read_idx(source / names[1], 1)
        firsts = [(labels == label).nonzero().flatten()[:per_class] for label in labels.unique()]
        keep = torch.cat(firsts).sort().values
        for name, kept in zip(names, (images[keep], labels[keep]), strict=True):
            header = struct.pack(f">{kept.dim() + 1}I", 0x800 + kept.dim(), *kept.shape)
            body = header + kept.numpy().tobytes()
            (destination / name).write_bytes(gzip.compress(body, mtime=0))


if __name__ == "__main__":
    cut(Path(sys.argv[1]), Path(sys.argv[2]))

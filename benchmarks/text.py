"""The language model's ``cpu`` preset against a plain GPT with nanoGPT's published CPU settings."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from benchmarks.measure import Result, cpu_preset, outside_file
from everyrank.data import text
from everyrank.runtime.checks import Check
from everyrank.tools.gpu_check.baseline import GPT

LAYERS, HEADS, WIDTH, CONTEXT, BATCH, STEPS = 4, 4, 128, 64, 12, 2000


def baseline(path: Path) -> tuple[float, float]:
    """The seconds of its training steps alone, and its held-out loss."""
    torch.manual_seed(0)
    alphabet, ids = torch.tensor(list(path.read_bytes())).unique(return_inverse=True)
    train, val = ids.tensor_split([len(ids) * 9 // 10])
    model = GPT(
        vocabulary=len(alphabet),
        hidden_size=WIDTH,
        layers=LAYERS,
        heads=HEADS,
        intermediate_size=4 * WIDTH,
        context=CONTEXT,
    )
    windows = train.unfold(0, CONTEXT + 1, 1)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dims], "weight_decay": decay}
        for dims, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    began = time.monotonic()
    for step in range(STEPS):
        cosine = 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - 100) / (STEPS - 100)))
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / 101 if step < 100 else cosine
        model(windows[torch.randint(len(windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds, held_out = time.monotonic() - began, val.unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        return seconds, sum(float(model(p)) * len(p) for p in held_out.split(64)) / len(held_out)


def measure(scratch: Path) -> Iterator[Result]:
    plays = outside_file("EVERYRANK_TEST_DATA", None, "tinyshakespeare.txt", "karpathy/char-rnn")
    code = scratch / "python.txt"
    code.write_bytes(b"".join(path.read_bytes() for path in text.sample_files()[::4]))
    for name, path, goal in (("tiny Shakespeare", plays, 1.88), ("Python's source", code, None)):
        theirs, their_loss = baseline(path)
        ours, losses = cpu_preset("language_model", path, scratch, "val_loss")
        detail = f"{', '.join(f'{x:.3f}' for x in losses)}, against the baseline's {their_loss:.3f}"
        yield Result(
            Check(f"held-out loss on {name}", max(losses), "<=", goal or their_loss), detail
        )
        detail = f"the whole command takes {ours:.1f} s, and the baseline's steps {theirs:.1f} s"
        yield Result(Check(f"speed-up on {name}", theirs / ours, ">=", 4.0), detail)

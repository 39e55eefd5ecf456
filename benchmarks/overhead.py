"""A trainer's step against a bare DDP loop on the same model, optimizer and batch size.

The bare loop reads no data and logs nothing. The two take turns, since a machine's speed drifts.
"""

import importlib
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import everyrank
from benchmarks.measure import Result, run_trainer
from everyrank import catalog, training
from everyrank.data import load_images, load_text
from everyrank.models import ConvNet, Llama, LlamaConfig
from everyrank.runtime.checks import Check

STEPS, TURNS = 120, 3


def bare_loop(name: str, config: Any) -> list[float]:
    dist.init_process_group("gloo")
    local_batch, model = config.batch // 2, nn.Module()
    if name == "language_model":
        sizes = ("vocabulary", "hidden_size", "layers", "heads", "kv_heads", "intermediate_size")
        model = Llama(LlamaConfig(*(getattr(config, size) for size in sizes)))
        windows = load_text().batches(STEPS, local_batch, config.context, dist.get_rank())
        inputs, targets = windows[..., :-1].contiguous(), windows[..., 1:].flatten(1)
    else:
        model = ConvNet(width=config.width, batch_norm=config.batch_norm)
        model.to(memory_format=torch.channels_last)
        data = load_images()
        picks = torch.randint(len(data.train_labels), (STEPS, local_batch))
        inputs, targets = data.train_images[picks] / 64 - 1, data.train_labels[picks]
    first, *_, last = (p for p in model.parameters() if p.dim() > 1)
    optimizer = training.new_optimizer(config, model, [first, last])
    ddp, ticks = DistributedDataParallel(model), [time.perf_counter()]
    for step, (x, y) in enumerate(zip(inputs, targets, strict=True), 1):
        for group in optimizer.param_groups:
            group["lr"] = training.learning_rate(config, step)
        F.cross_entropy(ddp(x).flatten(0, -2), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.clip)
        optimizer.step()
        optimizer.zero_grad()
        ticks.append(time.perf_counter())
    dist.destroy_process_group()
    return torch.tensor(ticks, dtype=torch.float64).diff().tolist()


def measure(scratch: Path) -> Iterator[Result]:
    run = everyrank.start("overhead", argv=["--device", "cpu", "--out", str(scratch)])
    for name in ("language_model", "image_classifier"):
        with catalog.find(name).importable():
            preset = importlib.import_module("settings").PRESETS["cpu"]
        config = SimpleNamespace(**vars(replace(preset, steps=STEPS)))
        ours, bare = [], []
        for _ in range(TURNS):
            run_trainer(
                name, scratch / "out", "--preset", "cpu", "--device", "cpu", "--steps", STEPS
            )
            ours += [row["seconds"] for row in training.read_metrics(scratch / "out")]
            bare += run.launch(bare_loop, name, config)[0]
        a, b = statistics.median(ours), statistics.median(bare)
        detail = f"{a * 1000:.1f} ms against {b * 1000:.1f} ms, medians of {TURNS * STEPS} steps"
        yield Result(Check(f"a step of {name}, over a bare loop's", a / b, "<=", 1.05), detail)

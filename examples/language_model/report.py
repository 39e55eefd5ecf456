"""What a run measures, prints and draws."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from matplotlib.figure import Figure

import settings
from everyrank import Run, plots, training
from everyrank.gpus import GPUS, identify
from everyrank.launch import environ
from everyrank.plan.timing import flops_for_a_token


def utilisation(flops_per_second: float, gpu: str, gpus: int) -> float | None:
    """The fraction of the dense 16-bit peak of ``gpus`` GPUs, if the table has that device name."""
    name = identify(gpu)
    return flops_per_second / (gpus * GPUS[name]["tflops"] * 1e12) if name else None


def measure(run: Run, config: settings.Config, vocabulary: int) -> dict[str, float]:
    """From the median of the last 100 steps, which leaves out compilation."""
    last = deque((row["seconds"] for row in training.read_metrics(run.out)), 100)
    speed = config.batch * config.context / statistics.median(last or [math.inf])
    found = {"tokens_per_second": speed, "peak_memory_bytes": training.peak_memory(run.device)}
    if run.device_type == "cuda" and config.precision != "fp32":
        # Model FLOPs utilisation (MFU), as the PaLM paper counts it: recomputation earns nothing.
        job, _ = settings.as_planned(replace(config, vocabulary=vocabulary))
        flops = speed * flops_for_a_token(job, recompute=False)
        # All nodes are taken to be alike. A GPU that ranks share counts once.
        ranks_here = environ.local_world_size()
        gpus = run.world_size * min(ranks_here, torch.cuda.device_count()) // ranks_here
        if mfu := utilisation(flops, torch.cuda.get_device_name(run.device), gpus):
            found["mfu"] = mfu
    return found


def summary(metrics: Mapping[str, Any], sample: str | None) -> None:
    print(f"held-out loss: {metrics['val_loss']:.3f} nats per token")
    mfu = f", {metrics['mfu']:.0%} of the GPUs' peak (MFU)" if "mfu" in metrics else ""
    print(f"{metrics['tokens_per_second']:,.0f} tokens per second{mfu}")
    print(f"rank 0's peak memory: {metrics['peak_memory_bytes'] / 2**20:,.0f} MiB")
    if sample is not None:
        print(f"a sample:\n{sample}")


def curves(run: Run) -> Figure:
    figure, axes = plots.subplots()
    training.plot_curve(axes, run, "loss", "training batch")
    training.plot_curve(axes, run, "val_loss", "held-out text")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.legend()
    return figure

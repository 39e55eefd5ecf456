"""What a run prints and draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import nn

import meshes
import models
from everyrank import Run, plots
from everyrank.data.summary import shortened, shown
from everyrank.training.transfers import local_shard
from rollouts import PHASES
from tasks import Task
from torch_engine import TorchEngine


def warn_of_gap(step: int, gap: float, limit: float | None) -> None:
    """The check comes at the end, which may be days away."""
    if dist.get_rank() == 0 and limit is not None and not gap <= limit:
        print(f"step {step}: the engine and the trainer differ by {gap:.2g}, past {limit:g}")


def holdings(
    policy: nn.Module | None, engine: Any, shapes: Mapping[str, torch.Size], layout: meshes.Layout
) -> dict[str, Any]:
    """The parameters on this rank, and how many a trainer would have if all were split evenly."""

    def count(model: nn.Module | None) -> int:
        return sum(local_shard(p).numel() for p in model.parameters()) if model else 0

    copies = {name: 1 if meshes.split_dim(name) is None else layout.trainer_tp for name in shapes}
    even_shard = sum(shape.numel() / copies[name] for name, shape in shapes.items()) / layout.fsdp
    inside = engine.model if isinstance(engine, TorchEngine) else None
    server = engine is not None and inside is None
    return {
        "trainer": count(policy),
        "even_shard": even_shard,
        "engine": count(inside),
        "server": server,
    }


def summary(
    run: Run, ranks: Sequence[dict[str, Any]], held_out: Sequence[Task], tokenizer: models.Tokenizer
) -> None:
    print("\nparameters    trainer      engine")
    for rank, held in enumerate(ranks):
        engine = "a server" if held["server"] else f"{held['engine']:,}"
        print(f"rank {rank:<3}{held['trainer']:>13,} {engine:>11}")
    print(f"\n{f'{len(held_out):,} held-out':<16}before    after")
    for name in (
        key.removesuffix("_after") for key in ranks[0]["scores"] if key.endswith("_after")
    ):
        print(
            f"{name:<14}{run.metrics[f'{name}_before']:>8.1%} {run.metrics[f'{name}_after']:>8.1%}"
        )
    for task, *groups in list(zip(held_out, *ranks[0]["greedy"], strict=False))[:2]:
        question, answer = shortened(task.question, 70), shortened(task.answer, 16)
        print("\n" + shown(f"{question}  (answer: {answer})"))
        for when, (episode,) in zip(("before", "after"), groups, strict=True):
            print(shown(f"  {when:<7} {shortened(tokenizer.decode(episode.tokens), 70)}"))


def curves(run: Run, log: Sequence[dict[str, Any]]) -> Figure:
    figure, (scores, times) = plots.subplots(2, height=5.2, height_ratios=(2.2, 1))
    steps = [row["step"] for row in log]
    scores.plot(steps, [row["reward"] for row in log], label="mean reward")
    scores.plot(steps, [row["tied_groups"] for row in log], label="tied groups", linewidth=1)
    points = {0: run.metrics["accuracy_before"]}
    points |= {row["step"]: row["val_accuracy"] for row in log if "val_accuracy" in row}
    points[run.steps] = run.metrics["accuracy_after"]
    scores.plot(list(points), list(points.values()), "o-", label="held-out accuracy")
    scores.set(xlabel="step", ylabel="reward, or fraction")
    scores.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, columnspacing=1)
    means = [1000 * sum(row[f"{name}_seconds"] for row in log) / (len(log) or 1) for name in PHASES]
    times.barh(["generate", "reward", "train", "move weights"], means, color=plots.SERIES_COLORS[5])
    times.set(xlabel="time in a step (ms)")
    times.invert_yaxis()
    return figure

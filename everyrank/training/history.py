"""``metrics.jsonl``: reading it back, mending it for a resume, and plotting it."""

import json
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from everyrank.launch import environ
from everyrank.runtime.run import Run

LOG = "metrics.jsonl"
_POINTS = 2000


def read_metrics(out: Path) -> Iterator[dict[str, Any]]:
    """The lines of ``metrics.jsonl``, one for each step."""
    with (out / LOG).open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def rewind_log(out: Path, checkpoint: Path, step: int) -> None:
    """Make the log end at ``step``, from the checkpoint's copy if the log itself is cut short."""
    log, copy = out / LOG, checkpoint / LOG
    log.touch()
    size, lines = _whole_lines(log, step)
    if lines < step and copy.exists():
        shutil.copyfile(copy, log)
        size, lines = _whole_lines(log, step)
    if lines < step:
        print(f"{log} has lost {step - lines:,} of its first {step:,} steps. Training goes on.")
    with log.open("r+b") as file:
        file.truncate(size)


def _whole_lines(log: Path, last_step: int) -> tuple[int, int]:
    """Their bytes and their number. Later steps will run again, and a kill can cut a line."""
    size = lines = 0
    with log.open("rb") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > last_step:
                    break
            except ValueError:
                break
            size, lines = size + len(line), lines + 1
    return size, lines


def gap_to_log(out: Path, expected: list[list[float]]) -> float:
    """The largest relative difference between the log's first ``[loss, grad_norm]`` and these."""
    rows = islice(read_metrics(out), len(expected))
    logged = np.array([[row["loss"], row["grad_norm"]] for row in rows], dtype=float)
    return float(np.abs(logged / np.array(expected) - 1).max())


def plot_curve(axes: Any, run: Run, name: str, label: str) -> None:
    """One of the log's numbers by step. A held-out score ends with that in ``run.metrics``."""
    from everyrank.plots import SERIES_COLORS

    held_out = name in run.metrics
    every = 1 if held_out else -(-run.steps // _POINTS)
    log = read_metrics(run.out) if environ.rank() == 0 else ()  # other nodes may not have it
    rows = (row for row in log if name in row and row["step"] % every == 0)
    points = {row["step"]: row[name] for row in rows}
    if held_out:
        points.setdefault(run.steps, run.metrics[name])
    style = {"marker": "o", "color": SERIES_COLORS[2]} if held_out else {"linewidth": 1}
    axes.plot(list(points), list(points.values()), label=label, **style)

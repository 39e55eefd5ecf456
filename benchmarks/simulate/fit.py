"""``python -m benchmarks.simulate.fit`` fits the constants in ``everyrank/gpus/speed.json``.

It fits to four of the published models, and scores on the other three. Run it after a change to
how the simulator counts work, and commit what it writes.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.simulate import published
from benchmarks.simulate.published import PublishedRun
from everyrank import catalog
from everyrank.gpus import speed
from everyrank.simulator.hollow.recording import Recording

#: Each constant's expected value, which holds it where the runs say little, and its limit.
#: The links' shares are not among them: nearly every published run hides its traffic.
EXPECTED = {
    "matmul": (0.75, 0.95),
    "matmul_ramp": (100, 1000),
    "attention": (0.5, 0.9),
    "attention_ramp": (200, 2000),
    "head_ramp": (10, 200),
    "memory": (0.75, 0.95),
    "hop": (3e-6, 3e-5),
    "contention": (0.1, 1),
}
#: A constant that doubles costs as much as a run that is off by this share.
_PRIOR = 0.05
#: A run that is off by more than this counts for less. Some rows differ from their neighbours.
_OUTLIER = 0.05
#: The fit ends with a step that moves no run's time by more than this share.
_SETTLED = 0.02
RESULTS = catalog.ROOT / "benchmarks" / "simulate" / "results.json"


def least_squares(errors: Callable[[np.ndarray], np.ndarray], start: list[float]) -> np.ndarray:
    """Gauss-Newton steps on the constants' logarithms. ``errors`` are logarithms of ratios."""
    expected, limit = np.log(np.array(list(EXPECTED.values()))).T
    values, prior = np.log(start), _PRIOR / np.log(2)
    for _ in range(6):
        now = errors(np.exp(values))
        nudges = 0.02 * np.eye(len(values))
        slopes = np.stack([errors(np.exp(values + each)) - now for each in nudges], 1) / 0.02
        weights = np.sqrt(np.minimum(1, _OUTLIER / np.maximum(abs(now), 1e-9)))
        left = np.vstack([weights[:, None] * slopes, prior * np.eye(len(values))])
        right = -np.concatenate([weights * now, prior * (values - expected)])
        step = np.linalg.lstsq(left, right)[0].clip(-0.7, 0.7)
        values = np.minimum(limit, values + step)
        if abs(slopes @ step).max() < _SETTLED:
            break
    return np.exp(values)


def fit(runs: Sequence[tuple[PublishedRun, Recording]], family: str) -> dict[str, float]:
    own = [
        pair for pair in runs if pair[0].is_fitted and speed.family(pair[0].row["gpu"]) == family
    ]
    base = speed.constants_of(own[0][0].row["gpu"])

    def errors(values: np.ndarray) -> np.ndarray:
        constants = replace(base, **dict(zip(EXPECTED, values.tolist(), strict=True)))
        return np.log([run.simulated_seconds(made, constants) / run.seconds for run, made in own])

    values = least_squares(errors, [getattr(base, name) for name in EXPECTED])
    return {name: float(f"{value:.3g}") for name, value in zip(EXPECTED, values, strict=True)}


def compare(runs: Sequence[tuple[PublishedRun, Recording]]) -> list[dict[str, Any]]:
    """Each run's measured and simulated seconds, with today's constants."""
    keys = ("model", "gpu", "gpus", "sequence_length", "micro_batch")
    return [
        {key: run.row[key] for key in keys}
        | {
            "fitted": run.is_fitted,
            "measured": round(run.seconds, 4),
            "simulated": round(run.simulated_seconds(made, speed.constants_of(run.row["gpu"])), 4),
            "planned": round(run.planned_seconds(), 4),
        }
        for run, made in runs
    ]


def score(rows: Sequence[dict[str, Any]], key: str = "simulated") -> dict[str, float]:
    """The error on the runs that nothing was fitted to."""
    errors = [abs(row[key] / row["measured"] - 1) for row in rows if not row["fitted"]]
    median, nine_in_ten = np.quantile(errors, [0.5, 0.9]).round(3).tolist()
    return {"runs": len(errors), "median": median, "nine_in_ten": nine_in_ten}


def main(runs: Sequence[tuple[PublishedRun, Recording]]) -> None:
    speed.TABLE["fitted"] = {family: fit(runs, family) for family in speed.TABLE["fitted"]}
    rows = compare(runs)
    speed.TABLE["error"] = score(rows)
    table = json.dumps(speed.TABLE, indent=2) + "\n"
    (catalog.PACKAGE / "gpus" / "speed.json").write_text(table, encoding="utf-8")
    head = json.dumps({"source": published.SOURCE, "constants": speed.TABLE["fitted"]})[:-1]
    lines = ",\n".join(map(json.dumps, rows))
    RESULTS.write_text(f'{head}, "runs": [\n{lines}\n]}}\n', encoding="utf-8")
    print(table)


if __name__ == "__main__":
    main([(run, run.record()) for run in published.read()])

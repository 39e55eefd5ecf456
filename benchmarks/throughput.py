"""The language model's tokens a second, against a plain GPT loop of the same size and batch.

Both sides use float32, AdamW and all the cores. They take turns, since a machine's speed drifts.
"""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Measurement, run_trainer, timed
from everyrank import plan
from everyrank.tools.gpu_check.benchmarks import baseline_sizes

PRESET, STEPS, TURNS = "laptop", 40, 7


def our_speed(scratch: Path) -> float:
    (scratch / "text").write_bytes(Path(statistics.__file__).read_bytes())  # the baseline's
    flags = ["--preset", PRESET, "--optimizer", "adamw", "--steps", STEPS, "--sample", 0]
    flags += ["--device", "cpu", "--nproc", 2, "--data", scratch / "text"]
    return run_trainer("language_model", scratch / "out", *flags)[1]["tokens_per_second"]


def plain_speed() -> float:
    job = plan.preset(PRESET)
    settings = baseline_sizes(job) | {
        "device": "cpu",
        "batch": job.batch,
        "micro_batch": job.batch,
        "precision": "fp32",
        "compiled": False,
        "steps": STEPS,
    }
    _, output = timed(
        sys.executable, "-m", "everyrank.tools.gpu_check.baseline", json.dumps(settings)
    )
    return float(output.splitlines()[-1].split()[0])


def measure(scratch: Path) -> Iterator[Measurement]:
    turns = [(our_speed(scratch), plain_speed()) for _ in range(TURNS)]
    ours, plain = map(statistics.median, zip(*turns, strict=True))
    ratios = ", ".join(f"{a / b:.2f}" for a, b in turns)
    detail = f"{ours:,.0f} tokens a second against {plain:,.0f}. Turn by turn: {ratios}"
    yield Measurement("speed-up at the same size and batch", ours / plain, detail)

"""``simulate`` and ``plan`` against published runs, and what a simulation costs."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import psutil

from benchmarks.measure import ENV, Measurement, Result
from benchmarks.simulate import fit, published
from everyrank.runtime.checks import Check

#: For each number of H100s with 96 GB, torchtitan's reserved GiB and tokens a second for a GPU.
#: From pytorch/torchtitan, benchmarks/llama3_h100_202412_torchtitan.md, tables 1 and 3.
TORCHTITAN = {8: (82.4, 5762), 128: (67.0, 5605)}


def llama(gpus: int, scratch: Path) -> tuple[dict[str, Any], float, int]:
    """The command's report, its seconds, and the most memory that its processes held together."""
    options = ["--gpus", gpus, "--memory", 96, "--json", published.SCRIPTS / "llama.py"]
    command = [sys.executable, "-m", "everyrank", "simulate", *map(str, options)]
    began, most = time.monotonic(), 0
    with (scratch / "report").open("w") as output:
        first = psutil.Popen(command, env=ENV, stdout=output, stderr=DEVNULL)
        while first.poll() is None:
            with suppress(psutil.Error):  # a page that several share counts once
                family = (first, *first.children(recursive=True))
                most = max(most, sum(process.memory_full_info().pss for process in family))
            time.sleep(0.5)
    return json.loads((scratch / "report").read_bytes()), time.monotonic() - began, most


def measure(scratch: Path) -> Iterator[Result | Measurement]:
    reports = {gpus: llama(gpus, scratch) for gpus in (*TORCHTITAN, 1024)}
    for gpus, (measured, speed) in TORCHTITAN.items():
        report = reports[gpus][0]
        simulated = report["peak_reserved_bytes"] / 2**30
        name = f"error of the peak memory, Llama 3.1 8B on {gpus} H100s"
        yield Result(
            Check(name, abs(simulated / measured - 1), "<=", 0.05),
            f"{simulated:.1f} GiB reserved, and {measured} published. Tokens a second for a GPU: "
            f"{report['tokens_per_second'] / gpus:,.0f}, and {speed:,} on H100s limited to 500 W",
        )
    (_, few, _), (_, many, nbytes) = reports[8], reports[1024]
    yield Result(
        Check("time to simulate 1,024 GPUs, over that for 8", many / few, "<=", 2),
        f"{many:.0f} s and {nbytes / 1e9:.1f} GB. "
        f"For 8: {few:.0f} s and {reports[8][2] / 1e9:.1f} GB",
    )
    runs = [(run, run.record()) for run in published.read()]
    fullest = max(run.share_of_memory(recording) for run, recording in runs)
    yield Result(
        Check("the most of its GPU that a published run needs", fullest, "<=", 1),
        f"all {len(runs)} ran, so none may be too large",
    )
    rows = fit.compare(runs)
    for tool, key, limit in (("simulate", "simulated", 0.1), ("plan", "planned", 0.15)):
        error = fit.score(rows, key)
        yield Result(
            Check(f"median error of {tool}'s time for a step", error["median"], "<=", limit),
            f"nine in ten of {error['runs']} runs are within {error['nine_in_ten']:.0%}",
        )

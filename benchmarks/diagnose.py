"""The time and the memory that ``everyrank diagnose`` takes for a log of 1 GB."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.measure import ENV, Result
from everyrank.runtime.checks import Check

SIZE, RANKS = 10**9, 64
#: A child starts with the peak memory of its parent, and this parent has torch. So a small one
#: stands between them.
_MEASURED = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "everyrank", "diagnose", "--json", sys.argv[1]])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_FAILURE = """\
[rank37]: Traceback (most recent call last):
[rank37]:   File "train.py", line 53, in <module>
[rank37]: KeyError: 'labels'
"""


def _training(rng: random.Random, rank: int) -> str:
    """Coloured progress lines, among NCCL's own."""
    if rng.random() < 0.3:
        return (
            f"node{rank // 8}:{rank}:7 [{rank % 8}] NCCL INFO AllReduce: {rng.getrandbits(48):x}\n"
        )
    return (
        f"[rank {rank}] \x1b[32mINFO\x1b[0m step {rng.randrange(10**6)} loss {rng.random():.4f}\n"
    )


def _noisy(rng: random.Random, rank: int) -> str:
    """The same, with an error that the job survives on one line in a hundred."""
    if rng.random() < 0.01:
        return (
            f"[rank {rank}] retrying: ConnectionResetError: [Errno 104] Connection reset by peer\n"
        )
    return _training(rng, rank)


def _write(path: Path, line: Callable[[random.Random, int], str]) -> None:
    rng = random.Random(0)
    block = "".join(line(rng, i % RANKS) for i in range(100_000)).encode()
    with path.open("wb") as file:
        while file.tell() < SIZE:
            file.write(block)
        file.write(_FAILURE.encode())


def measure(scratch: Path) -> Iterator[Result]:
    for name, line in {"a 1 GB log": _training, "a 1 GB log full of retries": _noisy}.items():
        _write(log := scratch / "job.log", line)
        began = time.monotonic()
        with log.open(encoding="utf-8") as file:
            lines = sum(1 for _ in file)
        baseline, began = time.monotonic() - began, time.monotonic()
        command = [sys.executable, "-c", _MEASURED, str(log)]
        report, peak = subprocess.check_output(command, env=ENV, text=True).splitlines()
        seconds = time.monotonic() - began
        found = json.loads(report)
        if (found["ranks"], found["evidence"][-1]["line"]) != ([37], lines):
            raise RuntimeError(f"the planted failure was not found: {report}")
        detail = f"{lines:,} lines, which Python only counts in {baseline:.1f} s"
        yield Result(Check(f"seconds for {name}", seconds, "<=", 60.0), detail)
        megabytes = int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6
        yield Result(Check(f"peak MB for {name}", megabytes, "<=", 200.0), "the whole process")

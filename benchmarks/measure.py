"""What the benchmarks share: their results, and timing a whole command."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from everyrank import catalog
from everyrank.runtime.checks import Check

ENV = {**os.environ, "PYTHONPATH": str(catalog.ROOT)}


@dataclass(frozen=True)
class Measurement:
    name: str
    value: float
    #: The figures behind the ratio.
    detail: str

    def __str__(self) -> str:
        value = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        return f"{self.name}: {value}\n      {self.detail}"


@dataclass(frozen=True)
class Result:
    """A measurement with a limit. Past it, the code has regressed or the comparison is unfair."""

    check: Check
    detail: str

    def __str__(self) -> str:
        if self.check.passed:
            return str(Measurement(self.check.name, self.check.value, self.detail))
        return f"{self.check}\n      {self.detail}"


def timed(*command: object, **variables: str) -> tuple[float, str]:
    """The seconds that a command takes, and its output."""
    env = {**ENV, **variables}
    began = time.monotonic()
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{Path(str(command[0])).name} failed:\n{done.stdout}{done.stderr}")
    return time.monotonic() - began, done.stdout


def trainer_command(name: str, out: Path, *flags: object) -> list[str]:
    return list(map(str, [sys.executable, catalog.find(name).main, "--out", out, *flags]))


def run_trainer(name: str, out: Path, *flags: object) -> tuple[float, dict[str, Any]]:
    """The seconds of the whole command, in a new ``--out``, and its metrics."""
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as cache:  # preparing the data counts
        seconds, _ = timed(*trainer_command(name, out, "--cache", cache, *flags))
    return seconds, json.loads((out / "run.json").read_bytes())["metrics"]


def cpu_preset(name: str, data: Path, scratch: Path, metric: str) -> tuple[float, list[float]]:
    """The median seconds of ``--preset cpu`` on three seeds, and each seed's score."""
    flags = ("--preset", "cpu", "--nproc", 2, "--device", "cpu", "--data", data)
    runs = [run_trainer(name, scratch / "out", *flags, "--seed", seed) for seed in range(3)]
    return statistics.median(s for s, _ in runs), [metrics[metric] for _, metrics in runs]


def outside_file(variable: str, default: str | None, name: str, source: str) -> Path:
    path = Path(os.environ.get(variable, default or "."), name)
    if not path.exists():
        raise FileNotFoundError(f"Set {variable} to the folder that holds {name}, from {source}.")
    return path


def watched(*command: object) -> tuple[int, str]:
    """The most anonymous memory that all of a command's processes held at once, and its output."""
    most = 0
    with tempfile.TemporaryFile("w+") as output:
        with psutil.Popen(list(map(str, command)), env=ENV, stdout=output, stderr=output) as first:
            while first.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    sizes = [p.memory_info() for p in (first, *first.children(recursive=True))]
                    most = max(most, sum(size.rss - size.shared for size in sizes))
                time.sleep(0.05)
        output.seek(0)
        if first.returncode:
            raise RuntimeError(f"the command failed:\n{output.read()}")
        return most, output.read()

"""Running ``everyrank simulate`` on a job at its real size, before it waits in a queue.

The data and the secrets are often on the cluster only. So a job is refused only for what does not
depend on them: collectives that do not match, and memory that is far from enough.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from everyrank import catalog
from everyrank.errors import BadInput
from everyrank.gpus import GPUS, MEMORY_ERROR
from everyrank.recipes.memory import GIB
from everyrank.recipes.workload import Workload

_SECONDS_FOR_A_STEP = 120
_SKIP = "To write the job all the same, add --no-simulate."


def simulate(
    flags: argparse.Namespace,
    workload: Workload,
    arguments: Sequence[str],
    nodes: int,
    gpus_per_node: int,
    gpu: str | None,
) -> None:
    """Print what the job would do. ``flags`` are those of :func:`job_flags`."""
    is_example = not (flags.trainer or flags.script or flags.arguments)  # as on the recipe's page
    if is_example or not flags.simulate:
        return
    name = gpu and gpu.replace(" ", "-")
    if name not in GPUS:
        why = (
            f"the simulator does not know the {gpu}" if gpu else "name the cluster's GPU with --gpu"
        )
        print(f"Not simulated: {why}.")
        return
    print(f"Simulating the job on {nodes * gpus_per_node:,} × {name}. --no-simulate skips this.")
    cluster = ["--gpu", name, "--gpus", nodes * gpus_per_node, "--gpus-per-node", gpus_per_node]
    # The GPUs get more memory, so that a miss within the simulator's error is not refused.
    cluster += ["--memory", GPUS[name]["memory"] * (1 + MEMORY_ERROR)]
    print(describe(_report(workload, arguments, cluster, dict(flags.env))))


def _report(
    workload: Workload, arguments: Sequence[str], cluster: list[Any], variables: dict[str, str]
) -> dict[str, Any]:
    options = [*cluster, "--json", "--no-remedies", "--timeout", _SECONDS_FOR_A_STEP]
    path = [str(catalog.PACKAGE.parent), os.environ.get("PYTHONPATH", "")]
    # A recipe downloads no model.
    env = os.environ | variables | {"HF_HUB_OFFLINE": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    with tempfile.TemporaryDirectory() as scratch:
        added = ["--device", "cuda", "--out", Path(scratch, "out")] if workload.is_trainer else []
        words = [sys.executable, "-P", "-m", "everyrank", "simulate", *options, workload.entry]
        done = subprocess.run(
            [*map(str, words), *arguments, *map(str, added)],
            cwd=scratch if workload.is_installed else workload.entry.parent,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    return json.loads(done.stdout) if done.stdout else {"verdict": None, "error": done.stderr}


def describe(report: dict[str, Any]) -> str:
    """A sentence or two on the command's JSON. Raises :class:`BadInput` to refuse the job."""
    if report["verdict"] is None:
        first = report["error"].strip().partition("\n")[0]
        return f"Not simulated: {first.rstrip(':')}"
    last_line = report["evidence"].partition("\n\nIts last output:")[0].rpartition("\n")[2]
    if report["verdict"] == "fails":
        return f"Not simulated: on this machine, rank {report['rank']} stops with {last_line}"
    if report["verdict"] == "hangs":
        raise BadInput(f"in a simulation, this job hangs.\n{report['evidence']}\n{_SKIP}")
    room = report["capacity_bytes"] / (1 + MEMORY_ERROR)
    if report["verdict"] == "out of memory" and report["compiled"]:
        return (
            "Not simulated: it runs out of memory without the savings of torch.compile's kernels."
        )
    if report["verdict"] == "out of memory":
        raise BadInput(
            f"in a simulation, this job runs out of memory, even with {MEMORY_ERROR:.0%} more than "
            f"its GPUs' {room / GIB:.1f} GiB. `everyrank simulate` shows what fills them. {_SKIP}"
        )
    needed = report["peak_allocated_bytes"] + report["outside_torch_bytes"]
    text = f"Simulated: it starts, and needs {needed / GIB:.1f} of each GPU's {room / GIB:.1f} GiB."
    if needed > room * (1 - MEMORY_ERROR):
        text += " That is too close to be sure that it fits."
    if seconds := report["seconds_per_step"]:
        error = report["time_error"]
        text += f" A step takes about {seconds:.3g} s. "
        if error:
            text += f"On published FSDP runs, the median error of that is {error['median']:.0%}."
        else:
            text += "The error of that is unknown for this GPU."
    return text

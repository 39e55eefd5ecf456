"""How soon four ranks finish their first DDP step, against torchrun."""

import re
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Result, timed
from everyrank.launch import store
from everyrank.runtime.checks import Check

SCRIPT = Path(__file__).with_name("first_step.py")
# `everyrank run` and the trainers start the fork server before they import torch.
AS_THE_COMMAND_DOES = (
    "import runpy, sys, everyrank.launch.early; runpy.run_path(sys.argv.pop(1), None, '__main__')"
)


def _until_done(*arguments: object, **variables: str) -> float:
    began = time.time()
    times = re.findall(r"done at ([\d.]+)", timed(sys.executable, *arguments, **variables)[1])
    assert len(times) == 4
    return max(map(float, times)) - began


def measure(scratch: Path) -> Iterator[Result]:
    ours, late, theirs = [], [], []
    for turn in range(3):
        flags = ("--device", "cpu", "--out", scratch)
        ours.append(_until_done("-c", AS_THE_COMMAND_DOES, SCRIPT, *flags))
        late.append(_until_done(SCRIPT, *flags))
        theirs.append(
            _until_done(
                *("-m", "torch.distributed.run", "--nproc-per-node", 4),
                # As --standalone, but on loopback only.
                *("--rdzv-backend", "c10d", "--rdzv-endpoint", scratch / f"rendezvous{turn}"),
                *("--rdzv-conf", "store_type=file", "--local-addr", store.LOOPBACK, SCRIPT),
                INIT_METHOD=(scratch / f"init{turn}").as_uri(),
                TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
                **store.loopback_variables(),
            )
        )
    a, c, b = map(statistics.median, (ours, late, theirs))
    check = Check("time to the first DDP step on 4 ranks, over torchrun's", a / b, "<=", 0.45)
    detail = f"{a:.1f} s against {b:.1f} s. With torch imported first: {c:.1f} s ({c / b:.2f})"
    yield Result(check, detail)

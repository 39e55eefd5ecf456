"""The MFU of the language model's ``gpu`` preset, as ``everyrank gpu-check mfu`` measures it."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.measure import Result
from everyrank.runtime.checks import Check
from everyrank.tools import gpu_check
from everyrank.tools.gpu_check import importing

TARGET = 0.4


def measure(scratch: Path) -> Iterator[Result]:
    if not torch.cuda.is_available():
        print("SKIP  MFU of the gpu preset: there is no CUDA device")
        return
    archive = scratch / "gpu-check.zip"
    failed = gpu_check.main(["mfu", "--time-scale", "4", "--out", str(archive)])
    gpu_check.main(["--import", str(archive)])
    (result,) = importing.read(archive)
    rows = [] if failed else result["record"]["rows"]
    mfu = next((row["ours"] / 100 for row in rows if row["measure"].startswith("MFU")), torch.nan)
    detail = f"{result['note']}, on {torch.cuda.get_device_name()}"
    yield Result(Check("MFU of the gpu preset", mfu, ">=", TARGET), detail)

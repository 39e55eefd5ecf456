"""The MFU of the language model's ``gpu`` preset, as ``everyrank gpu-check mfu`` measures it."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.measure import Measurement
from everyrank.tools import gpu_check
from everyrank.tools.gpu_check import importing


def measure(scratch: Path) -> Iterator[Measurement]:
    if not torch.cuda.is_available():
        print("SKIP  MFU of the gpu preset: there is no CUDA device")
        return
    archive = scratch / "gpu-check.zip"
    failed = gpu_check.main(["mfu", "--time-scale", "4", "--out", str(archive)])
    gpu_check.main(["--import", str(archive)])
    (result,) = importing.read(archive)
    if failed:
        raise RuntimeError(f"everyrank gpu-check mfu failed: {result['note']}")
    detail = f"{result['note']}, on {torch.cuda.get_device_name()}"
    for row in result["record"]["rows"]:
        yield Measurement(row["measure"], row["ours"], detail)

"""Why the installed torch cannot use this machine's GPUs, and which build of torch can.

The builds are those of the CUDA support matrix in pytorch/pytorch's RELEASE.md.
"""

import re
import warnings
from dataclasses import dataclass

import torch

_INSTALL = (
    "pip install torch==2.14.1+{0} torchvision==0.29.1+{0} "
    "--index-url https://download.pytorch.org/whl/{0}"
)
#: 2.14 is the last torch with a build for CUDA 12. It runs on any driver for CUDA 12.0 or newer.
_FOR_CUDA_12, _FOR_CUDA_13 = _INSTALL.format("cu126"), _INSTALL.format("cu130")


@dataclass(frozen=True)
class Obstacle:
    cause: str
    remedy: str


def usable_gpus() -> tuple[int, Obstacle | None]:
    """How many GPUs torch can use, counting from GPU 0, and what is wrong with the next one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of the same faults, at length
        if not torch.cuda.is_available():
            return 0, _why_cuda_does_not_start()
        gpus = torch.cuda.device_count()
        for index in range(gpus):
            if obstacle := _missing_kernels(index):
                return index, obstacle
    return gpus, None


def _why_cuda_does_not_start() -> Obstacle | None:
    if not torch.cuda.device_count():  # it asks NVML, which answers on any driver
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if found := re.search(r"too old \(found version (\d+)\)", str(error)):
            return _old_driver(int(found[1]))
        reason = str(error).partition("\n")[0].rstrip(".")
        return Obstacle(f"CUDA does not start: {reason}", "See whether nvidia-smi works.")
    return None


def _old_driver(version: int) -> Obstacle:
    major, minor = version // 1000, version % 1000 // 10
    cause = (
        f"the NVIDIA driver is too old: it supports CUDA {major}.{minor}, "
        f"and this torch is built for CUDA {torch.version.cuda}"
    )
    remedy = "Update the driver to 580 or newer."
    if major == 12:
        remedy += f" Or, on any GPU up to an H200, install the build for CUDA 12: {_FOR_CUDA_12}"
    return Obstacle(cause, remedy)


def _missing_kernels(index: int) -> Obstacle | None:
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # ROCm names its architectures in another way
        return None
    capability = torch.cuda.get_device_capability(index)
    for kind, major, minor in built:
        # Machine code runs on later GPUs of its major version, and PTX on any later GPU.
        later = capability >= (int(major), int(minor))
        if later and (kind == "compute" or capability[0] == int(major)):
            return None
    cause = (
        f"this torch has no kernels for GPU {index}, {torch.cuda.get_device_name(index)}, "
        f"whose compute capability is {capability[0]}.{capability[1]}"
    )
    if capability < (5, 0):
        return Obstacle(cause, "No build of torch 2.11 or newer has any.")
    command = _FOR_CUDA_12 if capability < (7, 5) else _FOR_CUDA_13
    return Obstacle(cause, f"Install a build that has: {command}")

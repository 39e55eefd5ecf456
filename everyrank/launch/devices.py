"""Where the ranks compute, and over which backend they talk."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from everyrank.common.wording import counted
from everyrank.errors import BadInput
from everyrank.launch import cuda_builds


@dataclass(frozen=True)
class Placement:
    device_type: str
    backend: str
    reason: str
    #: Whether some GPU has more than one rank.
    shared_gpu: bool = False
    #: What would let torch use this machine's GPUs, if it cannot.
    remedy: str = ""


def choose(
    program: str,
    requested: str,
    gpu_ranks: int,
    gpu_per_rank: bool = False,
    share_gpus: bool = False,
) -> Placement:
    """Resolve ``--device`` for a machine on which ``gpu_ranks`` ranks want a GPU."""
    if requested == "cpu":
        return Placement("cpu", "gloo", "--device cpu")
    if gpu_ranks:
        placement = _place(program, gpu_ranks, gpu_per_rank, share_gpus)
    else:
        placement = Placement("cpu", "gloo", f"{program} runs on the CPU only")
    if requested == "cuda" and placement.device_type == "cpu":
        advice = placement.remedy or "Use --device cpu to run without GPUs."
        raise BadInput(f"--device cuda: {placement.reason}. {advice}")
    return placement


def _place(program: str, gpu_ranks: int, needs_nccl: bool, share_gpus: bool) -> Placement:
    gpus, obstacle = cuda_builds.usable_gpus()
    if obstacle and gpus < gpu_ranks:
        hide = f"To leave it out, set CUDA_VISIBLE_DEVICES. {obstacle.remedy}"
        return Placement("cpu", "gloo", obstacle.cause, remedy=hide if gpus else obstacle.remedy)
    if not gpus:
        reason = "no GPU is visible" if torch.version.cuda else "this torch has no CUDA support"
        return Placement("cpu", "gloo", reason)
    shared, has_nccl = gpus < gpu_ranks, dist.is_nccl_available()
    if has_nccl and not shared:
        return Placement("cuda", "nccl", "there is a GPU for each rank that needs one")
    reason = (
        f"{gpu_ranks} ranks have {counted(gpus, 'GPU')}" if has_nccl else "this torch has no NCCL"
    )
    if has_nccl and share_gpus:
        return Placement("cuda", "nccl", f"{reason}, with --share-gpus", shared)
    if not needs_nccl:
        return Placement("cuda", "gloo", reason, shared)
    return Placement(
        "cpu",
        "gloo",
        f"{reason}, and {program} needs NCCL and a GPU for each rank",
        remedy="Add --share-gpus to try NCCL with several ranks on a GPU." if has_nccl else "",
    )


def nccl_sharing_variables(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks on a GPU of one host, so each rank claims a host of its own.

    Their messages then cross sockets, and not the GPU's memory.
    """
    return {"NCCL_HOSTID": f"everyrank-rank-{rank}", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}


def core_numbers() -> list[int]:
    """Of the CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cores() -> int:
    return len(core_numbers())


def describe(device_type: str) -> str:
    if device_type == "cuda":
        return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name(0)}"
    return f"{cores()} CPU cores"

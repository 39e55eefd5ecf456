"""What one rank can find out about its own machine."""

import os
import platform
import re
import shutil
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from everyrank.doctor import network
from everyrank.doctor.jobs import RankInfo
from everyrank.launch import cuda_builds, devices

#: Variables that change what goes over the wire, so that ranks which differ may hang.
MUST_AGREE = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_NET", "NCCL_IB_DISABLE", "TORCH_DISTRIBUTED_DEBUG")
SHM = Path("/dev/shm")


def gather(job: RankInfo) -> dict[str, Any]:
    return {
        "rank": job.rank,
        "local_rank": job.local_rank if job.local_rank >= 0 else None,
        "host": socket.gethostname(),
        "node": _node(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "variables": {name: os.environ[name] for name in MUST_AGREE if name in os.environ},
        "cores": devices.core_numbers(),
        "shm_bytes": _free_shared_memory(),
        "open_files": _open_files(),
        "asked_device": job.device,
        "shared": job.shared,
        **_gpus(job),
        **network.survey(job.address, os.environ),
    }


def _node() -> str:
    """Ranks are on one node if they share a kernel and a loopback. Host names may repeat."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/net').stat().st_ino}"
    return socket.gethostname()


def _free_shared_memory() -> int | None:
    if sys.platform != "linux":
        return None
    try:
        with tempfile.TemporaryFile(dir=SHM):
            return shutil.disk_usage(SHM).free
    except OSError:
        return 0


def _open_files() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def _gpus(job: RankInfo) -> dict[str, Any]:
    usable, obstacle = cuda_builds.usable_gpus()
    visible = torch.cuda.device_count() if usable else 0
    index = (job.local_rank if job.local_rank >= 0 else job.rank) % max(1, visible)
    driver = None
    with suppress(OSError):
        found = re.search(r"\d+\.\d+[.\d]*", Path("/proc/driver/nvidia/version").read_text())
        driver = found and found[0]
    facts: dict[str, Any] = {"gpus": usable, "gpu": None, "nccl": None, "gpu_obstacle": None}
    facts |= {"cuda": torch.version.cuda, "driver": driver}
    if index >= usable:
        facts["gpu_obstacle"] = obstacle and asdict(obstacle)
    else:
        card = torch.cuda.get_device_properties(index)
        free, total = torch.cuda.mem_get_info(index)
        facts["gpu"] = {
            "index": index,
            "name": card.name,
            "uuid": str(card.uuid),
            "free_bytes": free,
            "total_bytes": total,
        }
        if dist.is_nccl_available():
            facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts

"""What the check needs to know of this machine, and says of it in the archive."""

import platform
from dataclasses import dataclass

from everyrank.errors import BadInput


@dataclass(frozen=True)
class Machine:
    #: As in ``run.json``: "2 × NVIDIA L4".
    hardware: str
    gpus: int
    #: The memory of the first GPU.
    gpu_bytes: int
    #: Its 16-bit type, as ``--precision`` names it.
    precision: str
    cores: int
    python: str
    torch: str
    nccl: str

    @classmethod
    def detect(cls) -> "Machine":
        import torch  # --import and --help do without

        from everyrank.launch import devices

        placement = devices.choose("gpu-check", "auto", 1)
        if placement.backend != "nccl":
            raise BadInput(f"gpu-check needs a GPU and NCCL: {placement.reason.rstrip('.')}.")
        gpu = torch.cuda.get_device_properties(0)
        return cls(
            hardware=devices.describe("cuda"),
            gpus=torch.cuda.device_count(),
            gpu_bytes=gpu.total_memory,
            precision="bf16" if gpu.major >= 8 else "fp16",
            cores=devices.cores(),
            python=platform.python_version(),
            torch=str(torch.__version__),
            nccl=".".join(map(str, torch.cuda.nccl.version())),
        )

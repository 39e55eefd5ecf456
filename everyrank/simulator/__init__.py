"""Simulated GPUs, on which torch's CUDA and NCCL code runs: with true numbers, or hollow.

See README.md. This module does not import torch.
"""

import atexit
import ctypes
import functools
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from everyrank.errors import BadInput
from everyrank.simulator import build

STARTUP = Path(__file__).resolve().parent / "startup"
#: As ``kMaxGpus`` in library/driver.h.
MAX_GPUS = 64


@dataclass(frozen=True)
class Waits:
    """How often the host has waited for a GPU. Subtract two to count the waits between them."""

    #: For the default stream, or for the whole device.
    compute_stream: int
    #: For an event, or for another stream.
    other: int

    def __sub__(self, earlier: "Waits") -> "Waits":
        return Waits(self.compute_stream - earlier.compute_stream, self.other - earlier.other)


def environment(
    gpus: int = 2,
    capability: int = 80,
    driver: int = 13000,
    memory: int = 16 * 2**30,
    model: str = "GPU",
    hollow: bool = False,
) -> dict[str, str]:
    """``os.environ``, changed so that a Python process and all its descendants have these GPUs.

    :param capability: the compute capability, as in ``sm_80``. A T4 has 75 and a V100 has 70.
    :param driver: the newest CUDA that the driver supports: 12040 is 12.4.
    :param memory: the bytes that one process can allocate on each GPU.
    :param model: what follows "Simulated" in their name.
    :param hollow: kernels only allocate, and the process groups have no peers. See ``hollow/``.
    """
    if not 0 <= gpus <= MAX_GPUS:
        raise BadInput(f"a simulated machine has 0 to {MAX_GPUS} GPUs, not {gpus}.")
    library = build.library()
    env = {
        **os.environ,
        "EVERYRANK_SIMULATOR_GPUS": str(gpus),
        "EVERYRANK_SIMULATOR_CAPABILITY": str(capability),
        "EVERYRANK_SIMULATOR_DRIVER": str(driver),
        "EVERYRANK_SIMULATOR_MEMORY": str(memory),
        "EVERYRANK_SIMULATOR_MODEL": model,
        "EVERYRANK_SIMULATOR_HOLLOW": str(int(hollow)),
        "EVERYRANK_SIMULATOR_SCRATCH": _scratch(),
        "LD_PRELOAD": _in_front("LD_PRELOAD", library),
        "LD_LIBRARY_PATH": _in_front("LD_LIBRARY_PATH", library.parent),
        "PYTHONPATH": _in_front("PYTHONPATH", STARTUP),
        # Otherwise torch replaces some operators by kernels that it compiles for the GPU.
        "TORCH_DISABLE_NATIVE_JIT": "1",
        # After a timeout the flight recorder writes a file, by default in the home folder.
        "TORCH_FR_DUMP_TEMP_FILE": f"{_scratch()}/flight_recorder_",
        # torch gives it four times this long, a minute by default, before it aborts the rank.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500",
    }
    if "CUDA_VISIBLE_DEVICES" in env:  # it was about other GPUs
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    return env


def active() -> bool:
    """Whether this process has simulated GPUs."""
    return os.name == "posix" and hasattr(ctypes.CDLL(None), "simulator_other_waits")


def waits() -> Waits:
    """The waits of all threads of this process so far."""
    if not active():
        raise RuntimeError("This process has no simulated GPUs: start it in `environment()`.")
    library = ctypes.CDLL(None)
    return Waits(library.simulator_compute_stream_waits(), library.simulator_other_waits())


def _in_front(variable: str, path: Path) -> str:
    entries = [str(path), *os.environ.get(variable, "").split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(filter(None, entries)))


@functools.cache
def _scratch() -> str:
    """A folder for NCCL's sockets. The outermost process makes it, and removes it at its exit."""
    if active():
        return os.environ["EVERYRANK_SIMULATOR_SCRATCH"]
    folder = tempfile.mkdtemp(prefix="everyrank-gpus-", dir="/tmp")  # a socket's path must be short
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder

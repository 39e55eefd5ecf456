"""Copies to and from a GPU that do not make the host wait, and its timing and peak memory."""

import sys
import time
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue the copy of a CPU tensor to ``device``. A plain ``.to`` would wait for the GPU.

    ``tensor`` may be changed at once. The copy goes through pinned memory, which PyTorch does not
    hand out again until the GPU has read it.
    """
    if device.type != "cuda":
        return tensor.to(device)
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def peak_memory(device: torch.device) -> int:
    """This rank's, in bytes. On a CPU that is the whole process, with its mapped pages."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource  # not on Windows

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Marker:
    """A place in a device's queue of work. A CPU has no queue, so there it is a point in time."""

    def __init__(self, device: torch.device) -> None:
        self._time, self._event = time.monotonic(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        """For the work that was queued before it, and not for what has been queued since."""
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Marker") -> float:
        """By the device's own clock, since the host runs ahead of it."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self.wait()
        return earlier._event.elapsed_time(self._event) / 1000


class Readback:
    """Tensors on their way to the host. ``.item()`` would wait for all that the GPU has queued."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        # PyTorch pins the memory that a non-blocking copy lands in.
        self._copies = {
            name: tensor.detach().to("cpu", non_blocking=True) for name, tensor in tensors.items()
        }
        self.marker = Marker(device)

    def wait(self) -> dict[str, Tensor]:
        self.marker.wait()
        return self._copies

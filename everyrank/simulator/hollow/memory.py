"""What fills a GPU at its peak, from the history that torch's own allocator keeps."""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from everyrank.simulator.hollow import kernels, log
from everyrank.simulator.hollow.recording import Memory, Place

#: Assumed, and not fitted: CUDA's context with its libraries, and the buffers of a communicator.
CONTEXT_BYTES, COMMUNICATOR_BYTES = 600 * 2**20, 300 * 2**20
PURPOSES = ("weights", "gradients", "optimizer state", "activations", "buffers")
_BUFFER_FILES = ("/distributed/fsdp/", "/nn/parallel/", "/distributed_c10d.py")
_SIMULATOR = os.path.dirname(os.path.dirname(__file__))
_outside_torch: dict[str, int] = {}


def take_for_communicator(name: str, device: int) -> None:
    if name not in _outside_torch and not _take(name, device, COMMUNICATOR_BYTES):
        raise torch.OutOfMemoryError(
            "NCCL error: unhandled cuda error. Cuda failure 2 'out of memory'. NCCL has no room "
            "for its buffers beside the memory that torch has reserved."
        )


def _take(name: str, device: int, nbytes: int) -> bool:
    _outside_torch[name] = nbytes
    return log.library().simulator_take_memory(device, nbytes)


@dataclass
class _Block:
    nbytes: int
    #: At first a guess from the code that allocated it.
    purpose: str
    place: Place


class Tracker:
    """It reads the history a part at a time, and keeps the blocks that were alive at the peak."""

    def __init__(self) -> None:
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._alive: dict[int, _Block] = {}
        self._at_peak: list[_Block] = []
        self._bytes = self._peak = self._peak_allocated = self._peak_reserved = 0

    def install(self) -> None:
        register_module_parameter_registration_hook(lambda module, *_: self._modules.add(module))
        torch.cuda._lazy_call(self._on_start)
        kernels.now_and_then.append(self._catch_up)
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            setattr(torch._C, name, self._after_reading_peaks(getattr(torch._C, name)))

    def _after_reading_peaks(self, reset: Callable[[int], None]) -> Callable[[int], None]:
        def read_and_reset(device: int) -> None:
            self._read_peaks()
            reset(device)

        return read_and_reset

    def _on_start(self) -> None:
        # torch was imported before the script, which may have set these meanwhile.
        if settings := os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get(
            "PYTORCH_ALLOC_CONF"
        ):
            torch._C._accelerator_setAllocatorSettings(settings)
        for device in range(torch.cuda.device_count()):
            _take("context", device, CONTEXT_BYTES)
        self._start_history()

    def _start_history(self) -> None:
        torch.cuda.memory._record_memory_history(
            context="alloc", stacks="python", clear_history=True
        )

    def _read_peaks(self) -> None:
        for stats in map(torch.cuda.memory_stats, range(torch.cuda.device_count())):
            allocated, reserved = (
                stats.get(f"{n}_bytes.all.peak", 0) for n in ("allocated", "reserved")
            )
            self._peak_allocated = max(self._peak_allocated, allocated)
            self._peak_reserved = max(self._peak_reserved, reserved)

    def _catch_up(self) -> None:
        if not torch.cuda.is_initialized():
            return
        history = torch.cuda.memory._snapshot()["device_traces"]
        self._start_history()
        at_peak = False
        for event in (event for device in history for event in device):
            if event["action"] == "alloc":
                self._alive[event["addr"]] = _new_block(event["size"], event.get("frames", ()))
                self._bytes += event["size"]
                at_peak = self._bytes > self._peak
                self._peak = max(self._peak, self._bytes)
            elif event["action"] == "free_requested" and event["addr"] in self._alive:
                if at_peak:
                    self._at_peak, at_peak = list(self._alive.values()), False
                self._bytes -= self._alive.pop(event["addr"]).nbytes
        if at_peak:
            self._at_peak = list(self._alive.values())

    def label(self, optimizers: Iterable[Optimizer]) -> None:
        """Find the blocks that hold weights, gradients and optimizer state at this moment."""
        self._catch_up()
        weights = [p for module in self._modules for p in module._parameters.values()]
        state: list[Any] = []
        for optimizer in optimizers:
            weights += [p for group in optimizer.param_groups for p in group["params"]]
            state += [value for slots in optimizer.state.values() for value in slots.values()]
        gradients = [p.grad for p in weights if p is not None and p.is_leaf]
        groups: tuple[list[Any], ...] = weights, gradients, state
        for purpose, tensors in zip(PURPOSES, groups, strict=False):
            for address in _addresses(tensors):
                if block := self._alive.get(address):
                    block.purpose = purpose

    def summary(self) -> Memory:
        if not torch.cuda.is_initialized():
            return Memory()
        self._read_peaks()
        by_purpose, by_place = Counter(dict.fromkeys(PURPOSES, 0)), Counter[Place]()
        for block in self._at_peak:
            by_purpose[block.purpose] += block.nbytes
            by_place[block.place] += block.nbytes
        return Memory(
            self._peak_allocated,
            self._peak_reserved,
            sum(_outside_torch.values()),
            dict(by_purpose),
            dict(by_place.most_common(10)),
        )


def _addresses(tensors: Iterable[Any]) -> Iterable[int]:
    for tensor in tensors:
        if isinstance(tensor, Tensor) and is_traceable_wrapper_subclass(tensor):  # a DTensor, say
            yield from _addresses(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif isinstance(tensor, Tensor) and tensor.is_cuda and not nn.parameter.is_lazy(tensor):
            yield tensor.untyped_storage().data_ptr()


def _new_block(nbytes: int, frames: Sequence[dict[str, Any]]) -> _Block:
    callers = (
        frame["filename"] for frame in frames if not frame["filename"].startswith(_SIMULATOR)
    )
    caller = next((file for file in callers if not file.endswith("/torch/_ops.py")), "")
    if any(part in caller for part in _BUFFER_FILES):
        purpose = "buffers"
    else:
        purpose = "optimizer state" if "/torch/optim/" in caller else "activations"
    return _Block(nbytes, purpose, log.place_of((f["filename"], f["line"]) for f in frames))

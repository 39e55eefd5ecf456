"""Counting what a rank computes, sends and holds. Unlike seconds, counts are the same anywhere."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from everyrank.tools.recording.recorder import parameters_of
from everyrank.tools.recording.samples import tensors_in
from everyrank.tools.recording.sketches import local_shard

_SENDS_NOTHING = ("recv", "wait", "barrier", "wrap")


@dataclass
class Usage:
    #: The FLOPs of each step's matrix multiplications, and then of what follows the last step.
    flops: list[int] = field(default_factory=lambda: [0])
    bytes_sent: int = 0
    #: The bytes of the parameters, or of their shards, that its optimizers update.
    weight_bytes: int = 0
    #: The most that were ever between their forward and backward passes through one layer.
    samples_in_flight: int = 0
    micro_batches_in_flight: int = 0


class Meter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.usage = Usage()
        self.operators = 0
        self._weights: dict[Tensor, int] = {}
        self._samples: Counter[nn.Module] = Counter()
        self._micro_batches: Counter[nn.Module] = Counter()
        register_module_forward_hook(self._after_forward)
        register_optimizer_step_post_hook(self._after_step)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operators on this rank's shards
        self.operators += 1
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if any(kind is not Tensor for kind in types):  # DTensor tries out shapes on fake tensors
            return result
        if formula := flop_registry.get(getattr(op, "overloadpacket", None)):
            self.usage.flops[-1] += formula(*args, **kwargs, out_val=result)
        elif "c10d" in op.namespace and not any(word in op.__name__ for word in _SENDS_NOTHING):
            size = max(sum(tensor.nbytes for tensor in tensors_in(arg)) for arg in args)
            # An all-reduce is a reduce-scatter and an all-gather, and each sends about the whole.
            is_all_reduce = "allreduce" in op.__name__.replace("_", "")
            self.usage.bytes_sent += 2 * size if is_all_reduce else size
        return result

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.usage.flops[-1]:  # not a second optimizer's part of the same step
            self.usage.flops.append(0)
        with torch.no_grad():
            self._weights |= {each: local_shard(each).nbytes for each in parameters_of(optimizer)}
        self.usage.weight_bytes = sum(self._weights.values())

    def _after_forward(self, layer: nn.Module, _: Any, output: Any) -> None:
        if not (isinstance(layer, nn.Linear) and output.requires_grad):
            return
        samples = output.shape[:-1].numel()
        self._add_in_flight(layer, samples, 1)
        output.register_hook(lambda _: self._add_in_flight(layer, -samples, -1))

    def _add_in_flight(self, layer: nn.Module, samples: int, micro_batches: int) -> None:
        usage = self.usage
        self._samples[layer] += samples
        self._micro_batches[layer] += micro_batches
        usage.samples_in_flight = max(usage.samples_in_flight, self._samples[layer])
        usage.micro_batches_in_flight = max(
            usage.micro_batches_in_flight, self._micro_batches[layer]
        )

"""What a verification costs in memory, and what follows from that."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from everyrank.errors import BadInput

#: With more parameters than this on all the ranks together, float64 is not used.
FLOAT64_LIMIT = 100_000_000


def wider_types(parameters: int, nproc: int) -> list[torch.dtype]:
    """The types in which a comparison may be repeated, the best first."""
    fits = parameters * nproc <= FLOAT64_LIMIT
    return [torch.float64, torch.float32] if fits else [torch.float32]


def available() -> int:
    return psutil.virtual_memory().available


def require_room(parameters: int, trainable: int, nproc: int, free: int) -> None:
    """Each rank holds the weights, and for what it trains a gradient and DDP's copy of that."""
    need = nproc * (4 * parameters + 8 * trainable)
    if need > free:
        raise BadInput(
            f"{nproc} ranks need at least {need / 1e9:,.1f} GB for {parameters:,} parameters, and "
            f"{free / 1e9:,.1f} GB are free. Verify a copy of the model with fewer layers."
        )


def require_room_for(model: nn.Module, nproc: int, free: int) -> None:
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters()]
    require_room(sum(n for n, _ in sizes), sum(n for n, trained in sizes if trained), nproc, free)


@contextmanager
def building_within(nproc: int, free: int) -> Iterator[None]:
    """Refuse a model while it is being built, before its weights fill the memory."""
    sizes: dict[tuple[int, str], int] = {}
    total = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        if not nn.parameter.is_lazy(parameter):
            total += parameter.numel() - sizes.get((id(module), name), 0)
            sizes[id(module), name] = parameter.numel()
            require_room(total, 0, nproc, free)

    with register_module_parameter_registration_hook(count):
        yield

"""Which tensors on a hollow GPU have values.

Tokens, masks, counters and losses steer a script, and they are small. So an operator on small
tensors alone is computed. Where a small result comes from a large tensor, such as a loss from the
logits, it gets a **placeholder**, and whatever is computed from one is marked as one too.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from everyrank.simulator.hollow import log
from everyrank.simulator.kernels import on_host

MAX_INTEGERS, MAX_FLOATS = 2**22, 256
#: Each of these operators gives positions along a dimension, as its last result.
_CHOOSING = {"topk", "sort", "argmax", "argmin", "max", "min", "multinomial", "kthvalue"}
#: Attributes of a storage: the address at which it got its values, and whether they are made up.
_ADDRESS, _MADE_UP = "_everyrank_address", "_everyrank_made_up"


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def most_values(tensor: Tensor) -> int:
    return MAX_FLOATS if is_float(tensor) else MAX_INTEGERS


def is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= most_values(tensor)


def has_values(tensor: Tensor) -> bool:
    """A larger float tensor has them if it was cast from integers, as a loss's mask is."""
    storage = tensor.untyped_storage()
    return not tensor.is_cuda or getattr(storage, _ADDRESS, None) == storage.data_ptr()


def is_made_up(tensor: Tensor) -> bool:
    if not tensor.is_cuda or not tensor.numel():
        return False
    return not has_values(tensor) or getattr(tensor.untyped_storage(), _MADE_UP)


def _is_whole(tensor: Tensor) -> bool:
    return tensor.nbytes >= tensor.untyped_storage().nbytes()


def _mark(tensor: Tensor, made_up: bool) -> None:
    storage = tensor.untyped_storage()
    setattr(storage, _ADDRESS, storage.data_ptr())
    setattr(storage, _MADE_UP, made_up)


def prepare(tensor: Tensor) -> None:
    """Before it is read or written. Its bytes may be those of any tensor that lay there before."""
    if has_values(tensor) or not tensor.numel():
        return
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    if count <= most_values(tensor):  # it comes from torch.empty
        on_host(tensor).as_strided([count], [1], 0).zero_()
        _mark(tensor, made_up=False)
    else:
        _fill(on_host(tensor))


def _fill(alias: Tensor) -> None:
    """Floats read as 1, which is finite and safe to divide by. Integers read as a valid index."""
    sizes = [
        size if stride else 1 for size, stride in zip(alias.shape, alias.stride(), strict=True)
    ]
    alias.as_strided(sizes, alias.stride()).fill_(1 if is_float(alias) else 0)


def note_computed(tensor: Tensor, made_up: bool) -> None:
    """It has just been written, from placeholders or from true values."""
    if not tensor.is_cuda or not tensor.numel():
        return
    if made_up and tensor.dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        on_host(tensor).nan_to_num_(1, 1, -1)  # such as 0 / 0, which true values would not give
    if _is_whole(tensor):
        _mark(tensor, made_up)
    elif has_values(tensor):
        _mark(tensor, made_up or is_made_up(tensor))


def note_skipped(tensor: Tensor) -> None:
    """An operator that was not computed has written it. A small tensor keeps the values it had."""
    if not tensor.is_cuda or not tensor.numel():
        return
    if not is_small(tensor):
        setattr(tensor.untyped_storage(), _ADDRESS, None)
    elif has_values(tensor):
        _mark(tensor, made_up=True)
    elif _is_whole(tensor):
        _fill(on_host(tensor))
        _mark(tensor, made_up=True)


def guess_results(name: str, args: Sequence[Any], results: Sequence[Tensor]) -> None:
    """Better placeholders: a check passes, and choices are spread evenly, as a good router's."""
    last = results[-1]
    # isfinite() asks whether x == x, and whether abs(x) != inf.
    is_finite = name in ("eq", "ne") and isinstance(args[1], Tensor) == (name == "eq")
    if name == "all" or is_finite:
        on_host(last).fill_(True)
    elif name in _CHOOSING and last.dtype == torch.int64 and args[0].numel():
        options = _options(name, args, last)
        on_host(last).copy_((torch.arange(last.numel(), device="cpu") % options).view(last.shape))


def _options(name: str, args: Sequence[Any], chosen: Tensor) -> int:
    source = args[0]
    if name in ("topk", "kthvalue"):
        return source.shape[args[2] if len(args) > 2 else -1]
    if name == "multinomial":
        return source.shape[-1]
    return min(source.shape) if name == "sort" else source.numel() // chosen.numel()


def read(tensors: Iterable[Tensor]) -> None:
    """The host is about to see these values, and may act on them."""
    if any(map(is_made_up, tensors)):
        log.placeholder_reads[log.here()] = None


def copy_of(tensor: Tensor) -> Tensor:
    """A small tensor's values, on the CPU."""
    if not tensor.is_cuda:
        return tensor.detach().clone()
    prepare(tensor)
    return on_host(tensor).clone()


def write(tensor: Tensor, values: Tensor, made_up: bool) -> None:
    if not tensor.is_cuda:
        tensor.detach().copy_(values)
        return
    prepare(tensor)
    on_host(tensor).copy_(values)
    note_computed(tensor, made_up)

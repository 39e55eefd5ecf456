"""Large float tensors on the CPU are not written either, so a model may outgrow this machine.

Linux gives memory only to the pages that are written. So it is enough to skip the operators that
initialise, copy and update weights, and to count the bytes that they would have written.
"""

import resource
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from everyrank.simulator.kernels import never_compiled
from everyrank.simulator.substitutes import Kernel

#: From this many elements on, a tensor is taken to be a weight and not to steer the script.
LARGE = 2**18
_IN_PLACE = (
    *("copy_", "fill_.Scalar", "zero_", "uniform_", "normal_", "erfinv_", "clamp_"),
    *("add_.Tensor", "mul_.Tensor", "div_.Tensor", "lerp_.Scalar", "addcmul_", "addcdiv_"),
    *("_fused_adam_", "_fused_adamw_"),
)
_ONE_OF_THE_SAME_SHAPE = ("sqrt", "div.Tensor")
_REGISTRY = torch.library.Library("aten", "IMPL")
_COUNTED = "_everyrank_counted"
_skipped_bytes = _most_skipped_bytes = 0


def install() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being replaced
        for name in (*_IN_PLACE, *_ONE_OF_THE_SAME_SHAPE):
            _REGISTRY.impl(name, never_compiled(_kernel(name)), "CPU", with_keyset=True)
    # It draws again until no value is out of range, and makes several whole tensors to see that.
    draw: Any = torch.nn.init._no_grad_trunc_normal_
    torch.nn.init._no_grad_trunc_normal_ = lambda tensor, *args, **kwargs: (
        tensor if tensor.is_cpu and skips(tensor) else draw(tensor, *args, **kwargs)
    )


def _kernel(name: str) -> Kernel:
    original = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        if name.startswith("_fused"):
            return _fused(original, keys, first, args, kwargs)
        if not (isinstance(first, Tensor) and _is_large(first)):
            return _call(original, name, keys, first, args, kwargs)
        result = first if name in _IN_PLACE else torch.empty_like(first)
        skips(result)
        return result

    return kernel


def _call(original: Any, name: str, keys: Any, first: Any, args: Any, kwargs: Any) -> Any:
    """Python sees a number that torch has wrapped in a tensor as a plain number again."""
    if name in ("copy_", "add_.Tensor", "mul_.Tensor", "div_.Tensor", "div.Tensor"):
        dtype = torch.result_type(first, args[0])
        first, other = (
            each if isinstance(each, Tensor) else _scalar(each, dtype) for each in (first, args[0])
        )
        args = other, *args[1:]
    return original.call_boxed(keys, first, *args, **kwargs)


def _scalar(number: Any, dtype: torch.dtype) -> Tensor:
    return torch.tensor(number, dtype=dtype, device="cpu")


def _fused(original: Any, keys: Any, weights: Sequence[Tensor], args: Any, kwargs: Any) -> None:
    if not any(map(_is_large, weights)):
        original.call_boxed(keys, weights, *args, **kwargs)


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() >= LARGE and tensor.is_floating_point()


def skips(tensor: Tensor) -> bool:
    """Whether a write to this CPU tensor is to be skipped. If so, its bytes are counted."""
    global _skipped_bytes, _most_skipped_bytes
    if not _is_large(tensor):
        return False
    storage = tensor.untyped_storage()
    if not hasattr(storage, _COUNTED):
        setattr(storage, _COUNTED, weakref.finalize(storage, _release, storage.nbytes()))
        _skipped_bytes += storage.nbytes()
        _most_skipped_bytes = max(_most_skipped_bytes, _skipped_bytes)
    return True


def _release(nbytes: int) -> None:
    global _skipped_bytes
    _skipped_bytes -= nbytes


def peak_bytes() -> int:
    """What this process has held, and the most that it would have held beside that."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + _most_skipped_bytes

"""Cross-entropy that never holds the logits of more than a chunk of tokens.

The logits are tokens × vocabulary numbers, and a plain loss holds three float32 copies of them.
Here each chunk's logits become their own gradient at once, and that goes into the gradients of the
hidden states and of the output layer. So nothing is kept, and nothing is computed twice.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

#: The target that counts for nothing, as in ``cross_entropy``.
IGNORED = -100


@dataclass(frozen=True)
class Logits:
    """What a model does to the output of its last matrix: ``cap * tanh(scale * x / cap)``."""

    scale: float = 1.0
    cap: float | None = None


_PLAIN_LOGITS = Logits()


def chunk_tokens(vocabulary: int, hidden_size: int) -> int:
    """A chunk's logits are half the size of the output layer, or 4 million numbers at least.

    Smaller chunks would save little, and each one reads that layer and adds to its gradient.
    """
    return max(1, hidden_size // 2, 2**22 // vocabulary)


def chunked_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    logits: Logits = _PLAIN_LOGITS,
    group: dist.ProcessGroup | None = None,
    gradient_scale: Tensor | float = 1.0,
    compiled: bool = False,
) -> Tensor:
    """``cross_entropy(linear(hidden, weight, bias), targets, reduction="sum")``, in chunks.

    :param hidden: ``[tokens, hidden size]``. Under autocast, the products take its type.
    :param group: ranks that each hold an equal, consecutive part of the vocabulary's rows. They
        exchange three numbers for each token, and no logits. The gradient of ``hidden`` is then
        this rank's term of a sum.
    :param gradient_scale: about what the result is multiplied by before ``backward``. The
        gradients are made at that scale, so that fp16's loss scaling covers them.
    :param compiled: fuse the softmax with ``torch.compile``.
    """
    device = hidden.device.type
    mixed = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if mixed else weight.dtype
    softmax = functools.partial(
        _compiled() if compiled else _softmax, transform=logits, group=group
    )
    if not torch.is_grad_enabled():
        hidden, weight, bias = (None if t is None else t.detach() for t in (hidden, weight, bias))  # type: ignore[assignment]
    with torch.autocast(device, enabled=False):
        return _Chunked.apply(hidden, weight, bias, targets, gradient_scale, softmax, dtype)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Any,
        targets: Tensor,
        scale: Tensor | float,
        softmax: Any,
        dtype: torch.dtype,
    ) -> Tensor:
        sum_dtype = torch.promote_types(dtype, torch.float32)
        needs_hidden, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        grad_hidden = torch.zeros_like(hidden) if needs_hidden else None
        grad_weight = torch.zeros_like(weight, dtype=sum_dtype) if needs_weight else None
        grad_bias = torch.zeros_like(bias, dtype=sum_dtype) if needs_bias else None
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        total, size = hidden.new_zeros((), dtype=sum_dtype), chunk_tokens(*weight.shape)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            x = hidden[rows].to(dtype)
            loss, grad_logits = softmax(F.linear(x, weight, bias), targets[rows], scale)
            total += loss
            if grad_hidden is not None:
                grad_hidden[rows] = grad_logits @ weight
            if grad_weight is not None and dtype == sum_dtype:
                grad_weight.addmm_(grad_logits.T, x)
            elif grad_weight is not None:
                grad_weight += grad_logits.T @ x
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0, dtype=sum_dtype)
            del grad_logits
        ctx.gradients, ctx.scale = (grad_hidden, grad_weight, grad_bias), scale
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factor = vars(ctx).pop("gradients"), grad_total / ctx.scale
        return *(g if g is None else g.mul_(factor) for g in gradients), None, None, None, None


def _softmax(
    product: Tensor,
    targets: Tensor,
    scale: Tensor | float,
    transform: Logits,
    group: dist.ProcessGroup | None,
) -> tuple[Tensor, Tensor]:
    """A chunk's summed loss, and ``scale`` times its gradient, which overwrites ``product``."""
    x, slope = product.to(torch.promote_types(product.dtype, torch.float32)), None
    if transform.scale != 1:
        x *= transform.scale
    if transform.cap:
        slope = 1 - x.div_(transform.cap).tanh_().square()
        x *= transform.cap
    columns = (targets - (dist.get_rank(group) * x.shape[1] if group else 0))[:, None]
    is_local = ((columns >= 0) & (columns < x.shape[1])).to(x.dtype)
    columns, is_labelled = columns.clamp(0, x.shape[1] - 1), (targets != IGNORED)[:, None]

    largest = x.amax(1, keepdim=True)
    if group:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    x -= largest
    target_logit = x.gather(1, columns) * is_local
    sums = torch.stack([target_logit, x.exp_().sum(1, keepdim=True)])
    if group:
        dist.all_reduce(sums, group=group)
    loss = ((sums[1].log() - sums[0]) * is_labelled).sum()

    # The gradient is the probabilities, less 1 at the target.
    factor = is_labelled.to(x.dtype) * scale * transform.scale
    x.mul_(factor / sums[1]).scatter_add_(1, columns, -is_local * factor)
    if slope is not None:
        x *= slope
    return loss, product.copy_(x)


@functools.cache
def _compiled() -> Any:
    return torch.compile(_softmax)

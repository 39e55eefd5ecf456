"""QLoRA's frozen matrices, in the format of ``bitsandbytes`` and with its kernels.

Each weight is one of 16 values, times a float32 scale that 64 weights share: 4.5 bits in all. The
library's own layer keeps the scales outside its parameter, where FSDP neither shards nor gathers
them. Here both are plain parameters of bytes, which FSDP shards and never casts.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from everyrank import huggingface

#: In published files, this and the kind follow a weight's name. That tensor holds JSON.
STATE = ".quant_state.bitsandbytes__"


@dataclass(frozen=True)
class Format:
    #: Which 16 values: ``nf4`` or ``fp4``.
    kind: str = "nf4"
    #: How many weights share a scale.
    block_size: int = 64


def library() -> Any:
    return huggingface.require("bitsandbytes", "--four-bit")


class Linear(nn.Module):
    """In place of a frozen ``nn.Linear``, or of GPT-2's ``Conv1D``, which is ``transposed``."""

    def __init__(self, layer: Any, form: Format) -> None:
        super().__init__()
        library()  # which registers its operators
        self.form, self.transposed = form, not isinstance(layer, nn.Linear)
        self.shape = tuple(layer.weight.shape[:: -1 if self.transposed else 1])
        count = layer.weight.numel()
        sizes = math.ceil(count / 2), 4 * math.ceil(count / form.block_size)
        self.weight, self.scales = (
            nn.Parameter(layer.weight.new_empty(size, dtype=torch.uint8), requires_grad=False)
            for size in sizes
        )
        self.bias = layer.bias

    def quantised(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The values for ``self.weight`` and ``self.scales``."""
        codes, state = library().functional.quantize_4bit(
            (weight.T if self.transposed else weight).contiguous(),
            blocksize=self.form.block_size,
            quant_type=self.form.kind,
        )
        return codes.flatten(), state.absmax.view(torch.uint8)

    def matrix(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """``[outputs, inputs]``"""
        form, scales = self.form, scales.view(torch.float32)
        dequantize = torch.ops.bitsandbytes.dequantize_4bit
        return dequantize(codes[:, None], scales, form.block_size, form.kind, self.shape, dtype)

    def add_product(self, total: Tensor, rows: Tensor) -> Tensor:
        """``total + rows @ matrix.T``. The matrix is unpacked for each pass, and never kept."""
        return _AddProduct.apply(total, rows, self.weight, self.scales, self)


class _AddProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, total: Tensor, rows: Tensor, codes: Tensor, scales: Tensor, layer: Linear
    ) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.layer = layer
        return torch.addmm(total, rows, layer.matrix(codes, scales, rows.dtype).T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_rows = None
        if ctx.needs_input_grad[1]:
            grad_rows = grad @ ctx.layer.matrix(*ctx.saved_tensors, grad.dtype)
        return grad, grad_rows, None, None, None


def layers_in(model: nn.Module) -> dict[str, Linear]:
    """By the names of their weights."""
    return {f"{name}.weight": m for name, m in model.named_modules() if isinstance(m, Linear)}


def count_parameters(model: nn.Module) -> int:
    """As many as it had before it was quantised."""
    packed = sum(p.numel() for p in model.parameters() if p.dtype == torch.uint8)
    unpacked = sum(math.prod(layer.shape) for layer in layers_in(model).values())
    return sum(p.numel() for p in model.parameters()) - packed + unpacked


def read_state(state: Tensor) -> tuple[torch.Size, Format]:
    """The shape and the format of a published matrix."""
    fields = json.loads(state.numpy().tobytes())
    return torch.Size(fields["shape"]), Format(fields["quant_type"], fields["blocksize"])


def unpacked(codes: Tensor, parts: Mapping[str, Tensor]) -> Tensor:
    """A published matrix in float32. Quantised again in its format, it has the same values."""
    functional = library().functional
    state = functional.QuantState.from_dict(dict(parts), codes.device)
    state.dtype = torch.float32
    return functional.dequantize_4bit(codes, state)

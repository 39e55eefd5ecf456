"""Examples laid end to end with no padding, and attention that keeps them apart."""

import functools
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from everyrank import training
from everyrank.huggingface.encoding import Example

_LENGTHS: ContextVar[Sequence[int]] = ContextVar("lengths")
#: Sharded ranks must all run equally many micro-batches. One with nothing left runs this.
_FILLER = Example(np.zeros(3, np.int64), np.zeros(3, bool))


@dataclass(frozen=True)
class Pack:
    """A micro-batch: its examples as one row of tokens."""

    lengths: list[int]
    tokens: Tensor
    #: They start from 0 in each example.
    positions: Tensor
    #: The positions in the row whose next token has a label, and those next tokens.
    label_positions: Tensor
    targets: Tensor


def pack(examples: Sequence[Example], device: torch.device) -> Pack:
    """An example's last token predicts nothing, so it is only a target."""
    examples = examples or [_FILLER]
    lengths = [len(example.tokens) - 1 for example in examples]
    labelled = np.concatenate([example.labelled[1:] for example in examples])
    label_positions = np.flatnonzero(labelled)
    arrays = (
        np.concatenate([example.tokens[:-1] for example in examples])[None],
        np.concatenate([np.arange(length) for length in lengths])[None],
        label_positions,
        np.concatenate([example.tokens[1:] for example in examples])[label_positions],
    )
    return Pack(lengths, *(training.to_device(torch.from_numpy(a), device) for a in arrays))


def balance(examples: Sequence[Example], parts: int) -> list[list[Example]]:
    """Parts with about equal tokens: longest first, each joins the lightest part that has room."""
    room, tokens = math.ceil(len(examples) / parts), np.zeros(parts)
    dealt: list[list[Example]] = [[] for _ in range(parts)]
    for example in sorted(examples, key=lambda example: -len(example.tokens)):
        dealt[part := int(tokens.argmin())].append(example)
        tokens[part] += len(example.tokens) if len(dealt[part]) < room else np.inf
    return dealt


def micro_batches(
    batch: Sequence[Example], rank: int, world_size: int, micro_batch_size: int
) -> list[list[Example]]:
    """A rank's part of the global batch. Every rank gets the same number of micro-batches."""
    count = math.ceil(len(batch) / (world_size * micro_batch_size))
    return balance(balance(batch, world_size)[rank], count)


class _Masks:
    """Each example's length and mask. The model hands this to its layers in place of one mask."""

    def __init__(self, lengths: Sequence[int], masks: Sequence[Tensor | None]) -> None:
        self.lengths, self.masks = list(lengths), masks


@contextmanager
def of_lengths(lengths: Sequence[int]) -> Iterator[None]:
    """Around a forward pass, for :func:`_masks`."""
    token = _LENGTHS.set(lengths)
    try:
        yield
    finally:
        _LENGTHS.reset(token)


def _masks(implementation: str, **options: Any) -> _Masks:
    """The model's own mask for each example alone, so a sliding window still slides."""
    from transformers import AttentionMaskInterface

    make, lengths = AttentionMaskInterface()[implementation], _LENGTHS.get()
    options["attention_mask"] = None
    return _Masks(lengths, [make(**options | {"q_length": n, "kv_length": n}) for n in lengths])


@torch.compiler.disable
def _attention(
    implementation: str,
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: _Masks,
    **options: Any,
) -> tuple[Tensor, None]:
    """The model's own attention for each example alone. ``q`` is [1, heads, tokens, size]."""
    from transformers import AttentionInterface

    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    attend: Any = eager if implementation == "eager" else AttentionInterface()[implementation]
    # Split along the tokens as they lie in memory, so that the gradients join with no gaps.
    parts = (x.transpose(1, 2).split(mask.lengths, dim=1) for x in (q, k, v))
    outputs = [
        attend(module, *(x.transpose(1, 2) for x in qkv), own, **options)[0]
        for *qkv, own in zip(*parts, mask.masks, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


def packed_attention(implementation: str) -> str:
    """Register ``sdpa`` or ``eager`` for packs with ``transformers``, and return its name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name = f"packed_{implementation}"
    AttentionInterface.register(name, functools.partial(_attention, implementation))
    AttentionMaskInterface.register(name, functools.partial(_masks, implementation))
    return name

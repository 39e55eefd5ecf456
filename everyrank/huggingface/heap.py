"""Giving freed memory back to the system, for training on a CPU.

Under activation checkpointing, each block frees its large tensors and leaves small records of its
graph in their place. glibc cannot fit the next block's tensors into the gaps that remain, and it
keeps the gaps. Left alone, they come to more than the model and its optimizer together.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import psutil

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
#: Memory that is given back must be faulted in again, so this much may pile up first.
_SLACK = 2**28
_lowest = math.inf


def trim_if_grown() -> None:
    global _lowest
    size = psutil.Process().memory_info().rss
    if _TRIM and size > _lowest + max(_SLACK, _lowest / 8):
        _TRIM(0)
        _lowest = psutil.Process().memory_info().rss
    _lowest = min(_lowest, size)


def trimming(forward: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        trim_if_grown()
        return forward(*args, **options)

    return call

"""The order of the samples and the random numbers, from the seed and the step: nothing to save."""

import functools

import numpy as np
import torch

_BLOCK = 8192


def seed_step(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Seed torch, so that dropout differs by step and by rank, and is the same after a resume."""
    mixed = hash((seed, step, rank)) % 2**63
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.manual_seed(mixed)


def shuffled(count: int, seed: int, start: int, stop: int) -> np.ndarray:
    """The samples from position ``start`` to ``stop``, in endless epochs over ``range(count)``.

    Each epoch holds every sample once, in an order of its own. Memory does not grow with ``count``.
    """
    first = start // _BLOCK
    blocks = [_block(count, seed, i) for i in range(first, (stop - 1) // _BLOCK + 1)]
    return np.concatenate(blocks)[start - first * _BLOCK : stop - first * _BLOCK]


@functools.lru_cache(maxsize=2)
def _block(count: int, seed: int, block: int) -> np.ndarray:
    positions = np.arange(block * _BLOCK, (block + 1) * _BLOCK, dtype=np.uint64)
    epoch, index = np.divmod(positions, np.uint64(count))
    key = _scramble(_scramble(np.full_like(epoch, seed + 1), 64) + epoch, 64)
    bits = max(2, (count - 1).bit_length())
    # Cycle walking: permute all numbers of that many bits, and repeat on those that are too large.
    todo = np.arange(_BLOCK)
    while len(todo):
        for shift in (0, 8, 16, 24):
            index[todo] = _scramble(index[todo] + (key[todo] >> np.uint64(shift)), bits)
        todo = todo[index[todo] >= count]
    return index.astype(np.int64)


def _scramble(x: np.ndarray, bits: int) -> np.ndarray:
    x = (x * np.uint64(0x9E3779B97F4A7C15)) & np.uint64(2**bits - 1)  # odd, so it can be undone
    return x ^ (x >> np.uint64(bits // 2))

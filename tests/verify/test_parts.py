"""The cutting of batches and the sketching of tensors."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from everyrank.tools.recording.sketches import sketch
from everyrank.tools.verify.batches import cut, own_copy

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Sample:
    pair: Pair
    scale: float


def test_batches_keep_their_containers_and_their_integers():
    x, y = torch.arange(8.0).view(4, 2), torch.arange(4, dtype=torch.uint8)
    batch = UserDict(sample=Sample(Pair(x, y), 0.5), texts=list("abcd"), ids=np.arange(4), no=None)
    first, second = (cut(own_copy(batch, torch.float64), rank, 2) for rank in range(2))
    assert isinstance(first, UserDict)
    assert (first["texts"], second["ids"].tolist(), first["no"]) == (["a", "b"], [2, 3], None)
    assert torch.equal(torch.cat([first["sample"].pair.x, second["sample"].pair.x]), x.double())
    assert (first["sample"].pair.x.dtype, first["sample"].pair.y.dtype) == (torch.float64, y.dtype)
    assert (first["sample"].scale, len(batch["texts"])) == (0.5, 4)


@pytest.mark.parametrize("size", [5, 1021, 1022, 50_000])
def test_a_sketch_is_linear_and_misses_no_value(size):
    generator = torch.Generator().manual_seed(size)
    a, b = torch.randn(2, size, dtype=torch.float64, generator=generator)
    assert np.allclose(sketch(a + 2 * b), sketch(a) + 2 * sketch(b))
    assert 0.5 < np.linalg.norm(sketch(a)) / a.norm().item() < 1.5
    for place in (0, size // 2, size - 1):
        assert np.abs(sketch(torch.arange(size) == place)).max() >= 0.5

"""A number held against a limit, and the distance between two sets of tensors."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from everyrank.runtime.cells import Execution

RELATIONS = {"<=": operator.le, ">=": operator.ge, "==": operator.eq}


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    relation: str
    limit: float
    #: It reads as "yes" or "no", and not as a number.
    is_question: bool = False
    #: In a notebook, the cell that made it.
    made_in: Execution | None = None

    @property
    def passed(self) -> bool:
        return math.isfinite(self.value) and RELATIONS[self.relation](self.value, self.limit)

    def __str__(self) -> str:
        verdict = "PASS" if self.passed else "FAIL"
        if self.is_question:
            return f"{verdict}  {self.name}: {'yes' if self.passed else 'no'}"
        value, limit = (
            f"{x:,.0f}" if float(x).is_integer() and x < 1e15 else f"{x:.3g}"
            for x in (self.value, self.limit)
        )
        return f"{verdict}  {self.name}: {value} (needs {self.relation} {limit})"


def max_difference(actual: Any, expected: Any) -> float:
    """The largest absolute difference between two tensors, or two dicts or lists of them.

    The result is NaN, which no check passes, if either side holds a NaN, if keys, lengths or
    shapes differ, or if there is nothing to compare.
    """
    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping) or actual.keys() != expected.keys():
            return math.nan
        return max_difference([actual[key] for key in expected], list(expected.values()))
    if isinstance(expected, Sequence):
        if not isinstance(actual, Sequence) or len(actual) != len(expected) or not expected:
            return math.nan
        # Python's max() drops a NaN that is not first; torch's keeps it.
        gaps = [max_difference(a, e) for a, e in zip(actual, expected, strict=True)]
        return torch.tensor(gaps, dtype=torch.float64).max().item()
    a, e = (torch.as_tensor(x, dtype=torch.float64).detach().cpu() for x in (actual, expected))
    return (a - e).abs().max().item() if a.shape == e.shape and e.numel() else math.nan

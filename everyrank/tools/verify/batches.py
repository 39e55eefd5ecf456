"""Taking the user's batches, whatever holds their tensors, and cutting them into local batches."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from everyrank.errors import BadInput

DEFAULT_STEPS = 3
MAX_STEPS = 100
_OWN_SPLIT = "Pass split=f, where f(batch, rank, world_size) returns that rank's local batch."


def _is_column(value: Any) -> bool:
    """Whether it has a row for each sample, as an array or a list of texts or numbers does."""
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list) and all(isinstance(row, str | int | float) for row in value)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if _is_column(value):
        return change(value)
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        changed.update({key: _map(change, item) for key, item in value.items()})
        return changed
    if isinstance(value, list | tuple):
        items = [_map(change, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(twin, field.name, _map(change, getattr(value, field.name)))
        return twin
    return change(value)


def own_copy(batch: Any, dtype: torch.dtype | None = None) -> Any:
    """On the CPU, with floats of that type. A slice would be pickled with its whole data set."""

    def convert(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        kind = dtype if dtype and value.is_floating_point() else value.dtype
        return value.detach().to("cpu", kind, copy=True).requires_grad_(value.requires_grad)

    return _map(convert, batch)


def take(batches: Iterable[Any], steps: int | None) -> list[Any]:
    if isinstance(batches, Tensor | Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise BadInput(
            f"batches must be a list or a loader of batches, not a {type(batches).__name__}. "
            "For one batch, pass [batch]."
        )
    if isinstance(batches, Dataset) and not isinstance(batches, IterableDataset):
        raise BadInput("batches is a data set of samples. Pass a DataLoader over it.")
    count = steps
    if count is None:
        count = len(batches) if isinstance(batches, list | tuple) else DEFAULT_STEPS
    if count > MAX_STEPS:
        raise BadInput(f"verify takes {MAX_STEPS} steps at most, not {count}. Pass steps=3.")
    taken = [own_copy(batch) for batch in islice(batches, count)]
    if len(taken) < (steps or 1):
        raise BadInput(f"batches holds {len(taken)} batches, and verify needs {steps or 1}.")
    if len({(batch.ndim, batch.dtype) for batch in taken if isinstance(batch, Tensor)}) > 1:
        raise BadInput("batches seems to hold the tensors of one batch. Pass [batch].")
    return taken


def cut(batch: Any, rank: int, world_size: int) -> Any:
    """A rank's rows of every tensor in the batch."""
    leaves: list[Any] = []
    _map(leaves.append, batch)
    columns = [leaf for leaf in leaves if _is_column(leaf)]
    arrays = [column for column in columns if not isinstance(column, list)]
    lengths = sorted({len(column) for column in arrays or columns})
    if len(lengths) != 1:
        found = f"its tensors have the lengths {lengths}" if lengths else "it shows no tensor"
        raise BadInput(f"cannot split a batch between the ranks: {found}. {_OWN_SPLIT}")
    (rows,) = lengths
    if rows % world_size or not rows:  # parts of our own making would fail a correct mean loss
        raise BadInput(
            f"a batch of {rows} does not divide between {world_size} ranks. Use a batch size that "
            "does, and drop_last=True. To test uneven local batches, pass your own split."
        )
    mine = slice(rows * rank // world_size, rows * (rank + 1) // world_size)
    return _map(lambda leaf: leaf[mine] if _is_column(leaf) and len(leaf) == rows else leaf, batch)

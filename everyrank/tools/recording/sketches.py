"""Sketches: tensors made small enough to send between processes, and still fit to compare."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

#: A prime, so that no layer's rows line up with it.
SKETCH_SIZE = 1021
_ROWS_AT_ONCE = 2048

Sketches = dict[str, np.ndarray]


@dataclass(frozen=True)
class Piece:
    """One rank's term of a sum. The ranks never exchange them, so recording sends no message."""

    values: np.ndarray
    #: The ranks whose terms add up to the whole. Empty if this is the whole.
    ranks: tuple[int, ...] = ()


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sketch(tensor: Tensor) -> np.ndarray:
    """A small tensor's values, or fixed random sums of a large one's, in which every value counts.

    It is linear and nearly keeps norms, so sums, ratios and distances can be read from sketches.
    """
    tensor = tensor.detach().to_dense()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
    rows, rest = divmod(len(flat), SKETCH_SIZE)
    if not rows:
        return flat.cpu().double().numpy().copy()
    drawn = np.random.default_rng(0).uniform(-1, 1, rows)
    factors = torch.from_numpy(drawn + np.copysign(0.5, drawn)).to(flat.device)
    table = flat[: rows * SKETCH_SIZE].view(rows, SKETCH_SIZE)
    sums = factors.new_zeros(SKETCH_SIZE)
    for some, block in zip(factors.split(_ROWS_AT_ONCE), table.split(_ROWS_AT_ONCE), strict=True):
        sums += some @ block.double()
    sums[:rest] += flat[rows * SKETCH_SIZE :]
    return sums.cpu().numpy()


def piece(tensor: Tensor) -> Piece:
    """Of a DTensor, the sketch of this rank's shard, with zeros in the place of the others."""
    if not isinstance(tensor, DTensor):
        return Piece(sketch(tensor))
    mesh, shard = tensor.device_mesh, tensor.to_local().detach()
    layout = [Replicate() if each.is_partial() else each for each in tensor.placements]
    kind = torch.int32 if tensor.numel() < 2**31 else torch.int64
    all_indices = torch.arange(tensor.numel(), dtype=kind, device=shard.device).view(tensor.shape)
    indices = distribute_tensor(all_indices, mesh, layout, src_data_rank=None).to_local()
    del all_indices
    whole = shard.new_zeros(tensor.numel())
    whole[indices.to(shard.device).flatten()] = shard.flatten()
    values = sketch(whole)
    holders: list[int | slice] = []
    for axis, placement in enumerate(tensor.placements):
        holders.append(mesh.get_local_rank(axis) if placement.is_replicate() else slice(None))
        if isinstance(placement, Partial) and placement.reduce_op == "avg":
            values /= mesh.size(axis)
    return Piece(values, tuple(mesh.mesh[tuple(holders)].flatten().tolist()))


def assembled(pieces: Sequence[dict[str, Piece]], rank: int) -> Sketches:
    """The whole tensors as that rank has them, from every rank's pieces."""
    return {
        name: np.sum([pieces[r][name].values for r in mine.ranks if name in pieces[r]], axis=0)
        if mine.ranks
        else mine.values
        for name, mine in pieces[rank].items()
    }

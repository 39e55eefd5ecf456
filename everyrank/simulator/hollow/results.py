"""What a collective on small tensors gives, when only some of the group's ranks are simulated."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

#: By the numbers of torch's ``ReduceOp``.
REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_PAIRWISE = {
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
}


def stand_ins(members: Sequence[int], simulated: Sequence[int]) -> list[int]:
    """For each member, the simulated one whose values it is given: itself, or else the last.

    Rank 0 stands for nobody else while there is a choice, since it often differs from the rest.
    """
    return [member if member in simulated else max(simulated) for member in members]


def received(
    kind: str,
    inputs: Mapping[int, Tensor],
    senders: Sequence[int],
    position: int,
    root: int,
    reduction: str,
) -> Tensor:
    """The flat output of the group's member at ``position``.

    :param inputs: the flat input of each simulated rank.
    :param senders: the result of :func:`stand_ins`. ``root`` is a position in it.
    """

    def own_part(tensor: Tensor) -> Tensor:
        return tensor.tensor_split(len(senders))[position]

    if kind == "broadcast":
        return inputs[senders[root]]
    if kind == "scatter":
        return own_part(inputs[senders[root]])
    if kind in ("all_gather", "gather"):
        return torch.cat([inputs[sender] for sender in senders])
    if kind == "all_to_all":
        parts = {rank: own_part(tensor) for rank, tensor in inputs.items()}
        return torch.cat([parts[sender] for sender in senders])
    reduced = _reduce(inputs, Counter(senders), reduction)
    return own_part(reduced) if kind == "reduce_scatter" else reduced


def _reduce(inputs: Mapping[int, Tensor], counts: Counter[int], reduction: str) -> Tensor:
    first, *others = (inputs[rank] for rank in counts)
    if reduction in _PAIRWISE:
        for other in others:
            first = _PAIRWISE[reduction](first, other)
        return first
    if reduction == "bxor":
        terms = [inputs[rank] for rank, count in counts.items() if count % 2]
        total = torch.zeros_like(first)
        for term in terms:
            total ^= term
        return total
    if reduction == "product":
        return torch.stack([inputs[rank] ** count for rank, count in counts.items()]).prod(0)
    total = torch.stack([inputs[rank] * count for rank, count in counts.items()]).sum(0)
    return total / counts.total() if reduction == "avg" else total

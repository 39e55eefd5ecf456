"""Finding a router's balancing loss in the autograd graph.

Such a loss is a function of each expert's mean probability over the tokens. A rank averages over
its own tokens only, as it is meant to, so its gradient is not that of one process.
"""

import re
from functools import cache
from typing import Any

from torch import Tensor

_PROBABILITIES = ("SoftmaxBackward", "SigmoidBackward")
_REDUCTIONS = ("MeanBackward1", "SumBackward1")
#: What may stand between the probabilities and their mean: masks, casts and changes of shape.
_BETWEEN = re.compile(
    "Mul|Div|Sum|Mean|View|UnsafeView|Reshape|ToCopy|Clone|Cat|Expand|Unsqueeze|Squeeze|Topk"
    "|Scatter|Index|MaskedFill"
)


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def balancing_terms(losses: Any) -> list[Any]:
    """The graph's nodes that average probabilities over the samples, and keep the experts apart."""

    @cache
    def only_probabilities(node: Any, reach: int) -> bool:
        if node.name().startswith(_PROBABILITIES):
            return True
        passes_on = reach > 0 and bool(_BETWEEN.match(node.name()))
        return passes_on and all(only_probabilities(each, reach - 1) for each in _inputs(node))

    def over_samples(node: Any) -> bool:
        rank = len(node._saved_self_sym_sizes)
        # A negative dimension is saved as an unsigned number.
        dims = {dim if dim < rank else dim - 2**64 + rank for dim in node._saved_dim or ()}
        return 0 in dims and rank - 1 not in dims

    roots = losses if isinstance(losses, list | tuple) else [losses]
    waiting = [loss.grad_fn for loss in roots if isinstance(loss, Tensor) and loss.grad_fn]
    nodes = set(waiting)
    while waiting:
        new = set(_inputs(waiting.pop())) - nodes
        nodes |= new
        waiting += new
    return [
        node
        for node in nodes
        if node.name() in _REDUCTIONS and over_samples(node) and only_probabilities(node, 12)
    ]

"""Measuring how far the ranks' traces are from that of one process."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from everyrank.tools.recording.sketches import Sketches
from everyrank.tools.recording.traces import FLOAT32, FLOAT64, Trace

START, GRADIENT, UPDATE, BUFFER = "initial value", "gradient", "update", "buffer"
#: The largest relative difference that counts as equal, where float64 could not be used.
FLOAT32_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Gap:
    step: int
    kind: str
    name: str
    rank: int
    #: The norm of the difference, over the norm of the tensor in one process.
    size: float

    @property
    def place(self) -> tuple[int, str, str]:
        return self.step, self.kind, self.name

    @property
    def stage(self) -> tuple[int, str]:
        return self.step, self.kind

    @property
    def when(self) -> str:
        return f"in step {self.step}" if self.step else "before the first step"


def l2_norm(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum())


def values(trace: Trace, step: int, kind: str) -> Sketches:
    state = trace.states[step]
    if kind == UPDATE:
        before = trace.states[step - 1].weights
        return {
            name: after - before[name] for name, after in state.weights.items() if name in before
        }
    return {START: state.weights, GRADIENT: state.gradients, BUFFER: state.buffers}[kind]


def _scales(reference: Trace, step: int, kind: str) -> dict[str, float]:
    """What a difference is divided by: the tensor's own norm, unless that is mere rounding.

    Some true gradients are zero, such as that of a bias before BatchNorm, or of attention's keys.
    """
    norms = {name: l2_norm(value) for name, value in values(reference, step, kind).items()}
    if kind in (START, BUFFER):
        return {name: max(own, 1e-6) for name, own in norms.items()}
    exact = reference.precision == FLOAT64
    largest = max(norms.values(), default=0)
    least = max((1e-4 if exact else 1e-2) * largest, 1e-100)
    scales = {name: max(own, least) for name, own in norms.items()}
    if kind == UPDATE:
        state = reference.states[step]
        digits = 1e-7 if exact else 4 * FLOAT32.epsilon / FLOAT32_TOLERANCE
        for name in scales:
            # Adam divides by a gradient's size, so its smallest values have the least precise
            # updates. And an update is rounded to its weight's digits.
            scales[name] = max(
                scales[name] * (1 if exact else 30), digits * l2_norm(state.weights[name])
            )
        for name, gradient in state.gradients.items():
            if 0 < l2_norm(gradient) < (1e-12 if exact else 1e-6) * state.norm:  # mere rounding
                scales[name] = max(scales[name], largest) if exact else math.inf
    return scales


def _rate_gap(reference: Trace, trace: Trace, step: int, name: str) -> float:
    """Other rates for the same gradient, even if the update is too small to show it."""
    theirs, mine = reference.states[step], trace.states[step]
    if name not in theirs.lr or name not in mine.lr or theirs.lr[name] == mine.lr[name]:
        return 0
    expected, actual = theirs.gradients[name], mine.gradients[name]
    if actual.shape != expected.shape or not l2_norm(actual - expected) < 0.01 * l2_norm(expected):
        return 0
    return abs(mine.lr[name] - theirs.lr[name]) / max(mine.lr[name], theirs.lr[name])


def measure(reference: Trace, ranks: Sequence[Trace]) -> Iterator[Gap]:
    """Every tensor that both sides hold, in the order in which training computes them."""
    for step in range(min(len(trace.states) for trace in [reference, *ranks])):
        for kind in (GRADIENT, UPDATE, BUFFER) if step else (START, BUFFER):
            expected, scales = values(reference, step, kind), _scales(reference, step, kind)
            held = [values(trace, step, kind) for trace in ranks]
            for name, value in expected.items():
                for rank, mine in enumerate(held):
                    if name in mine:
                        fits = mine[name].shape == value.shape
                        size = l2_norm(mine[name] - value) / scales[name] if fits else math.inf
                        size = math.inf if math.isnan(size) else size
                        if kind == UPDATE:
                            size = max(size, _rate_gap(reference, ranks[rank], step, name))
                        yield Gap(step, kind, name, rank, size)


def coarse_gaps(reference: Trace, trace: Trace, step: int) -> dict[str, float]:
    """Gaps that rounding cannot make large: of the whole gradient, and of the update's norm."""
    sizes = {}
    for kind in (GRADIENT, UPDATE):
        theirs, mine = values(reference, step, kind), values(trace, step, kind)
        names = [name for name in theirs if name in mine]
        expected, actual = (np.concatenate([[0], *(s[n] for n in names)]) for s in (theirs, mine))
        norm = l2_norm(expected)
        gap = l2_norm(actual - expected) if kind == GRADIENT else l2_norm(actual) - norm
        sizes[kind] = abs(gap) / norm if expected.any() else 0
    return sizes


def in_percent(size: float) -> str:
    """A relative difference, in words."""
    if size >= 100:
        return f"{size:.2g} times its length"
    return f"{100 * size:,.0f}%" if size >= 0.1 else f"{100 * size:.2g}%"


def earliest(gaps: Sequence[Gap]) -> list[Gap]:
    """The gaps that training met first, with the largest in front."""
    first = [gap for gap in gaps if gap.stage == gaps[0].stage]
    return sorted(first, key=lambda gap: -float(f"{gap.size:.3g}"))


def by_step(gaps: Sequence[Gap]) -> tuple[dict[str, float], ...]:
    steps: dict[int, dict[str, float]] = {}
    for gap in gaps:
        if gap.kind != BUFFER:
            sizes = steps.setdefault(gap.step, {})
            sizes[gap.name] = max(sizes.get(gap.name, 0), gap.size)
    return tuple(steps.values())

"""Reading the likely cause of a difference from the numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from everyrank.tools.recording.loop import NOT_CLEARED
from everyrank.tools.recording.operators import LOST_BUFFER
from everyrank.tools.recording.sketches import Sketches
from everyrank.tools.recording.traces import FLOAT64, Cause, Trace
from everyrank.tools.verify.gaps import BUFFER, GRADIENT, START, UPDATE, Gap, l2_norm, values

NOT_FINITE = Cause(
    "NaN or infinity on the ranks",
    "Look for a division by a count that is zero on one rank, as when its local batch is "
    "all padding, and for values that overflow float16.",
)
OTHER_WEIGHTS = Cause(
    "different initial weights",
    "The ranks do not agree with each other. Build the model from one seed on every rank, or "
    "broadcast rank 0's weights, as DDP does. Load a checkpoint on every rank.",
)
NOT_SYNCHRONISED = Cause(
    "the ranks never synchronise this gradient",
    "Each keeps that of its local batch. No wrapper covers it, the wrapper is not kept, the "
    "step bypasses it (model.module), or every backward() runs under no_sync().",
)
NO_UPDATE = Cause(
    "the weights do not move",
    "optimizer.step() is not called, or the optimizer holds other tensors than the model: build "
    "it after parallelizing.",
)
MEAN_OF_MEANS = Cause(
    "a mean of the ranks' means",
    "The ranks, or their micro-batches, count alike, although they hold unequal numbers of "
    "samples or tokens. Divide the summed loss by the all-reduced count, and multiply by the "
    "world size.",
)
UNCLEAR = Cause(
    "not clear from the numbers",
    "The ranks agree with each other. Look at micro-batches with unequal counts, at a loss that "
    "mixes the samples of a batch, and at the layer nearest the loss that differs.",
)
#: No fault at all: the two sides cannot be compared.
UNFROZEN = "random numbers that cannot be frozen"


@dataclass(frozen=True)
class Evidence:
    reference: Trace
    ranks: Sequence[Trace]
    #: The earliest gaps, with the largest in front.
    gaps: Sequence[Gap]
    batch_is_cut: bool
    #: Runs one process again, for the gradient of each local batch in a step. A script has none.
    gradients_of_parts: Callable[[int], list[Sketches]]

    @property
    def gap(self) -> Gap:
        return self.gaps[0]

    def joined(self, sketches: Sketches) -> np.ndarray:
        """The tensors that differ, of those that the worst rank holds, as one vector."""
        like = self.reference.states[0].weights
        names = [gap.name for gap in self.gaps if gap.rank == self.gap.rank]
        return np.concatenate([sketches.get(name, np.zeros_like(like[name])) for name in names])

    def vectors(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Those of one process, of the worst rank, and of every rank that has the parameter."""
        step, kind, name = self.gap.place
        held = [values(trace, step, kind) for trace in self.ranks]
        return (
            self.joined(values(self.reference, step, kind)),
            self.joined(held[self.gap.rank]),
            [self.joined(sketches) for sketches in held if name in sketches],
        )

    @property
    def slack(self) -> float:
        """The relative difference that rounding may make to an explanation."""
        precision = self.reference.precision
        return 1e-6 if precision == FLOAT64 else max(1e-3, 8 * precision.epsilon)

    def same(self, a: np.ndarray, b: np.ndarray) -> bool:
        return same(a, b, self.slack)

    def near(self, a: float, b: float) -> bool:
        return math.isclose(a, b, rel_tol=max(1e-4, self.slack))

    def factors(self, target: np.ndarray, *basis: np.ndarray) -> list[float]:
        """The factors with which ``basis`` adds up to ``target``. Empty if there are none."""
        matrix = np.stack(basis, axis=1)
        if len(target) <= len(basis) or not np.isfinite(matrix).all():  # all would fit, or nothing
            return []
        found = np.linalg.lstsq(matrix, target, rcond=None)[0]
        return found.tolist() if self.same(matrix @ found, target) else []

    def lost_buffer(self) -> str | None:
        """A non-persistent buffer with other values on the ranks than in one process."""
        mine = self.ranks[self.gap.rank].states[0].non_persistent
        for name, expected in self.reference.states[0].non_persistent.items():
            fits = name in mine and mine[name].shape == expected.shape
            if fits and not self.same(mine[name], expected):
                return name
        return None


def same(a: np.ndarray, b: np.ndarray, slack: float) -> bool:
    return l2_norm(a - b) <= slack * l2_norm(b)


def _times(factor: float) -> str:
    size = max(factor, 1 / factor)
    if size < 1.01:
        return f"{100 * (size - 1):.2g}% too {'large' if factor > 1 else 'small'}"
    number = f"{size:,.0f}" if 100 <= size < 1e9 else f"{size:.3g}"
    return f"{number} times too {'large' if factor > 1 else 'small'}"


def explain(evidence: Evidence) -> Cause:
    gap = evidence.gap
    if gap.kind == BUFFER:
        return Cause(
            "a buffer is not synchronised",
            "Each rank may be updating it from its own local batch. All-reduce what goes "
            f"into it. If it is meant to differ, have verify ignore {gap.name}.",
        )
    expected, actual, everyone = evidence.vectors()
    if gap.kind == START:
        if not all(evidence.same(other, actual) for other in everyone):
            return OTHER_WEIGHTS
        return Cause(
            OTHER_WEIGHTS.name,
            "The ranks agree, but not with one process: parallelizing changes the weights, or "
            "each rank takes its shard from a model with a seed or a checkpoint of its own.",
        )
    if not np.isfinite(actual).all():
        return NOT_FINITE
    if cause := _from_layout(evidence):
        return cause
    if gap.kind == UPDATE:
        return _from_update(evidence, expected, actual)
    if name := evidence.lost_buffer():
        return Cause(LOST_BUFFER.name, f"It is {name}. {LOST_BUFFER.advice}")
    return _from_gradient(evidence, expected, actual, everyone) or _from_parts(
        evidence, expected, actual
    )


def _from_layout(evidence: Evidence) -> Cause | None:
    mine = evidence.ranks[evidence.gap.rank]
    differing = {gap.name for gap in evidence.gaps}
    for name, first in evidence.reference.tied_to.items():
        if name in differing and mine.tied_to.get(name, name) != mine.tied_to.get(first, name):
            return Cause(
                "tied weights came apart",
                f"{first} and {name} are one tensor in the plain model, and two on the ranks. "
                "Give both the same layout, and tie them again after parallelizing.",
            )
    if mine.tensor_parallel_only and evidence.batch_is_cut:
        return Cause(
            "tensor-parallel ranks got different data",
            "They work on one batch together. Pass split=False, so that each gets all of it.",
        )
    if only_ranks := sorted(mine.noise_sources - evidence.reference.noise_sources):
        return one_sided(only_ranks[0], on_ranks=True)
    return None


def one_sided(what: str, on_ranks: bool) -> Cause:
    return Cause(
        f"{what} {'on the ranks' if on_ranks else 'in one process'} only",
        "Look for a call of train() or eval(), or a random draw, that only one side makes.",
    )


def _from_update(evidence: Evidence, expected: np.ndarray, actual: np.ndarray) -> Cause:
    gap = evidence.gap
    theirs, mine = (
        [state.lr.get(gap.name) for state in trace.states[1 : gap.step + 1]]
        for trace in (evidence.reference, evidence.ranks[gap.rank])
    )
    if gap.step > 1 and theirs[-1] is not None and mine[-1] is not None and theirs[-1] != mine[-1]:
        return Cause(
            "the scheduler is out of step",
            f"The learning rate is {mine[-1]:.3g} on the ranks and {theirs[-1]:.3g} in one "
            "process. Step the scheduler once for each optimizer step. One that "
            "Accelerate has prepared steps once for each rank, so its lengths must allow for that.",
        )
    if not actual.any():
        return NO_UPDATE
    if (factor := evidence.factors(actual, expected)) and factor[0] > 0:
        return Cause(
            f"update {_times(factor[0])}",
            "The learning rate differs, as when it is scaled by the world size or a schedule "
            "advances too often, or the update is applied more than once. If you scale it on "
            "purpose, give one process the scaled rate.",
        )
    return Cause(
        "the optimizer's update differs",
        "No gradient that an optimizer received was wrong. Look at its settings and state, and "
        "at whether it treats a shard as a whole tensor.",
    )


def _from_gradient(
    evidence: Evidence, expected: np.ndarray, actual: np.ndarray, everyone: list[np.ndarray]
) -> Cause | None:
    gap = evidence.gap
    mine, alone = evidence.ranks[gap.rank].states[gap.step], evidence.reference.states[gap.step]
    if not mine.gradients[gap.name].any():
        return Cause(
            "no gradient on the ranks",
            "The parameter is frozen there, or cut off by detach() or by a collective that "
            "autograd does not follow, or zero_grad() comes between backward() and step().",
        )
    if not expected.any():
        return Cause(
            "a gradient on the ranks only",
            "The parameter is frozen or unused in the plain model. Replacing a parameter with a "
            "new nn.Parameter makes it trainable again.",
        )
    if mine.norm > 1.001 * alone.norm and any(
        evidence.near(trace.states[gap.step].local_norm, alone.norm)
        and trace.states[gap.step].local_norm < 0.999 * trace.states[gap.step].norm
        for trace in evidence.ranks
    ):
        return Cause(
            "clipping by the local shard's norm",
            "A rank's shards alone have the norm that the whole gradient should have. Call "
            "clip_grad_norm_ on the DTensors, not on their local tensors.",
        )
    if not all(evidence.same(other, actual) for other in everyone):
        total = np.sum(everyone, axis=0)
        if evidence.same(total / len(everyone), expected) or evidence.same(total, expected):
            return NOT_SYNCHRONISED
        return Cause(
            "the ranks hold different gradients",
            "They never synchronise, or the all-reduce is faulty or not waited for, or each rank "
            "changes the result in its own way.",
        )
    if (factor := evidence.factors(actual, expected)) and factor[0] > 0:
        if factor[0] < 1 and (cause := _from_collective(evidence)):
            return cause
        return Cause(f"gradient {_times(factor[0])}", _why_scaled(evidence, factor[0], mine.norm))
    before = evidence.joined(values(evidence.reference, gap.step - 1, GRADIENT))
    if before.any() and evidence.factors(actual, expected, before):
        return NOT_CLEARED
    return None


def _from_collective(evidence: Evidence) -> Cause | None:
    if not (name := evidence.ranks[evidence.gap.rank].collective_in_loss):
        return None
    return Cause(
        "a collective in the loss",
        f"Autograd does not follow dist.{name}(), so what the other ranks' losses owe to this "
        "rank's samples is lost. Use a collective with a backward pass, and all-reduce a loss "
        "for the log only after detach().",
    )


def _why_scaled(evidence: Evidence, factor: float, norm: float) -> str:
    world_size = len(evidence.ranks)
    if evidence.near(factor, world_size):
        return (
            "That is the number of ranks: the gradients are summed and not averaged, or the loss "
            "is not divided by the number of micro-batches."
        )
    if evidence.near(factor, 1 / world_size):
        return (
            "That is the number of ranks. DDP and FSDP average the gradients already: do not "
            "divide the loss by the world size, and multiply a summed loss by it."
        )
    power = math.log2(factor)
    if abs(power) > 6.5 and abs(power - round(power)) < 1e-3:
        return "That looks like a loss scale. Call unscale_() once, and before clipping."
    if evidence.near(factor, round(factor)) or evidence.near(1 / factor, round(1 / factor)):
        return "Count how often the loss is divided by the number of micro-batches or of ranks."
    if factor < 1 and evidence.near(norm, float(f"{norm:.2g}")):
        return (
            f"Its norm is {norm:.2g}, so your step seems to clip it. If that is meant, one "
            "process must clip too: in everyrank.verify(), pass a reference_step."
        )
    return "Its direction is right. Look at clipping, and at the count that divides the loss."


def _has_unequal_counts(evidence: Evidence) -> bool:
    """Whether some loss was divided by a count that no other micro-batch or rank used."""
    step = evidence.gap.step
    counts = [trace.states[step].divisors for trace in evidence.ranks]
    common = set(evidence.reference.states[step].divisors).intersection(*counts)
    return len(set().union(*counts) - common) > 1 and len(set(map(frozenset, counts))) > 1


def _from_parts(evidence: Evidence, expected: np.ndarray, actual: np.ndarray) -> Cause:
    if unfrozen := sorted(evidence.reference.unfrozen):
        return Cause(
            UNFROZEN,
            f"The step draws from {' and '.join(unfrozen)}, so correct code may differ too. Draw "
            "those numbers beforehand and put them in the batches, or turn them off.",
        )
    if cause := _from_collective(evidence):
        return cause
    parts = [evidence.joined(part) for part in evidence.gradients_of_parts(evidence.gap.step)]
    matches_a_part = any(evidence.factors(actual, part) for part in parts)
    if matches_a_part and not evidence.same(parts[0], expected):
        return Cause(
            "only one local batch counts",
            "The gradient is that of a single local batch. Every rank gets the same samples, or "
            "one rank's gradient replaces the others'.",
        )
    if not parts or not evidence.factors(actual, *parts):
        return MEAN_OF_MEANS if _has_unequal_counts(evidence) else UNCLEAR
    if not evidence.factors(expected, *parts):
        return Cause(
            "the loss or the model mixes the samples of a batch",
            "Each rank mixes only its own, as with a contrastive or balancing loss. Gather what "
            "it needs from all ranks, with a collective that autograd follows.",
        )
    if evidence.factors(actual, np.sum(parts, axis=0)):
        return MEAN_OF_MEANS
    return Cause(
        "the local batches have the wrong weights",
        "Each rank's gradient is scaled by a factor of its own before they are added, as when it "
        "is clipped before the all-reduce.",
    )

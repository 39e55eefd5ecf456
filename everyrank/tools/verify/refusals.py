"""The comparisons that would prove nothing, each with what to change."""

import math
from collections.abc import Sequence

import numpy as np

from everyrank.errors import BadInput
from everyrank.tools.recording.samples import Samples, global_batch
from everyrank.tools.recording.traces import Cause, Trace
from everyrank.tools.verify.gaps import l2_norm
from everyrank.tools.verify.report import NotComparable


def require_training(reference: Trace, condition: str) -> None:
    for step, state in enumerate(reference.states):
        for name, value in [*state.gradients.items(), *state.weights.items()]:
            if not math.isfinite(l2_norm(value)):
                raise BadInput(
                    f"one process{condition} reaches NaN or infinity in step {step}, at {name}. "
                    "Check the batch and the loss, or lower the learning rate."
                )
    start, end = reference.states[0].weights, reference.states[-1].weights
    if all(np.array_equal(start[name], end[name]) for name in start):
        raise BadInput(
            f"no weight moves in one process{condition}, so a match would prove nothing. Check "
            "the loss, the learning rate and ignore."
        )


def require_cooperation(ranks: Sequence[Trace]) -> None:
    if not any(trace.communicated or trace.sharded for trace in ranks):
        raise BadInput(
            "the ranks shard nothing and never communicate, so their match proves nothing. Check "
            "that parallelize returns its wrapper, and that a plan's names match the model's."
        )


def require_same_reach(live: Trace, frozen: Trace, names: str) -> None:
    """A parameter that freezing cuts off from the loss would pass, whatever the ranks do to it."""
    for name in live.shapes:
        before, after = (
            any(
                l2_norm(s.gradients[name]) > least * s.norm for s in t.states if name in s.gradients
            )
            for t, least in ((live, 1e-9), (frozen, 0))
        )
        if before and not after:
            raise BadInput(
                f"with {names} frozen, {name} gets no gradient, so it cannot be judged. Draw the "
                "random numbers beforehand and put them in the batches, or turn them off."
            )


def require_same_parameters(reference: Trace, ranks: Sequence[Trace]) -> None:
    held = [item for trace in ranks for item in trace.shapes.items()]
    for name, shape in reference.shapes.items():
        shapes = {theirs for other, theirs in held if other == name}
        if shapes != {shape}:
            found = f"the shape {list(min(shapes - {shape}))}" if shapes else "no such parameter"
            raise BadInput(
                f"{name} has the shape {list(shape)} in one process, and the ranks have "
                f"{found}. verify can put shards together only if they are DTensors, as those of "
                "fully_shard and parallelize_module are."
            )


def batches(reference: Trace, ranks: Sequence[Trace], step: int) -> tuple[Samples, Samples]:
    """That step's samples in one process, and on all the ranks together."""
    parts = [trace.states[step].samples for trace in ranks]
    return reference.states[step].samples, global_batch(parts)


def other_samples(reference: Trace, ranks: Sequence[Trace], step: int) -> NotComparable:
    alone, together = (len(samples.rows) for samples in batches(reference, ranks, step))
    if step > 1:
        advice = (
            f"The first {step - 1} matched. If an epoch ends there, pass drop_last=True, or a "
            "number of samples that the global batch divides."
        )
    elif alone != together:
        advice = (
            f"The ranks read {together} rows in a step, and one process {alone}. Choose "
            "--reference so that one process takes the batch of all the ranks together."
        )
    else:
        advice = (
            "Both must draw the same order: seed the script, and use DistributedSampler on one "
            "rank too, or Accelerate's use_seedable_sampler. Turn off augmentation that does not "
            "draw from torch. If that is all done, the ranks' shares overlap or leave samples out."
        )
    summary = f"the runs cannot be compared, as they train on other samples in step {step}."
    return NotComparable(summary, Cause("other samples in the global batch", advice), step)


def require_varied_samples(live: Trace, frozen: Trace, refusal: NotComparable) -> None:
    """Freezing a draw that picks or makes the samples would leave one sample, many times."""
    before, after = (
        len({row for state in trace.states[: frozen.steps + 1] for row in state.samples.rows})
        for trace in (live, frozen)
    )
    if after < before / 2 or any(
        len(set(s.samples.rows)) == 1 < len(s.samples.rows) for s in frozen.states
    ):
        raise refusal


def require_same_length(reference: Trace, ranks: Sequence[Trace]) -> None:
    if reference.steps != ranks[0].steps:
        raise NotComparable(
            f"the runs cannot be compared, as the ranks take {ranks[0].steps} steps and one "
            f"process takes {reference.steps}.",
            Cause(
                "another number of steps",
                "Choose --reference so that both train equally long, or pass fewer --steps.",
            ),
        )

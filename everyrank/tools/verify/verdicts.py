"""The two ways in, a script and the user's functions, each from its first run to its verdict."""

from dataclasses import replace

import numpy as np
import torch

from everyrank.errors import BadInput, RankFailure
from everyrank.tools.verify import causes, invariants, refusals
from everyrank.tools.verify.arithmetic import Mode
from everyrank.tools.verify.comparison import Pair, Subject, Trial
from everyrank.tools.verify.gaps import START, measure
from everyrank.tools.verify.report import NotComparable, Verification
from everyrank.tools.verify.traces import FLOAT32, Cause, Fault, assemble

AS_WRITTEN = Mode()


def _of_a_fault(fault: Fault) -> Verification:
    summary, cause, step, parameter, rank = fault
    return Verification("wrong", summary, *cause, step=step, parameter=parameter, rank=rank)


@np.errstate(all="ignore")
def judge_functions(subject: Subject, tolerance: float) -> Verification:
    __tracebackhide__ = True
    trial = Trial(subject, tolerance)
    written = trial.pair(_nearest_that_runs(trial))
    findings = invariants.hold(written.ranks, invariants.OF_FUNCTIONS)
    fault = findings.fault
    try:
        report = trial.compare(written)
    except NotComparable:
        if fault is None:
            raise
        report = _of_a_fault(fault)
    if fault and report:
        report = replace(_of_a_fault(fault), differences=report.differences)
    elif fault and written.ranks[fault.rank or 0].faults:  # it was seen, and need not be inferred
        report = replace(report, cause=fault.cause.name, advice=fault.cause.advice)
    return replace(report, notes=(*trial.notes, *findings.notes))


def _nearest_that_runs(trial: Trial) -> Mode:
    """As written, unless that needs the cast to float64, as with a NumPy array's float64 rows."""
    wide = Mode(torch.float64)
    try:
        trace = trial.reference(AS_WRITTEN)
    except RankFailure as error:
        try:
            trial.reference(wide)
        except RankFailure:
            raise error from None
        trial.notes.append(f"Only float64 was judged. As written, {str(error).splitlines()[0]}")
        return wide
    if invariants.values_are_finite([trace], invariants.Findings()):
        refusals.require_training(trial.reference(wide), "")
        trial.notes.append("Only float64 was judged. As written, one process reaches NaN.")
        return wide
    return AS_WRITTEN


@np.errstate(all="ignore")
def judge_script(subject: Subject, steps: int, has_reference: bool) -> tuple[Verification, bool]:
    """The report, and whether it answers what was asked: false if the runs cannot be compared."""
    trial = Trial(subject, 1e-6, steps)
    ranks = trial.ranks(AS_WRITTEN)
    findings = invariants.hold(ranks, invariants.OF_SCRIPTS)
    answered = True
    if findings.fault:
        report = _of_a_fault(findings.fault)
    elif has_reference:
        try:
            report = _compare_script(trial)
        except NotComparable as error:
            report, answered = error.report, False
        if report and answered:
            findings.checked.append("the weights, gradients and updates against one process")
    else:
        report = Verification(
            "consistent",
            f"{subject.nproc} ranks show no fault in {ranks[0].steps} steps. Nothing was compared "
            "with one process, so the gradients may still be wrong: pass --reference for that.",
        )
    notes = (*trial.notes, *findings.notes)
    return replace(report, checked=tuple(findings.checked), notes=notes), answered


def _compare_script(trial: Trial) -> Verification:
    if not trial.reference(AS_WRITTEN).steps:
        raise BadInput("with the --reference flags, the script took no optimizer step.")
    written = trial.pair(AS_WRITTEN)
    refusals.require_training(written.reference, "")
    if any(gap.kind == START for gap in written.over):
        _require_same_start(trial, written)
        return trial.judge(written)
    if not written.over and written.precision <= FLOAT32:
        return trial.judge(written)
    alone, together = refusals.batches(written.reference, written.ranks, 1)
    if written.other_batch == 1 and len(alone.rows) != len(together.rows):
        raise refusals.other_samples(written.reference, written.ranks, 1)
    return trial.compare(written)


def _require_same_start(trial: Trial, written: Pair) -> None:
    """Other initial weights are a fault only if the script means to start from the same ones."""
    again = trial.subject.ranks(AS_WRITTEN)
    assemble(again)
    summary = "the runs cannot be compared, as they start from other weights."
    gaps = [gap for gap in measure(written.ranks[0], again[:1]) if gap.kind == START]
    if not gaps or any(gap.size > written.tolerance for gap in gaps):
        advice = (
            "A second run on the ranks starts from others again. Call torch.manual_seed() before "
            "the model is built. If the script resumes from what it wrote itself, turn that off."
        )
        raise NotComparable(summary, Cause("different initial weights in each run", advice), 0)
    if any(trace.initialised_in_shards for trace in written.ranks):
        advice = (
            "Each rank draws its own shard, so the weights depend on the number of ranks. Start "
            "both from one checkpoint."
        )
        raise NotComparable(summary, Cause(causes.OTHER_WEIGHTS.name, advice), 0)

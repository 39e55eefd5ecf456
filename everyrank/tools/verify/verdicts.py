"""From the first run to the verdict: once for the user's functions, and once for a script."""

from dataclasses import replace

import numpy as np
import torch

from everyrank.errors import BadInput, RankFailure
from everyrank.tools.recording.arithmetic import Mode
from everyrank.tools.recording.traces import FLOAT32, Cause, Fault
from everyrank.tools.verify import causes, invariants, refusals
from everyrank.tools.verify.comparison import Comparison, Pair
from everyrank.tools.verify.functions import Functions
from everyrank.tools.verify.gaps import START, measure
from everyrank.tools.verify.report import NotComparable, Verification
from everyrank.tools.verify.script.running import Script

AS_WRITTEN = Mode()


def _report_of(fault: Fault) -> Verification:
    summary, cause, step, parameter, rank = fault
    return Verification("wrong", summary, *cause, step=step, parameter=parameter, rank=rank)


@np.errstate(all="ignore")
def judge_functions(functions: Functions, tolerance: float) -> Verification:
    __tracebackhide__ = True
    comparison = Comparison(functions, tolerance)
    written = comparison.pair(_first_mode_that_runs(comparison))
    findings = invariants.run_checks(written.ranks, invariants.OF_FUNCTIONS)
    fault = findings.fault
    try:
        report = comparison.compare(written)
    except NotComparable:
        if fault is None:
            raise
        report = _report_of(fault)
    if fault and report:
        report = replace(_report_of(fault), differences=report.differences)
    elif fault and written.ranks[fault.rank or 0].faults:  # it was seen, and need not be inferred
        report = replace(report, cause=fault.cause.name, advice=fault.cause.advice)
    return replace(report, notes=(*comparison.notes, *findings.notes))


def _first_mode_that_runs(comparison: Comparison) -> Mode:
    """As written, unless that needs the cast to float64, as with a NumPy array's float64 rows."""
    wide = Mode(torch.float64)
    try:
        trace = comparison.reference(AS_WRITTEN)
    except RankFailure as error:
        try:
            comparison.reference(wide)
        except RankFailure:
            raise error from None
        comparison.notes.append(
            f"Only float64 was judged. As written, {str(error).splitlines()[0]}"
        )
        return wide
    if invariants.values_are_finite([trace], invariants.Findings()):
        refusals.require_training(comparison.reference(wide), "")
        comparison.notes.append("Only float64 was judged. As written, one process reaches NaN.")
        return wide
    return AS_WRITTEN


@np.errstate(all="ignore")
def judge_script(script: Script, has_reference: bool) -> Verification:
    """If the runs cannot be compared, the verdict is "consistent", with a cause."""
    comparison = Comparison(script, 1e-6, script.recording.steps)
    ranks = comparison.ranks(AS_WRITTEN)
    findings = invariants.run_checks(ranks, invariants.OF_SCRIPTS)
    if findings.fault:
        report = _report_of(findings.fault)
    elif has_reference:
        try:
            report = _compare_script(comparison)
        except NotComparable as error:
            report = error.report
        if report.verdict in ("equal", "different"):
            findings.checked.append("the weights, gradients and updates against one process")
    else:
        report = Verification(
            "consistent",
            f"{script.nproc} ranks show no fault in {ranks[0].steps} steps. Nothing was compared "
            "with one process, so the gradients may still be wrong: pass --reference for that.",
        )
    notes = (*comparison.notes, *findings.notes)
    return replace(report, checked=tuple(findings.checked), notes=notes)


def _compare_script(comparison: Comparison) -> Verification:
    if not comparison.reference(AS_WRITTEN).steps:
        raise BadInput("with the --reference flags, the script took no optimizer step.")
    written = comparison.pair(AS_WRITTEN)
    refusals.require_training(written.reference, "")
    if any(gap.kind == START for gap in written.mismatches):
        _require_same_start(comparison, written)
        return comparison.judge(written)
    if not written.mismatches and written.precision <= FLOAT32:
        return comparison.judge(written)
    alone, together = refusals.batches(written.reference, written.ranks, 1)
    if written.first_other_batch == 1 and len(alone.rows) != len(together.rows):
        raise refusals.other_samples(written.reference, written.ranks, 1)
    return comparison.compare(written)


def _require_same_start(comparison: Comparison, written: Pair) -> None:
    """Other initial weights are a fault only if the script means to start from the same ones."""
    again = comparison.subject.ranks(AS_WRITTEN)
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

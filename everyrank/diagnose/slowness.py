"""Comparing the ranks' traces, to find what their steps wait for.

Only durations are compared, so the nodes' clocks need not agree.
"""

from collections.abc import Sequence
from statistics import median, median_low

from everyrank.common.wording import name_ranks
from everyrank.diagnose import index
from everyrank.diagnose.report import Diagnosis, Evidence, StepTime
from everyrank.diagnose.traces import Trace
from everyrank.errors import BadInput

#: The part of a step from which a waste is a fault.
_WASTE = 0.25
#: A straggler is late in this part of the steps, of which there are at least so many.
_MOSTLY, _FEWEST_STEPS = 0.75, 2


def _lateness(steps: dict[int, list[StepTime]]) -> dict[int, list[float]]:
    """For each rank and step, how much longer than the usual rank it worked while others waited."""
    late: dict[int, list[float]] = {rank: [] for rank in steps}
    for step in zip(*steps.values(), strict=True):
        usual = median_low(mine.compute + mine.data for mine in step)
        longest_wait = max(mine.communication for mine in step)
        for rank, mine in zip(steps, step, strict=True):
            extra = mine.compute + mine.data - usual
            late[rank].append(min(extra, longest_wait - mine.communication))
    return late


def _latest(traces: Sequence[Trace], notes: list[str]) -> dict[int, Trace]:
    """A schedule that repeats leaves several traces of each rank."""
    ranks: dict[int, Trace] = {}
    for trace in sorted(traces, key=lambda trace: max(trace.steps)):
        other = ranks.get(trace.rank)
        if other and (other.steps.keys() & trace.steps.keys()):
            raise BadInput(f"{other.path} and {trace.path} are both rank {trace.rank}'s. Give one.")
        ranks[trace.rank] = trace
    if len(ranks) < len(traces):
        notes.append("Only the last trace of each rank was used.")
    return dict(sorted(ranks.items()))


def compare(all_traces: Sequence[Trace]) -> Diagnosis:
    found = Diagnosis()
    traces = _latest(all_traces, found.notes)
    numbers = sorted(set.intersection(*(set(trace.steps) for trace in traces.values())))
    if not numbers:
        raise BadInput("the traces have no step in common. Give those of the same steps.")
    steps = {rank: [trace.steps[n] for n in numbers] for rank, trace in traces.items()}
    for rank, mine in steps.items():
        parts = zip(*((s.step, s.compute, s.communication, s.data) for s in mine), strict=True)
        found.steps.append(StepTime(rank, *(round(median(part), 2) for part in parts)))
    times = {time.rank: time for time in found.steps}
    limit = _WASTE * median(time.step for time in found.steps)

    missing = set(range(max(trace.world_size or 0 for trace in traces.values()))) - set(traces)
    if missing:
        found.notes.append(
            f"There is no trace from {name_ranks(missing)}, so a long wait may be for a straggler "
            "or for the network. Profile every rank."
        )
    if len(traces) > 1 and not any(trace.has_collectives for trace in traces.values()):
        found.notes.append("The traces show no collectives. On GPUs, add ProfilerActivity.CUDA.")
    if len(numbers) < _FEWEST_STEPS:
        found.notes.append("One step is too few to name a straggler. Profile five or more.")

    late = _lateness(steps)

    def mostly(times: list[float]) -> bool:
        return sum(time > limit for time in times) >= _MOSTLY * len(times)

    stragglers = [
        r for r, delays in late.items() if len(delays) >= _FEWEST_STEPS and mostly(delays)
    ]
    loading = [rank for rank, mine in steps.items() if mostly([step.data for step in mine])]
    # One rank's loading costs nothing if the others have their own work meanwhile.
    if any(time.communication <= limit for rank, time in times.items() if rank not in loading):
        loading = [rank for rank in loading if rank in stragglers]
    # The last rank to arrive waits for nobody, so the shortest wait is the transfer itself.
    waits = [[s.communication for s in step] for step in zip(*steps.values(), strict=True)]
    transfer, waiting = median(map(min, waits)), median(max(w) - min(w) for w in waits)
    usual_data = median_low(time.data for time in found.steps)
    computing = [r for r in stragglers if times[r].data - usual_data < median(late[r]) / 2]
    wastes = {
        "straggler": (max((median(late[rank]) for rank in computing), default=0), computing),
        "slow-loader": (max((times[rank].data for rank in loading), default=0), loading),
        "exposed-communication": (0 if missing or len(traces) < 2 else transfer, []),
        "uneven-steps": (0 if stragglers or loading else waiting, []),
    }
    name = max(wastes, key=lambda name: wastes[name][0])
    cost, ranks = wastes[name]
    if cost > limit:
        found.entry, found.ranks = index.entries()[name], ranks
        found.detail = f"{cost:.0f} ms of a step of {limit / _WASTE:.0f} ms"
        found.hosts = sorted({host for rank in ranks if (host := traces[rank].host)})
        for rank in ranks or traces:
            time = times[rank]
            text = (
                f"rank {rank} computes for {time.compute:.0f} ms, loads for {time.data:.0f} "
                f"and waits for {time.communication:.0f}"
            )
            found.evidence.append(Evidence(str(traces[rank].path), None, text))
    return found

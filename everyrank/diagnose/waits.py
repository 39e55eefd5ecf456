"""Who kept the others waiting, from what the ranks logged as they gave up."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from everyrank.common.wording import name_ranks
from everyrank.diagnose import failures, index
from everyrank.diagnose.index import Role
from everyrank.diagnose.logs import Log, innermost, place
from everyrank.diagnose.report import Diagnosis

_FINGERPRINT = re.compile(r"is running collective: \w+\((.*?)(?:, TensorDeviceTypes|\)[,.])")
_WORK = re.compile(r"WorkNCCL\(SeqNum=(\d+), OpType=(\w+), NumelIn=(\d+)")
_BETWEEN_PEERS = ("SEND", "RECV", "COALESCED")
#: A stack with one of these may be waiting in a collective.
_MAY_WAIT = re.compile(r"torch[/\\](distributed|autograd|cuda|futures|nn[/\\]parallel)")


def odd_ones_out(calls: Mapping[int, Hashable], size: int) -> list[int]:
    """The ranks that differ from most of ``size``. With no majority, nothing says who is right."""
    ((usual, count),) = Counter(calls.values()).most_common(1)
    has_majority = 2 * count > max(size, len(calls))
    return sorted(rank for rank in calls if calls[rank] != usual) if has_majority else []


def roll_call(logs: Sequence[Log]) -> Diagnosis | None:
    """The ranks that ``monitored_barrier`` missed. No dump shows who waited in one."""
    # The barrier counts within its group, whose first rank is the one that reports.
    reports = [e for e in failures.events(logs, Role.JOB) if e.entry.id == "absent-rank"]
    renumbered = any(
        (own := re.search(r"Rank (\d+) successfully reached", event.text))
        and int(own[1]) != event.rank
        for event in failures.events(logs, Role.WAITED)
    )
    for event in reports:
        absent = re.search(r"Ranks? (\d+(?:, \d+)*) failed to pass", event.text)
        if absent and event.rank == 0 and not renumbered:
            ranks = sorted(map(int, absent[1].split(",")))
            note = "monitored_barrier counts within its group. This takes it to have all ranks."
            return Diagnosis(event.entry, ranks, [event.where], noticed=[0], notes=[note])
    return None


def _by_their_calls(logs: Sequence[Log]) -> Diagnosis | None:
    in_default_group = {
        rank
        for log in logs
        for (group, rank), progress in log.progress.items()
        if "default_pg" in group and progress.enqueued > progress.completed
    }
    in_others = {rank for log in logs for group, rank in log.progress if "default_pg" not in group}
    calls, lines, numbers = {}, {}, set()
    for event in failures.events(logs, Role.JOB, Role.WAITED):
        if event.rank is None or event.rank in calls:
            continue
        if fingerprint := _FINGERPRINT.search(event.text):
            calls[event.rank], lines[event.rank] = fingerprint[1], event.where
        elif (work := _WORK.search(event.text)) and event.rank in in_default_group - in_others:
            if work[2] in _BETWEEN_PEERS:
                return None
            size = work[3] if work[2] in ("ALLREDUCE", "BROADCAST") else ""
            calls[event.rank], lines[event.rank] = f"{work[2]} {size}", event.where
            numbers.add(work[1])
    if len(set(calls.values())) < 2 or len(numbers) > 1:
        return None
    odd = odd_ones_out(calls, 1 + max(*calls, *(e.rank for log in logs for e in log.exits)))
    evidence = [lines[rank] for rank in sorted(calls, key=lambda rank: (rank not in odd, rank))]
    others = sorted(set(calls) - set(odd)) if odd else []
    return Diagnosis(index.entries()["mismatch"], odd, evidence, noticed=others)


def _by_progress(logs: Sequence[Log]) -> Diagnosis | None:
    """At a timeout, NCCL's watchdog has every rank log the last collective that it queued."""
    progress = {key: value for log in logs for key, value in log.progress.items()}
    busy = failures.noticed(logs) | {
        r for (_, r), p in progress.items() if p.enqueued > p.completed
    }
    for group in sorted({group for group, _ in progress}):
        ranks = {rank: p for (name, rank), p in progress.items() if name == group}
        waiting = {rank: p for rank, p in ranks.items() if p.enqueued > p.completed}
        if not waiting:
            continue
        number = max(1, min(p.completed for p in waiting.values()) + 1)
        absent = sorted(r for r, p in ranks.items() if p.enqueued < number and r not in busy)
        # Sends and receives are counted apart from collectives, and by each rank for itself.
        timeouts = [_WORK.search(event.text) for event in failures.events(logs, Role.WAITED)]
        between_peers = any(work and work[2] in _BETWEEN_PEERS for work in timeouts)
        # If most ranks never made the call, the fault may be with those that did.
        if 0 < len(absent) <= len(waiting) and not between_peers:
            evidence = [ranks[rank].where for rank in (*absent, *sorted(waiting))]
            detail = f"{name_ranks(absent)} never queued number {number} of group {group}"
            entry = index.entries()["absent-rank"]
            return Diagnosis(entry, absent, evidence, detail, noticed=sorted(waiting))
    return None


def _by_stack_dumps(logs: Sequence[Log]) -> Diagnosis | None:
    """gloo waits inside the call, so a rank's stack shows whether it was in one. NCCL does not."""
    timeouts = [e for e in failures.events(logs, Role.WAITED) if e.entry.id == "gloo-timeout"]
    waited_at = {place(event.frame) for event in timeouts}
    witnesses = failures.noticed(logs)
    outside = [
        (log, rank, stack)
        for log in logs
        for rank, stack in log.stacks.items()
        if stack and (rank is None or rank not in witnesses) and place(stack[0]) not in waited_at
        if not any(_MAY_WAIT.search(frame.text) for frame in stack)
    ]
    # The same dump is in the job's log and in the rank's own, under --tee.
    if not timeouts or len({place(stack[0]) for _, _, stack in outside}) != 1:
        return None
    ranks = {rank for _, rank, _ in outside if rank is not None}
    if not ranks:
        ranks = _owners_of([log for log, _, _ in outside], logs)
    if len(ranks) != 1:
        return None
    evidence = [*innermost(outside[0][2]), timeouts[0].where]
    detail = f"the stack of {name_ranks(ranks)} shows it elsewhere"
    return Diagnosis(index.entries()["absent-rank"], sorted(ranks), evidence, detail)


def _owners_of(own: Sequence[Log], logs: Sequence[Log]) -> set[int]:
    """The ranks of logs in torchrun's ``attempt_0/LOCAL_RANK/``, from their neighbours' ranks."""
    return {
        other.rank - int(beside.name) + int(folder.name)
        for folder in (log.path.parent for log in own)
        for other, beside in ((other, other.path.parent) for other in logs)
        if other.rank is not None and beside.parent == folder.parent
        if folder.name.isdecimal() and beside.name.isdecimal()
    }


def culprit(logs: Sequence[Log]) -> Diagnosis | None:
    finders = (_by_their_calls, _by_progress, _by_stack_dumps)
    return next(filter(None, (find(logs) for find in finders)), None)

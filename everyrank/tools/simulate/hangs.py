"""Why the ranks would wait for each other for ever, with each one's line."""

from collections.abc import Sequence

from everyrank.simulator.hollow.recording import Call, Recording
from everyrank.tools.simulate.timeline import Timeline


def mismatch(recordings: Sequence[Recording]) -> list[str]:
    """The first call in which two ranks of a group differ. NCCL would hang, or mix their data."""
    first: dict[str, tuple[int, Call]] = {}
    found = []
    for recording in recordings:
        for number, call in enumerate(recording.calls):
            rank, theirs = first.setdefault(call.key, (recording.rank, call))
            if theirs.signature != call.signature:
                found.append((number, [_calls(rank, theirs), _calls(recording.rank, call)]))
                break
    return min(found)[1] if found else []


def deadlock(timelines: Sequence[Timeline]) -> list[str]:
    """Where each rank is, once none can go on."""
    if not any(timeline.stuck for timeline in timelines):
        return []
    lines = []
    for timeline in timelines:
        recording = timeline.recording
        if timeline.stuck:
            call = min(timeline.stuck, key=recording.calls.index)
            lines.append(_calls(recording.rank, call, "waits in"))
        elif recording.ending == "ended":
            last = f" Its last was at {recording.calls[-1].place}." if recording.calls else ""
            lines.append(f"Rank {recording.rank} has ended, and makes no more calls.{last}")
    return lines


def _calls(rank: int, call: Call, verb: str = "calls") -> str:
    if call.peer is None:
        what = f"{call.signature} in a group of {len(call.group.ranks):,}"
    else:
        direction = "to" if call.kind == "send" else "from"
        what = f"{call.kind}, for {call.signature} {direction} rank {call.peer},"
    return f"Rank {rank} {verb} {what} at {call.place}."

"""Splitting each step of a ``torch.profiler`` trace into compute, communication and data.

It needs no labels of the user's: PyTorch marks the steps, the loader and the collectives itself.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from everyrank.diagnose import files
from everyrank.diagnose.report import StepTime
from everyrank.errors import BadInput

#: Starts and ends in microseconds: in order, and with no overlap.
Spans = list[tuple[float, float]]


@dataclass(frozen=True)
class Trace:
    path: Path
    rank: int
    world_size: int | None
    host: str | None
    steps: dict[int, StepTime]
    has_collectives: bool


def _merged(events: Iterable[dict[str, Any]]) -> Spans:
    spans: Spans = []
    for start, end in sorted((float(e["ts"]), float(e["ts"]) + float(e["dur"])) for e in events):
        if spans and start <= spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
        else:
            spans.append((start, end))
    return spans


def _without(spans: Spans, holes: Spans) -> Spans:
    left, i = [], 0
    for start, end in spans:
        while i < len(holes) and holes[i][1] <= start:
            i += 1
        j = i
        while j < len(holes) and holes[j][0] < end:
            if holes[j][0] > start:
                left.append((start, holes[j][0]))
            start, j = holes[j][1], j + 1
        if start < end:
            left.append((start, end))
    return left


def _within(spans: Spans, start: float, end: float) -> float:
    return sum(min(b, end) - max(a, start) for a, b in spans if a < end and b > start) / 1000


def _steps(host: list[dict[str, Any]]) -> dict[int, tuple[float, float]]:
    marked = {
        int(event["name"].partition("#")[2]): _merged([event])[0]
        for event in host
        if event["name"].startswith("ProfilerStep#")
    }
    if marked:
        return marked
    # With no schedule, a step ends with its optimizer's. With several, take the last one's.
    updates = [event for event in host if event["name"].startswith("Optimizer.step#")]
    last = max(updates, key=lambda event: float(event["ts"]))["name"] if updates else None
    ends = [end for _, end in _merged(event for event in updates if event["name"] == last)]
    whole = _merged(host)
    return dict(enumerate(pairwise(ends))) or {0: (whole[0][0], whole[-1][1])}


def _parse(path: Path, content: dict[str, Any]) -> Trace:
    events = [event for event in content["traceEvents"] if event.get("ph") == "X"]
    host = [event for event in events if event.get("cat") in ("cpu_op", "user_annotation")]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    if not host:
        raise BadInput(f"{path} has no CPU events. Profile with ProfilerActivity.CPU too.")

    def named(pattern: str, among: list[dict[str, Any]]) -> Spans:
        return _merged(event for event in among if re.match(pattern, event["name"]))

    loading = named(r"enumerate\(DataLoader\)", host)
    collectives = named("gloo:", host) + named("nccl", kernels)
    collectives = _merged({"ts": start, "dur": end - start} for start, end in collectives)
    if kernels:  # Python runs ahead of the GPU, so loading costs only while the GPU is idle
        computing = named("(?!nccl)", kernels)
        loading = _without(_without(loading, computing), collectives)
    else:
        # gloo's own threads copy and add, and an operator on a DTensor may wait inside.
        own_threads = {event.get("tid") for event in host if event["name"].startswith("gloo:")}
        own_threads -= {event.get("tid") for event in host if event["name"].startswith("c10d::")}
        working = named("aten::", [event for event in host if event.get("tid") not in own_threads])
        computing = _without(working, named("c10d::|_c10d_functional::", host))
    exposed = _without(_without(collectives, computing), loading)
    job = content.get("distributedInfo", {})
    rank = job.get("rank", files.rank_in_name(path))
    if rank is None and collectives:
        raise BadInput(f"{path} does not say whose it is. Put its rank in its name: rank3.json.")
    rank, steps = int(rank or 0), {}
    for number, (start, end) in _steps(host).items():
        total = (end - start) / 1000
        communication, data = _within(exposed, start, end), _within(loading, start, end)
        steps[number] = StepTime(rank, total, total - communication - data, communication, data)
    size, name = job.get("world_size"), content.get("host_name")
    return Trace(path, rank, size and int(size), name and str(name), steps, bool(collectives))


def read(path: Path) -> Trace:
    with files.opened(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        try:
            return _parse(path, json.load(file, strict=False))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise BadInput(f"{path} is not a whole torch.profiler trace: {error!r}") from None

"""Running a script to its end under verify's watch, or saying why it did not get there."""

import importlib
import io
import os
import pickle
import re
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from everyrank.errors import BadInput, RankFailure
from everyrank.launch import local
from everyrank.tools.guard import Guard
from everyrank.tools.puzzle import deadlock
from everyrank.tools.puzzle.usage import Meter, Usage
from everyrank.tools.verify.arithmetic import Mode
from everyrank.tools.verify.script import stopping, worker
from everyrank.tools.verify.traces import Trace, assemble

#: Seconds with no backward pass after which ranks that are not even waiting are stopped. A whole
#: puzzle takes about one.
PATIENCE = 30
#: Every puzzle takes fewer.
MAX_STEPS = 100


class Unfinished(Exception):
    """The script crashed, hung or went on and on."""


@dataclass(frozen=True)
class FinishedJob:
    """One run of a script. The lists are by rank."""

    traces: list[Trace]
    usage: list[Usage]
    output: str


def run(script: Path, nproc: int, jobs: Sequence[Sequence[str]]) -> list[FinishedJob]:
    """Run it with each of those lists of flags in turn, in one new and empty working directory.

    The jobs share one guard too, so that each finds what the last one saved anywhere else.
    """
    with (
        tempfile.TemporaryDirectory(prefix="everyrank-") as name,
        stopping.ending_all_when_interrupted(Path(name)),
    ):
        (scratch := Path(name, "scratch")).mkdir()
        guard = Guard.create(Path(name, "guard"), direct=[Path(name)])
        return [
            _run_job(script, flags, nproc, guard, scratch, Path(name, f"job{number}"))
            for number, flags in enumerate(jobs)
        ]


def _run_job(
    script: Path, flags: Sequence[str], nproc: int, guard: Guard, scratch: Path, logs: Path
) -> FinishedJob:
    order = worker.Order(
        argv=[str(script), *flags],
        mode=Mode(),
        steps=MAX_STEPS,
        may_go_on=False,
        has_loader=False,
        ignore=(),
        timeout=PATIENCE,
        folder=logs,
        guard=guard,
    )
    try:
        with redirect_stdout(io.StringIO()):
            returned = local.launch(
                _run_rank,
                (order, scratch),
                nproc=nproc,
                device_type="cpu",
                timeout=timedelta(seconds=2 * PATIENCE),
                logs=logs,
            )
    except RankFailure as error:
        if isinstance(error.raised, BadInput):
            raise error.raised from None
        raise Unfinished(_shortened(str(error), script)) from None
    traces = [pickle.loads(rank.pickled) for rank in returned]
    if not all(trace.ended for trace in traces):
        raise Unfinished(f"{_why_stopped(logs)}\n{_places(traces, script)}")
    assemble(traces)
    return FinishedJob(
        traces,
        [pickle.loads((logs / f"usage{rank}").read_bytes()) for rank in range(nproc)],
        "\n".join((logs / f"rank{r}.log").read_text("utf-8", "replace") for r in range(nproc)),
    )


def _run_rank(order: worker.Order, scratch: Path) -> Trace:
    importlib.import_module("torch._dynamo")  # without a fork server, this takes seconds
    os.chdir(scratch)
    meter = Meter()
    deadlock.watch(order.folder, lambda: meter.operators)
    usage_file = order.folder / f"usage{os.environ['RANK']}"
    with meter.counting():
        trace = worker.run(order)
    usage_file.write_bytes(pickle.dumps(meter.usage))
    return trace


def _why_stopped(logs: Path) -> str:
    if (logs / deadlock.FOUND).exists():
        return "It hangs: no rank moves any more."
    if (logs / stopping.TIMED_OUT).exists():
        return f"It made no backward pass for {PATIENCE} seconds."
    return "It trains for far longer than one process does."


def _own_frames(stack: str, script: Path) -> str:
    """The lines of a traceback that are in the reader's script."""
    frames = re.findall(rf'File "{re.escape(str(script))}", line (\d+).*\n +(.*)', stack)
    return "\n".join(f"  {script.name}:{number}: {code}" for number, code in frames[1:] or frames)


def _places(traces: Sequence[Trace], script: Path) -> str:
    ranks = defaultdict(list)
    for rank, trace in enumerate(traces):
        where = "at its end" if trace.ended else f"at:\n{_own_frames(trace.stack, script)}"
        ranks[where].append(str(rank))
    return "\n".join(
        f"Rank {same[0]} is {where}" if len(same) == 1 else f"Ranks {', '.join(same)} are {where}"
        for where, same in ranks.items()
    )


def _shortened(failure: str, script: Path) -> str:
    """The launcher's sentences, with only the script's own lines of each traceback."""
    parts = []
    for paragraph in failure.split("\n\n"):
        if paragraph.startswith(("rank ", "every rank ", "Meanwhile")):
            parts += [textwrap.fill(line, 94) for line in paragraph.splitlines()]
        elif frames := _own_frames(paragraph, script):
            parts.append(frames)
    return "\n".join(parts)

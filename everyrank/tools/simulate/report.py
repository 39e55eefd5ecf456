"""The simulation's result, for people and as JSON."""

import linecache
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from everyrank.common.wording import counted, listed, name_ranks
from everyrank.data.summary import shortened
from everyrank.errors import printable
from everyrank.gpus import MEMORY_ERROR, speed
from everyrank.plan import Cluster
from everyrank.simulator.hollow.recording import Place
from everyrank.tools import guard
from everyrank.tools.simulate import libraries, machines
from everyrank.tools.simulate.ranks import Run
from everyrank.tools.simulate.remedies import Remedy
from everyrank.tools.simulate.steps import Step
from everyrank.tools.simulate.verdicts import Outcome

_LINES_SHOWN = 3


def gib(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.0f} MiB"


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _quoted(place: Place) -> str:
    innermost = (place.library_file or place.file, place.library_line or place.line)
    code = linecache.getline(*innermost).strip()
    return printable(f"{place}  {shortened(code, 60)}".rstrip())


@dataclass(frozen=True)
class Report:
    cluster: Cluster
    run: Run
    outcome: Outcome
    remedies: Sequence[Remedy]

    @property
    def ranks(self) -> list[int]:
        return [recording.rank for recording in self.run.recordings]

    @property
    def host_bytes(self) -> int:
        """Of the first node: its rank 0, which often holds the most, and the others as the last."""
        first, last = self.run.recordings[0], self.run.recordings[-1]
        return first.host_bytes + (self.cluster.gpus_per_node - 1) * last.host_bytes

    def as_json(self) -> dict[str, Any]:
        outcome, memory, step = self.outcome, self.outcome.recording.memory, self.outcome.step
        cluster = vars(self.cluster)
        return {
            "verdict": outcome.verdict,
            "rank": outcome.recording.rank,
            "evidence": "\n".join(outcome.evidence),
            "cluster": {name: cluster[name] for name in cluster if name != "host_memory"},
            "simulated_ranks": self.ranks,
            "steps": min(recording.steps for recording in self.run.recordings),
            "capacity_bytes": machines.capacity(self.cluster),
            "peak_allocated_bytes": memory.peak_allocated,
            "peak_reserved_bytes": memory.peak_reserved,
            "outside_torch_bytes": memory.outside_torch,
            "bytes_by_purpose": memory.by_purpose,
            "bytes_by_line": {str(place): size for place, size in memory.by_place.items()},
            "host_bytes_per_node": self.host_bytes,
            "seconds_per_step": step and step.seconds,
            "seconds_by_cause": step and _causes(step),
            "time_error": speed.TABLE["error"] if self._has_evidence else None,
            "tokens_per_second": step.tokens / step.seconds if step and step.tokens else None,
            "mfu": step and step.mfu,
            "bytes_sent": step and step.bytes_sent,
            "host_waits": {str(wait.place): wait.count for wait in step.waits} if step else {},
            "compiled": libraries.COMPILED in outcome.recording.assumptions,
            "remedies": [asdict(remedy) for remedy in self.remedies],
            "notes": list(self._notes()),
            "text": str(self),
        }

    def __str__(self) -> str:
        parts = [self._headline(), "\n".join(self.outcome.evidence)]
        if self.outcome.verdict in ("fits", "out of memory"):
            parts += ["\n".join(self._memory()), "\n".join(self._remedies())]
        if self.outcome.step:
            parts.append("\n".join(self._time(self.outcome.step)))
        notes = (textwrap.fill(f"- {note}", 96, subsequent_indent="  ") for note in self._notes())
        return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))

    @property
    def _has_evidence(self) -> bool:
        return self.cluster.gpu in speed.TABLE["measured"]

    def _headline(self) -> str:
        recording, memory = self.outcome.recording, self.outcome.recording.memory
        capacity = machines.capacity(self.cluster)
        when = f"in step {recording.steps + 1}" if recording.steps else "before its first step ends"
        if self.outcome.verdict == "hangs":
            return "HANGS: the ranks do not make the same calls in the same order."
        if self.outcome.verdict == "fails":
            return f"FAILS: rank {recording.rank} fails {when}."
        if self.outcome.verdict == "out of memory":
            return f"OUT OF MEMORY: rank {recording.rank} fills its {gib(capacity)} {when}."
        used = memory.peak_reserved + memory.outside_torch
        is_close = memory.peak_allocated + memory.outside_torch > (1 - MEMORY_ERROR) * capacity
        warning = " That is too close to be sure." if is_close else ""
        return f"FITS: the fullest GPU uses {gib(used)} of {gib(capacity)}.{warning}"

    def _memory(self) -> Iterator[str]:
        memory = self.outcome.recording.memory
        yield f"Memory of rank {self.outcome.recording.rank} at its peak"
        rows = {f"  {name}": size for name, size in memory.by_purpose.items()}
        rows["allocated by torch"] = memory.peak_allocated
        rows["reserved by torch"] = memory.peak_reserved
        rows["CUDA and NCCL, assumed"] = memory.outside_torch
        rows["CPU memory of a node"] = self.host_bytes
        for name, size in rows.items():
            yield f"  {name:24}{gib(size):>12}"
        yield "  The lines that hold the most:"
        for place, size in list(memory.by_place.items())[:_LINES_SHOWN]:
            yield f"  {gib(size):>12}  {_quoted(place)}"

    def _remedies(self) -> Iterator[str]:
        if self.remedies:
            yield "What was tried"
        elif self.outcome.verdict == "out of memory":
            yield "To have smaller batches tried, give the script's flag for its batch size."
        for remedy in self.remedies:
            peak = f", with {gib(remedy.peak_reserved_bytes)} reserved"
            yield f"  {remedy.change}: {remedy.verdict}{peak if remedy.verdict == 'fits' else ''}"

    def _time(self, step: Step) -> Iterator[str]:
        tokens = f"{step.tokens / step.seconds:,.0f} tokens a second, " if step.tokens else ""
        yield f"A step takes {_duration(step.seconds)}: {tokens}MFU {step.mfu:.0%}"
        for name, seconds in _causes(step).items():
            yield f"  {name:24}{_duration(seconds):>12}{seconds / step.seconds:6.0%}"
        yield f"  {f'sent by rank {step.rank}':24}{gib(step.bytes_sent):>12}"
        if step.waits:
            yield "  The lines at which the host waits for the GPU:"
        for wait in step.waits[:_LINES_SHOWN]:
            yield f"  {counted(wait.count, 'time'):>12}  {_quoted(wait.place)}"
        yield textwrap.fill(self._error(), 96, initial_indent="  ", subsequent_indent="  ")

    def _error(self) -> str:
        error = speed.TABLE["error"]
        sentence = (
            f"On {error['runs']} published runs of dense models under FSDP, such times were off by "
            f"a median of {error['median']:.0%}, and nine in ten by at most "
            f"{error['nine_in_ten']:.0%}. Expect more for another kind of job."
        )
        if self._has_evidence:
            return sentence
        borrowed = speed.family(self.cluster.gpu)
        return f"{sentence} No run was on this GPU, which borrows the {borrowed}'s efficiency."

    def _notes(self) -> Iterator[str]:
        recordings, step = self.run.recordings, self.outcome.step
        steps = min(recording.steps for recording in recordings)
        if self.outcome.verdict == "fits":
            if not step:
                yield f"It took {counted(steps, 'optimizer step')}, and a time needs two."
            ended = all(recording.ending == "ended" for recording in recordings)
            later = (
                "" if ended else f"anything after step {steps}, such as a save or a longer batch; "
            )
            yield (
                f"Simulated: {name_ranks(self.ranks)} of {self.cluster.gpus:,}. Not checked: "
                f"{later}the values that it computes; the time that its data takes to load."
            )
        if step and step.tokens and step.tensor_parallel > 1:
            yield f"Each {step.tensor_parallel} ranks were taken to share their tokens."
        reads = {str(place): None for each in recordings for place in each.placeholder_reads}
        if reads:
            doubt = "If that decides what it does next, a real run may differ."
            if self.outcome.verdict != "fits":
                doubt = "If that led to this verdict, a real run may differ."
            yield (
                f"Large tensors are not computed, so it read placeholders at {listed(reads)}: a "
                f"loss reads as about 1, and a router spreads its tokens evenly. {doubt}"
            )
        yield from dict.fromkeys(note for each in recordings for note in each.assumptions)
        yield from guard.describe([self.run.changes])


def _causes(step: Step) -> dict[str, float]:
    return {
        "kernels": step.kernels,
        "exposed communication": step.communication,
        "waiting for the host": step.waiting_for_host,
    }

"""Running the user's script for a comparison, and saying how it failed if it did."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from everyrank.errors import BadInput, RankFailure
from everyrank.tools.guard import Changes, Guard
from everyrank.tools.job import Job
from everyrank.tools.recording.arithmetic import Mode
from everyrank.tools.recording.script import Recording
from everyrank.tools.recording.sketches import Sketches
from everyrank.tools.recording.traces import Trace, assemble

_LINES_SHOWN = 15


class NeedsGpus(RankFailure):
    """The script failed on the CPU, with an error that speaks of GPUs."""


@dataclass
class Script:
    """A script and its flags, as the subject of a comparison."""

    argv: Sequence[str]
    reference_flags: Sequence[str]
    nproc: int
    recording: Recording
    device_type: str
    timeout: float
    show_output: bool
    #: An empty folder. What the runs save lasts as long as it does.
    scratch: Path
    #: The environment of simulated GPUs, if it is to run on those.
    simulator: Mapping[str, str] | None = None
    #: What each run that did not fail has saved and deleted, in their order.
    changes: list[Changes] = field(default_factory=list)
    _jobs: list[Job] = field(default_factory=list)
    batch_is_cut: ClassVar[bool] = False

    def ranks(self, mode: Mode) -> list[Trace]:
        traces, job = self._run(self.argv, self.nproc, mode), self._jobs[-1]
        has_loader = any(epoch.backward_passes for epoch in traces[0].epochs)
        # Only the first run may go past its steps: the later ones are only compared.
        self.recording = replace(self.recording, may_go_on=False, has_loader=has_loader)
        leader = max(traces, key=lambda trace: trace.steps)
        for trace in traces:
            if trace.steps < leader.steps and trace.backward_passes < leader.backward_passes:
                raise RankFailure(f"the ranks did not keep in step.\n\n{_where(job, traces)}")
        forgot_to_step = leader.ended and leader.built_optimizer and leader.backward_passes
        if not leader.steps and not forgot_to_step:  # which is a fault, and gets a verdict
            raise BadInput(
                f"{self.argv[0]} took no step of a torch.optim optimizer in "
                f"{leader.backward_passes} backward passes, so there is nothing to verify."
                + self._quoted(_last_output(job, rank=0))
            )
        return assemble(traces)

    def reference(self, mode: Mode) -> Trace:
        return assemble(self._run([*self.argv, *self.reference_flags], 1, mode))[0]

    def gradients_of_parts(self, mode: Mode, step: int) -> list[Sketches]:
        return []

    def _run(self, argv: Sequence[str], nproc: int, mode: Mode) -> list[Trace]:
        recording = replace(self.recording, mode=mode)
        output = sys.stderr if self.show_output else None
        folder = self.scratch / f"run{len(self._jobs)}"
        guard = Guard.create(folder / "guard", direct=[folder])
        job = Job(folder, guard, nproc, self.timeout, self.device_type, self.simulator)
        self._jobs.append(job)
        try:
            traces = job.run_script(argv, recording.observe, output)
        except RankFailure as error:
            raise self._explained(error, job) from None
        if job.timed_out():
            raise RankFailure(
                f"the script made no backward pass for {self.timeout:g} s. If it is only slow, "
                f"raise --timeout.\n\n{_where(job, traces)}"
            )
        self.changes.append(guard.changes())
        return traces

    def _explained(self, error: RankFailure, job: Job) -> Exception:
        message, output = str(error), _last_output(job, min(error.ranks, default=0))
        side = "with the --reference flags, on one rank, " if job.nproc == 1 else ""
        if re.match(r"rank \d+ raised SystemExit: 2\n", message):  # as argparse does
            return BadInput(f"{side}{self.argv[0]} refused its flags:\n{output}")
        message += self._quoted(output)
        if self.device_type == "cpu" and re.match(r".*(CUDA|NVIDIA|NCCL|GPU)", message):
            message += (
                f"\n\nIt ran on the CPU, with the GPUs hidden. Run it where there are {self.nproc} "
                "GPUs, or let it choose gloo and the CPU when torch.cuda.is_available() is false."
            )
            return NeedsGpus(side + message, error.ranks)
        return RankFailure(side + message, error.ranks)

    def _quoted(self, output: str) -> str:
        return f"\n\nIts last output:\n{output}" if output and not self.show_output else ""


def _last_output(job: Job, rank: int) -> str:
    return "\n".join(job.output(rank).splitlines()[-_LINES_SHOWN:])


def _where(job: Job, traces: Sequence[Trace]) -> str:
    places = []
    for rank, trace in enumerate(traces):
        where = "had ended." if trace.ended else f"was at:\n{job.stack(rank)}"
        places.append(f"After {trace.steps} steps, rank {rank} {where}")
    return "\n\n".join(places)

"""Running a script as torchrun would, and saying how it failed if it did."""

import io
import pickle
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import ClassVar

from everyrank.errors import BadInput, RankFailure
from everyrank.launch import local
from everyrank.tools.guard import Changes, Guard
from everyrank.tools.verify.arithmetic import Mode
from everyrank.tools.verify.launching import without_our_frames
from everyrank.tools.verify.script import stopping, worker
from everyrank.tools.verify.sketches import Sketches
from everyrank.tools.verify.traces import Trace

_LINES_SHOWN = 15


@dataclass(frozen=True)
class ScriptRun:
    """One start of the script, with what it saved."""

    nproc: int
    mode: Mode
    changes: Changes


@dataclass
class Script:
    """A script and its flags, as the subject of a trial."""

    argv: Sequence[str]
    reference_flags: Sequence[str]
    nproc: int
    steps: int
    may_go_on: bool
    device_type: str
    ignore: Sequence[str]
    timeout: float
    show_output: bool
    #: An empty folder. What the runs save lasts as long as it does.
    scratch: Path
    #: Those that did not fail, in their order.
    runs: list[ScriptRun] = field(default_factory=list)
    _starts: int = 0
    _has_loader: bool = False
    _said: str = ""
    is_script: ClassVar[bool] = True
    batch_is_cut: ClassVar[bool] = False

    def ranks(self, mode: Mode) -> list[Trace]:
        traces = self._launch(self.argv, self.nproc, mode)
        self._has_loader = any(epoch.backward_passes for epoch in traces[0].epochs)
        leader = max(traces, key=lambda trace: trace.steps)
        for trace in traces:
            if trace.steps < leader.steps and trace.backward_passes < leader.backward_passes:
                raise RankFailure(f"the ranks did not keep in step.\n\n{_where(traces)}")
        if not leader.steps and not (leader.ended and leader.optimizers and leader.backward_passes):
            raise BadInput(
                f"{self.argv[0]} took no step of a torch.optim optimizer in "
                f"{leader.backward_passes} backward passes, so there is nothing to verify."
                + self._quoted(self._said)
            )
        return traces

    def reference(self, mode: Mode) -> Trace:
        return self._launch([*self.argv, *self.reference_flags], 1, mode)[0]

    def gradients_of_parts(self, mode: Mode, step: int) -> list[Sketches]:
        return []

    def _variables(self, rank: int, nproc: int) -> dict[str, str]:
        """The rest of torchrun's. Lightning knows its launcher by the run's id."""
        variables = {
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "ROLE_NAME": "default",
            "ROLE_RANK": str(rank),
            "ROLE_WORLD_SIZE": str(nproc),
            "TORCHELASTIC_MAX_RESTARTS": "0",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_RUN_ID": "verify",
        }
        if self.device_type == "cpu":  # or Accelerate and the Trainer would each train alone
            variables["ACCELERATE_USE_CPU"] = "true"
        return variables

    def _launch(self, argv: Sequence[str], nproc: int, mode: Mode) -> list[Trace]:
        self._starts += 1
        (folder := self.scratch / f"run{self._starts}").mkdir()
        order = worker.Order(
            argv=argv,
            mode=mode,
            steps=self.steps,
            may_go_on=self.may_go_on and self._starts == 1,
            has_loader=self._has_loader,
            ignore=self.ignore,
            timeout=self.timeout,
            folder=folder,
            guard=Guard.create(folder / "guard", direct=[folder]),
        )
        try:
            with redirect_stdout(sys.stderr if self.show_output else io.StringIO()):
                returned = local.launch(
                    worker.run,
                    (order,),
                    nproc=nproc,
                    device_type=self.device_type,
                    timeout=timedelta(seconds=2 * self.timeout),
                    logs=folder,
                    rank_variables=lambda rank: self._variables(rank, nproc),
                    separate=True,
                )
        except RankFailure as error:
            raise self._explained(error, nproc, folder) from None
        traces = [pickle.loads(rank.pickled) for rank in returned]
        self._said = _last_output(folder, rank=0)
        if (folder / stopping.TIMED_OUT).exists():
            raise RankFailure(
                f"the script made no backward pass for {self.timeout:g} s. If it is only slow, "
                f"raise --timeout.\n\n{_where(traces)}"
            )
        self.runs.append(ScriptRun(nproc, mode, order.guard.changes()))
        return traces

    def _explained(self, error: RankFailure, nproc: int, folder: Path) -> Exception:
        if isinstance(error.raised, BadInput):
            return error.raised
        message = without_our_frames(str(error))
        output = _last_output(folder, min(error.ranks, default=0))
        side = "with the --reference flags, on one rank, " if nproc == 1 else ""
        if re.match(r"rank \d+ raised SystemExit: 2\n", message):  # as argparse does
            return BadInput(f"{side}{self.argv[0]} refused its flags:\n{output}")
        message += self._quoted(output)
        if self.device_type == "cpu" and re.match(r".*(CUDA|NVIDIA|NCCL|GPU)", message):
            message += (
                f"\n\nIt ran on the CPU, with the GPUs hidden. Run it where there are {self.nproc} "
                "GPUs, or let it choose gloo and the CPU when torch.cuda.is_available() is false."
            )
        return RankFailure(side + message, error.ranks)

    def _quoted(self, output: str) -> str:
        return f"\n\nIts last output:\n{output}" if output and not self.show_output else ""


def _last_output(folder: Path, rank: int) -> str:
    log = (folder / f"rank{rank}.log").read_text("utf-8", "replace")
    return "\n".join(log.splitlines()[-_LINES_SHOWN:])


def _where(traces: Sequence[Trace]) -> str:
    places = []
    for rank, trace in enumerate(traces):
        stack = without_our_frames(trace.stack.rpartition('"<frozen runpy>"')[2].partition("\n")[2])
        where = "had ended." if trace.ended else f"was at:\n{stack}"
        places.append(f"After {trace.steps} steps, rank {rank} {where}")
    return "\n\n".join(places)

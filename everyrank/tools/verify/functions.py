"""Running the functions that `everyrank.verify` was given, and saying which side failed."""

import pickle
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import cloudpickle

from everyrank.errors import BadInput, RankFailure
from everyrank.launch import local
from everyrank.tools.guard import Guard
from everyrank.tools.job import Job
from everyrank.tools.recording.arithmetic import Mode
from everyrank.tools.recording.sketches import Sketches
from everyrank.tools.recording.traces import Trace, assemble
from everyrank.tools.verify import workers
from everyrank.tools.verify.workers import Settings, TrainingSpec
from everyrank.tools.watchdog import Watchdog

Result = TypeVar("Result")


def save(spec: TrainingSpec, caller: str, path: Path) -> None:
    """The caller's module travels by value, like ``__main__``, so no child runs it again."""
    with ExitStack() as undo, path.open("wb") as file:
        module = sys.modules.get(caller)
        by_value = cloudpickle.list_registry_pickle_by_value()
        if module and module.__name__ == caller and caller not in by_value:
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            local.Pickler(file).dump(spec)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise BadInput(
                f"verify cannot send its arguments to other processes: {error}. Create such "
                "objects inside the functions that use them."
            ) from None


@dataclass(frozen=True)
class Functions:
    """The user's functions, as the subject of a comparison."""

    settings: Settings
    nproc: int
    batch_is_cut: bool

    def ranks(self, mode: Mode) -> list[Trace]:
        return assemble(self._run(self.nproc, partial(workers.train, self.settings, mode, True)))

    def reference(self, mode: Mode) -> Trace:
        return assemble(self._run(1, partial(workers.train, self.settings, mode, False)))[0]

    def gradients_of_parts(self, mode: Mode, step: int) -> list[Sketches]:
        return self._run(1, partial(workers.gradients_of_parts, self.settings, mode, step))[0]

    def _run(self, nproc: int, work: Callable[[Watchdog], Result]) -> list[Result]:
        __tracebackhide__ = True
        # Long enough for a rank that only waits to time out first, and the other to be named.
        step_limit = 2 * self.settings.timeout + 2
        with tempfile.TemporaryDirectory(dir=self.settings.spec_file.parent) as name:
            folder = Path(name)
            job = Job(folder, Guard.create(folder / "guard", direct=[folder]), nproc, step_limit)
            try:
                results = job.call(work)
                if not job.timed_out():
                    return results
            except RankFailure as error:
                message, ranks = str(error), error.ranks
            if hung := job.timed_out():
                ranks = [min(hung)]
                message = (
                    f"rank {ranks[0]} hung, or needed over {step_limit:g} s to set up or to take a "
                    "step. If it is only slow, raise the timeout. It was at:\n\n"
                    + job.stack(ranks[0])
                )
        if nproc == 1:
            message = "one process, with the plain model, " + message.removeprefix("rank 0 ")
            ranks = []
        if re.match(r".*(CUDA|NVIDIA)", message):
            message += (
                "\n\nverify runs on the CPU, and hides the GPUs from your code. Use device 'cpu'."
            )
        raise RankFailure(message, ranks)

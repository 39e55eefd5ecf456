"""Sending the user's functions to child processes, and saying which side failed."""

import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import cloudpickle

from everyrank.errors import BadInput, RankFailure
from everyrank.launch import local
from everyrank.launch import rank as rank_side
from everyrank.tools import guard
from everyrank.tools.verify import workers
from everyrank.tools.verify.arithmetic import Mode
from everyrank.tools.verify.sketches import Sketches
from everyrank.tools.verify.traces import Trace
from everyrank.tools.verify.workers import Session, TrainingSpec

Result = TypeVar("Result")

_OURS = "|".join(
    re.escape(str(Path(file).parent)) for file in (__file__, local.__file__, guard.__file__)
)
#: A frame of verify, the launcher or the guard in a traceback, with its lines of source.
_OUR_FRAME = re.compile(rf'^  File "(?:{_OURS}|<frozen runpy>).*\n?(?:    .*\n?)*', re.MULTILINE)


def save(job: TrainingSpec, caller: str, path: Path) -> None:
    """The caller's module travels by value, like ``__main__``, so no child runs it again."""
    with ExitStack() as undo, path.open("wb") as file:
        module = sys.modules.get(caller)
        by_value = cloudpickle.list_registry_pickle_by_value()
        if module and module.__name__ == caller and caller not in by_value:
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            local._Pickler(file).dump(job)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise BadInput(
                f"verify cannot send its arguments to other processes: {error}. Create such "
                "objects inside the functions that use them."
            ) from None


def without_our_frames(message: str) -> str:
    return _OUR_FRAME.sub("", message).rstrip()


@dataclass(frozen=True)
class Functions:
    """The training that `everyrank.verify` was given, as the subject of a trial."""

    session: Session
    nproc: int
    batch_is_cut: bool
    is_script: ClassVar[bool] = False

    def ranks(self, mode: Mode) -> list[Trace]:
        return launch(self.session, self.nproc, workers.train, mode, True)

    def reference(self, mode: Mode) -> Trace:
        return launch(self.session, 1, workers.train, mode, False)[0]

    def gradients_of_parts(self, mode: Mode, step: int) -> list[Sketches]:
        return launch(self.session, 1, workers.gradients_of_parts, mode, step)[0]


def launch(session: Session, nproc: int, fn: Callable[..., Result], *args: Any) -> list[Result]:
    __tracebackhide__ = True
    for rank in range(nproc):
        session.stack_file(rank).unlink(missing_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=session.folder) as scratch:
            returned = local.launch(
                _call_guarded,
                (guard.Guard.create(Path(scratch), direct=[session.folder]), fn, session, *args),
                nproc=nproc,
                device_type="cpu",
                timeout=timedelta(seconds=session.step_limit),
                logs=session.folder,
            )
    except RankFailure as error:
        if isinstance(error.raised, BadInput):
            raise error.raised from None
        message, ranks = str(error), error.ranks
    else:
        return [pickle.loads(rank.pickled) for rank in returned]
    for rank in range(nproc):
        path = session.stack_file(rank)
        if dump := path.exists() and path.read_text(errors="replace"):
            ranks = [rank]
            message = (
                f"rank {rank} hung, or needed over {session.step_limit:g} s to set up or to take a "
                f"step. If it is only slow, raise the timeout. It was at:\n\n{_main_stack(dump)}"
            )
            break
    if nproc == 1:
        message, ranks = "one process, with the plain model, " + message.removeprefix("rank 0 "), []
    message = without_our_frames(message)
    if re.match(r".*(CUDA|NVIDIA)", message):
        message += (
            "\n\nverify runs on the CPU, and hides the GPUs from your code. Use device 'cpu'."
        )
    raise RankFailure(message, ranks)


def _call_guarded(files: guard.Guard, fn: Callable[..., Result], *args: Any) -> Result:
    files.enter(int(os.environ["RANK"]))
    return fn(*args)


def _main_stack(dump: str) -> str:
    """faulthandler lists the main thread last, and its innermost frame first."""
    frames = re.findall(r"(?m)^  File .*", dump.rpartition("\n\n")[2])
    own = takewhile(lambda frame: rank_side.__file__ not in frame, frames)
    return "\n".join(reversed(list(own)))

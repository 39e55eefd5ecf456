"""Running the functions that `everyrank.verify` was given, and saying which side failed."""

import pickle
import random
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from everyrank.errors import BadInput, RankFailure
from everyrank.launch import local
from everyrank.tools.guard import Guard
from everyrank.tools.job import Job
from everyrank.tools.recording.arithmetic import Mode
from everyrank.tools.recording.recorder import with_plain_prefixes
from everyrank.tools.recording.sketches import Sketches
from everyrank.tools.recording.traces import Trace, assemble
from everyrank.tools.recording.watching import Watch
from everyrank.tools.verify import memory
from everyrank.tools.verify.batches import own_copy
from everyrank.tools.watchdog import Watchdog

Result = TypeVar("Result")
Step = Callable[[Any, Any, Any], object]


@dataclass(frozen=True)
class TrainingSpec:
    """The user's arguments, which reach the children in a file."""

    model: nn.Module | Callable[[], nn.Module]
    loss: Callable[[Any, Any], Tensor]
    parallelize: Callable[[Any], object]
    optimizer: Callable[[Any], Any] | None
    step: Step | None
    reference_step: Step | None
    batches: list[Any]
    #: For each step, each rank's local batch.
    parts: list[list[Any]]
    seed: int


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

    #: It holds the :class:`TrainingSpec`.
    spec_file: Path
    timeout: float
    nproc: int
    free_memory: int
    ignore: Sequence[str]
    batch_is_cut: bool

    def ranks(self, mode: Mode) -> list[Trace]:
        return assemble(self._run(self.nproc, partial(_train, self, mode, True)))

    def reference(self, mode: Mode) -> Trace:
        return assemble(self._run(1, partial(_train, self, mode, False)))[0]

    def gradients_of_parts(self, mode: Mode, step: int) -> list[Sketches]:
        return self._run(1, partial(_gradients_of_parts, self, mode, step))[0]

    def _run(self, nproc: int, work: Callable[[Watchdog], Result]) -> list[Result]:
        __tracebackhide__ = True
        # Long enough for a rank that only waits to time out first, and the other to be named.
        step_limit = 2 * self.timeout + 2
        with tempfile.TemporaryDirectory(dir=self.spec_file.parent) as name:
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


def _build(functions: Functions, spec: TrainingSpec, dtype: torch.dtype | None) -> nn.Module:
    random.seed(spec.seed)
    np.random.seed(spec.seed % 2**32)
    torch.manual_seed(spec.seed)
    with memory.building_within(functions.nproc, functions.free_memory):
        model = spec.model if isinstance(spec.model, nn.Module) else spec.model()
    if not isinstance(model, nn.Module):
        raise BadInput(f"model() must return an nn.Module, not {type(model).__name__}.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise BadInput("model() must return real weights on the CPU, not on the meta device.")
    memory.require_room_for(model, functions.nproc, functions.free_memory)
    if dtype is None:
        return model
    return model.double() if dtype == torch.float64 else model.float()


def _parallelized(spec: TrainingSpec, model: nn.Module) -> nn.Module:
    names = {module: name for name, module in model.named_modules()}
    result = spec.parallelize(model)
    if result is None:
        return model
    wanted = "parallelize(model) must return the whole model or None"
    if not isinstance(result, nn.Module):
        raise BadInput(f"{wanted}, not a {type(result).__name__}.")
    if names.get(result) and spec.step is None:  # a step of the user's may run a pipeline stage
        raise BadInput(f"{wanted}, not model.{names[result]}.")
    return result


def _loss(spec: TrainingSpec, model: nn.Module, batch: Any) -> Tensor:
    loss = spec.loss(model, batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise BadInput(f"loss(model, batch) must return a tensor with one value, not {found}.")
    return loss


def _plain_step(spec: TrainingSpec, model: nn.Module, optimizer: Any, batch: Any) -> None:
    model.zero_grad()
    _loss(spec, model, batch).backward()
    for each in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        if not hasattr(each, "step"):
            raise BadInput(f"optimizer(model) must return an optimizer, not {type(each).__name__}.")
        each.step()


class _Training:
    """One run of the user's functions, watched, in a child process."""

    def __init__(
        self, functions: Functions, mode: Mode, parallel: bool, watchdog: Watchdog
    ) -> None:
        """One process has a group too, of size 1, so that a loss which all-reduces works."""
        self.mode, self.parallel, self.watchdog = mode, parallel, watchdog
        dist.init_process_group("gloo", timeout=timedelta(seconds=functions.timeout))
        self.watch = Watch(mode, functions.ignore)  # first, since unpickling looks up what it wraps
        watchdog.note_progress()
        with functions.spec_file.open("rb") as file:
            self.spec: TrainingSpec = pickle.load(file)
        self.model = _build(functions, self.spec, mode.dtype)

    @contextmanager
    def set_up(self) -> Iterator[None]:
        with self.watch.running():
            self._prepare()
            yield
        self.watchdog.note_progress()
        dist.barrier()
        dist.destroy_process_group()

    def _prepare(self) -> None:
        plain = {module: f"{name}." if name else "" for name, module in self.model.named_modules()}
        for module in plain:
            self.watch.activity.module_index(module)
        if self.parallel:
            self.model = _parallelized(self.spec, self.model)
        if self.spec.optimizer:
            self.optimizer = self.spec.optimizer(self.model)
        else:
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self.watch.recorder.attach(list(with_plain_prefixes(self.model, "", plain, set())), {})
        self.watch.recorder.record_start(with_buffers=True)

    @contextmanager
    def stepping(self, batch: Any) -> Iterator[Any]:
        """Around one step. It yields the batch in this run's dtype."""
        self.watchdog.note_progress()
        self.watch.operators.note_other_generators()
        self.watch.activity.in_step = True
        yield own_copy(batch, self.mode.dtype)
        self.watch.activity.in_step = False
        self.watch.operators.note_other_generators()

    def run(self, steps: int | None = None) -> Trace:
        spec = self.spec
        step = (spec.step if self.parallel else spec.reference_step) or partial(_plain_step, spec)
        rank = dist.get_rank()
        batches = [parts[rank] for parts in spec.parts] if self.parallel else spec.batches
        for batch in batches[:steps]:
            with self.stepping(batch) as converted:
                step(self.model, self.optimizer, converted)
                self.watch.recorder.close_step()
        return self.watch.trace


def _train(functions: Functions, mode: Mode, parallel: bool, watchdog: Watchdog) -> Trace:
    training = _Training(functions, mode, parallel, watchdog)
    with training.set_up():
        return training.run()


def _gradients_of_parts(
    functions: Functions, mode: Mode, step: int, watchdog: Watchdog
) -> list[Sketches]:
    """The gradient that one process finds in that step for each local batch alone."""
    training = _Training(functions, mode, parallel=False, watchdog=watchdog)
    found = []
    with training.set_up():
        training.run(step - 1)
        for part in training.spec.parts[step - 1]:
            with training.stepping(part) as converted:
                loss = _loss(training.spec, training.model, converted)
                found.append(training.watch.recorder.gradients_of(loss))
    return found

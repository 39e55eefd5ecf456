"""What runs in the child processes of `everyrank.verify`: the user's functions, watched."""

import faulthandler
import os
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from everyrank.errors import BadInput
from everyrank.tools.verify import memory
from everyrank.tools.verify.arithmetic import Mode
from everyrank.tools.verify.batches import own_copy
from everyrank.tools.verify.recorder import walk
from everyrank.tools.verify.sketches import Sketches
from everyrank.tools.verify.traces import Trace
from everyrank.tools.verify.watching import Watch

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
    #: For each step, each rank's part of the batch.
    parts: list[list[Any]]
    seed: int


@dataclass(frozen=True)
class Session:
    timeout: float
    folder: Path
    nproc: int
    free_memory: int
    ignore: Sequence[str]

    @property
    def job_file(self) -> Path:
        return self.folder / "job.pickle"

    @property
    def step_limit(self) -> float:
        """Long enough for a rank that only waits to time out first, and the other to be named."""
        return 2 * self.timeout + 2

    def stack_file(self, rank: int) -> Path:
        return self.folder / f"stack{rank}.txt"


@contextmanager
def _limited(session: Session) -> Iterator[None]:
    """End the process if it hangs where no collective's timeout would notice."""
    with session.stack_file(int(os.environ["RANK"])).open("w") as file:
        faulthandler.dump_traceback_later(session.step_limit, exit=True, file=file)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def _build(session: Session, job: TrainingSpec, dtype: torch.dtype | None) -> nn.Module:
    random.seed(job.seed)
    np.random.seed(job.seed % 2**32)
    torch.manual_seed(job.seed)
    with memory.building_within(session.nproc, session.free_memory):
        model = job.model if isinstance(job.model, nn.Module) else job.model()
    if not isinstance(model, nn.Module):
        raise BadInput(f"model() must return an nn.Module, not {type(model).__name__}.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise BadInput("model() must return real weights on the CPU, not on the meta device.")
    memory.require_room_for(model, session.nproc, session.free_memory)
    return {torch.float64: model.double, torch.float32: model.float, None: lambda: model}[dtype]()


def _parallelized(job: TrainingSpec, model: nn.Module) -> nn.Module:
    names = {module: name for name, module in model.named_modules()}
    result = job.parallelize(model)
    if result is None:
        return model
    wanted = "parallelize(model) must return the whole model or None"
    if not isinstance(result, nn.Module):
        raise BadInput(f"{wanted}, not a {type(result).__name__}.")
    if names.get(result) and job.step is None:  # a step of the user's may run a pipeline stage
        raise BadInput(f"{wanted}, not model.{names[result]}.")
    return result


def _loss(job: TrainingSpec, model: nn.Module, batch: Any) -> Tensor:
    loss = job.loss(model, batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise BadInput(f"loss(model, batch) must return a tensor with one value, not {found}.")
    return loss


def _plain_step(job: TrainingSpec, model: nn.Module, optimizer: Any, batch: Any) -> None:
    model.zero_grad()
    _loss(job, model, batch).backward()
    for each in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        if not hasattr(each, "step"):
            raise BadInput(f"optimizer(model) must return an optimizer, not {type(each).__name__}.")
        each.step()


class _Training:
    def __init__(self, session: Session, mode: Mode, parallel: bool) -> None:
        self.session, self.mode, self.parallel = session, mode, parallel
        self.watch = Watch(mode, session.ignore)

    @contextmanager
    def set_up(self) -> Iterator[None]:
        """One process has a group too, of size 1, so that a loss which all-reduces works."""
        dist.init_process_group("gloo", timeout=timedelta(seconds=self.session.timeout))
        with ExitStack() as running:
            # First, since unpickling looks up the functions that it wraps.
            running.enter_context(self.watch.loop.watching())
            with _limited(self.session):
                with self.session.job_file.open("rb") as file:
                    self.job: TrainingSpec = pickle.load(file)
                self.model = _build(self.session, self.job, self.mode.dtype)
                running.enter_context(self.watch.running())
                self._prepare()
            yield
        dist.barrier()
        dist.destroy_process_group()

    def _prepare(self) -> None:
        plain = {module: f"{name}." if name else "" for name, module in self.model.named_modules()}
        for module in plain:
            self.watch.activity.number(module)
        if self.parallel:
            self.model = _parallelized(self.job, self.model)
        if self.job.optimizer:
            self.optimizer = self.job.optimizer(self.model)
        else:
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self.watch.recorder.attach(list(walk(self.model, "", plain, set())))
        self.watch.recorder.record_start(with_buffers=True)

    @contextmanager
    def stepping(self, batch: Any) -> Iterator[Any]:
        """It gives the batch in this run's type."""
        with _limited(self.session):
            self.watch.operators.note_other_generators()
            self.watch.activity.in_step = True
            yield own_copy(batch, self.mode.dtype)
            self.watch.activity.in_step = False
            self.watch.operators.note_other_generators()

    def run(self, steps: int | None = None) -> Trace:
        job = self.job
        step = (job.step if self.parallel else job.reference_step) or partial(_plain_step, job)
        batches = [parts[dist.get_rank()] for parts in job.parts] if self.parallel else job.batches
        for batch in batches[:steps]:
            with self.stepping(batch) as converted:
                step(self.model, self.optimizer, converted)
                self.watch.recorder.close_step()
        return self.watch.trace


def train(session: Session, mode: Mode, parallel: bool) -> Trace:
    training = _Training(session, mode, parallel)
    with training.set_up():
        return training.run()


def gradients_of_parts(session: Session, mode: Mode, step: int) -> list[Sketches]:
    """The gradient that one process finds in that step for each rank's part alone."""
    training = _Training(session, mode, parallel=False)
    found = []
    with training.set_up():
        training.run(step - 1)
        for part in training.job.parts[step - 1]:
            with training.stepping(part) as converted:
                loss = _loss(training.job, training.model, converted)
                found.append(training.watch.recorder.gradients_of(loss))
    return found

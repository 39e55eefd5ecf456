"""What runs in the child processes of `everyrank.verify`: the user's functions, watched."""

import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
from everyrank.tools.recording.arithmetic import Mode
from everyrank.tools.recording.recorder import with_plain_prefixes
from everyrank.tools.recording.sketches import Sketches
from everyrank.tools.recording.traces import Trace
from everyrank.tools.recording.watching import Watch
from everyrank.tools.verify import memory
from everyrank.tools.verify.batches import own_copy
from everyrank.tools.watchdog import Watchdog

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


@dataclass(frozen=True)
class Settings:
    #: It holds the :class:`TrainingSpec`.
    spec_file: Path
    timeout: float
    nproc: int
    free_memory: int
    ignore: Sequence[str]


def _build(settings: Settings, spec: TrainingSpec, dtype: torch.dtype | None) -> nn.Module:
    random.seed(spec.seed)
    np.random.seed(spec.seed % 2**32)
    torch.manual_seed(spec.seed)
    with memory.building_within(settings.nproc, settings.free_memory):
        model = spec.model if isinstance(spec.model, nn.Module) else spec.model()
    if not isinstance(model, nn.Module):
        raise BadInput(f"model() must return an nn.Module, not {type(model).__name__}.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise BadInput("model() must return real weights on the CPU, not on the meta device.")
    memory.require_room_for(model, settings.nproc, settings.free_memory)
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
    def __init__(self, settings: Settings, mode: Mode, parallel: bool, watchdog: Watchdog) -> None:
        """One process has a group too, of size 1, so that a loss which all-reduces works."""
        self.mode, self.parallel, self.watchdog = mode, parallel, watchdog
        dist.init_process_group("gloo", timeout=timedelta(seconds=settings.timeout))
        self.watch = Watch(mode, settings.ignore)  # first, since unpickling looks up what it wraps
        watchdog.note_progress()
        with settings.spec_file.open("rb") as file:
            self.spec: TrainingSpec = pickle.load(file)
        self.model = _build(settings, self.spec, mode.dtype)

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


def train(settings: Settings, mode: Mode, parallel: bool, watchdog: Watchdog) -> Trace:
    training = _Training(settings, mode, parallel, watchdog)
    with training.set_up():
        return training.run()


def gradients_of_parts(
    settings: Settings, mode: Mode, step: int, watchdog: Watchdog
) -> list[Sketches]:
    """The gradient that one process finds in that step for each local batch alone."""
    training = _Training(settings, mode, parallel=False, watchdog=watchdog)
    found = []
    with training.set_up():
        training.run(step - 1)
        for part in training.spec.parts[step - 1]:
            with training.stepping(part) as converted:
                loss = _loss(training.spec, training.model, converted)
                found.append(training.watch.recorder.gradients_of(loss))
    return found

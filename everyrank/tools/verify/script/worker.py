"""What runs in each rank of `everyrank verify`: the script itself, watched."""

import multiprocessing
import os
import runpy
import sys
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from everyrank.errors import BadInput
from everyrank.tools.guard import Guard
from everyrank.tools.verify.activity import wrap
from everyrank.tools.verify.arithmetic import Mode
from everyrank.tools.verify.invariants import PATIENCE
from everyrank.tools.verify.recorder import parameters_of
from everyrank.tools.verify.samples import training_epochs
from everyrank.tools.verify.script import models
from everyrank.tools.verify.script.feeding import Feeding
from everyrank.tools.verify.script.stopping import Stopper
from everyrank.tools.verify.traces import Trace
from everyrank.tools.verify.watching import Watch

#: A script that makes so many backward passes with no optimizer step is stopped.
MAX_PASSES = 512
#: An epoch of up to so many batches is seen to its end, if that takes no more than these seconds.
SHORT_EPOCH, EXTRA_SECONDS = 64, 30


@dataclass(frozen=True)
class Order:
    """One run of a script."""

    argv: Sequence[str]
    mode: Mode
    steps: int
    #: Whether to go past ``steps`` while that would settle a check.
    may_go_on: bool
    #: Whether an earlier run has shown that the script trains on a DataLoader.
    has_loader: bool
    ignore: Sequence[str]
    timeout: float
    #: For the ranks' logs, and the files through which they agree to stop.
    folder: Path
    guard: Guard


class _Steps:
    """Cuts a script's run into steps. One lasts until the forward pass that follows its update."""

    def __init__(self, order: Order, watch: Watch, feeding: Feeding, stopper: Stopper) -> None:
        self.order, self.watch, self.feeding, self.stopper = order, watch, feeding, stopper
        self.trace, self.recorder = watch.trace, watch.recorder
        self._updated: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._known: set[Tensor] = set()
        self._built: list[Any] = []
        self._passes = 0
        self._deadline: float | None = None
        self.recorder.on_step.append(self._on_step)
        self.recorder.on_gradients.insert(0, self._find_model)
        self.recorder.on_update.append(self._updated.add)
        watch.activity.on_backward.append(self._on_backward)

    def on_forward(self, module: nn.Module, _: Any) -> None:
        self._called.add(module)
        if not self.watch.activity.in_backward:
            self.close()

    def on_group(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if all(earlier() is not optimizer for earlier in self._built):
            self._built.append(weakref.ref(optimizer))
            self.trace.optimizers += 1
        self.watch.activity.in_loop |= not self.order.has_loader

    def on_epoch(self, original: Any, loader: Any) -> Any:
        self.watch.activity.in_loop |= bool(self._built)
        return original(loader)

    def close(self) -> None:
        if self._updated:
            self._updated.clear()
            self.recorder.close_step()

    def _on_backward(self, _: Any) -> None:
        self.stopper.note_progress()
        self._passes += 1
        if self._passes > MAX_PASSES:
            self.stopper.stop()

    def _on_step(self, optimizer: Optimizer) -> None:
        self._passes = 0
        if optimizer in self._updated:
            self.close()
        if not self._updated and self.trace.steps >= self.order.steps:
            self.stopper.vote(self.trace.steps, self.order.may_go_on and self._has_a_question())

    def _has_a_question(self) -> bool:
        self._deadline = self._deadline or time.monotonic() + EXTRA_SECONDS
        if self.trace.faults or time.monotonic() > self._deadline:
            return False
        epochs = training_epochs(self.trace.epochs)
        is_short = bool(epochs) and 0 < (epochs[0].length or 0) <= SHORT_EPOCH
        awaits_epoch = is_short and (
            len(epochs) < 2 or len(epochs[1].order) < min(8, len(epochs[0].order))
        )
        awaits_optimizer = (
            self.trace.passed_over & self.trace.optimized and self.trace.steps < PATIENCE
        )
        return self.trace.steps < 2 * SHORT_EPOCH and bool(awaits_epoch or awaits_optimizer)

    def _find_model(self, optimizer: Optimizer) -> None:
        """At the first step, and again if the script builds its model anew, as to resume."""
        if self._known.issuperset(parameters_of(optimizer)):
            return
        optimizers = [each for reference in self._built if (each := reference())]
        if self.trace.states and self._known.isdisjoint(parameters_of(optimizer)):
            optimizers = [
                each for each in optimizers if self._known.isdisjoint(parameters_of(each))
            ]
        self.recorder.attach(*models.find(optimizers, self._called))
        self._known |= {p for each in [optimizer, *optimizers] for p in parameters_of(each)}
        for prefix, module in self.recorder.modules:
            if module is self.feeding.first_layer:
                own = module.named_parameters(recurse=False)
                self.trace.first_layer = {prefix + name for name, _ in own}
        if not self.trace.states:
            # By now, a forward pass has changed such buffers as BatchNorm's.
            self.recorder.record_start(with_buffers=False)


def _refuse_to_spawn(*_: Any, **__: Any) -> NoReturn:
    raise BadInput(
        "the script starts its own processes with torch.multiprocessing. verify starts them, as "
        "torchrun does: let the script read RANK and WORLD_SIZE from its environment."
    )


def run(order: Order) -> Trace:
    # What a new interpreter would have, and a forked one has not.
    np.random.seed()
    multiprocessing.set_start_method(None, force=True)
    sys.argv = list(order.argv)
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    order.guard.enter(int(os.environ["RANK"]))

    watch = Watch(order.mode, order.ignore)
    feeding, stopper = Feeding(watch), Stopper(order.folder, watch.trace, order.timeout)
    steps = _Steps(order, watch, feeding, stopper)
    with (
        register_module_forward_pre_hook(steps.on_forward),
        watch.loop.watching(),
        watch.running(),
        feeding.watching(),
        wrap(Optimizer, "add_param_group", steps.on_group),
        wrap(torch.utils.data.DataLoader, "__iter__", steps.on_epoch),
        wrap(torch.multiprocessing, "spawn", _refuse_to_spawn),
    ):
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                stopper.finish(failed=True)
                raise
        steps.close()
    watch.trace.ended = True
    stopper.finish(failed=False)
    return watch.trace

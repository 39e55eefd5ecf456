"""Recording a script that knows nothing of us: where its steps end, and when to stop it."""

import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from everyrank.errors import BadInput
from everyrank.tools.recording import models
from everyrank.tools.recording.activity import wrap
from everyrank.tools.recording.arithmetic import Mode
from everyrank.tools.recording.inputs import Inputs
from everyrank.tools.recording.recorder import parameters_of
from everyrank.tools.recording.samples import training_epochs
from everyrank.tools.recording.traces import Trace
from everyrank.tools.recording.watching import Watch
from everyrank.tools.watchdog import Watchdog

#: A script that makes so many backward passes with no optimizer step is stopped.
MAX_PASSES = 512
#: After so many steps, an optimizer that has not stepped is taken never to.
MAX_IDLE_STEPS = 20
#: An epoch of up to so many batches is seen to its end, if that takes no more than these seconds.
SHORT_EPOCH, EXTRA_SECONDS = 64, 30


@dataclass(frozen=True)
class Recording:
    """How to record one run of a script. Give :meth:`observe` to the job that runs it."""

    #: The ranks are stopped after so many optimizer steps.
    steps: int
    mode: Mode = field(default_factory=Mode)
    ignore: Sequence[str] = ()
    #: Whether to go past ``steps`` while that would settle a check.
    may_go_on: bool = False
    #: Whether an earlier run has shown that the script trains on a DataLoader.
    has_loader: bool = False

    @contextmanager
    def observe(self, watchdog: Watchdog) -> Iterator[Trace]:
        watch = Watch(self.mode, self.ignore)
        inputs = Inputs(watch)
        steps = _Steps(self, watch, inputs, watchdog)
        register_module_forward_pre_hook(steps.on_forward)
        with watch.running():
            inputs.install()
            wrap(Optimizer, "add_param_group", steps.on_param_group)
            wrap(torch.multiprocessing, "spawn", _refuse_to_spawn)
            yield watch.trace
            steps.close()
        watch.trace.ended = True


class _Steps:
    """Cuts a script's run into steps. One lasts until the forward pass that follows its update."""

    def __init__(
        self, recording: Recording, watch: Watch, inputs: Inputs, watchdog: Watchdog
    ) -> None:
        self.recording, self.inputs, self.watchdog = recording, inputs, watchdog
        self.trace, self.recorder, self.activity = watch.trace, watch.recorder, watch.activity
        self._updated: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._known: set[Tensor] = set()
        self._passes = 0
        self._deadline: float | None = None
        self.recorder.on_step.append(self._on_step)
        self.recorder.on_gradients.insert(0, self._find_model)
        self.recorder.on_update.append(self._updated.add)
        self.activity.on_backward.append(self._on_backward)

    def on_forward(self, module: nn.Module, _: Any) -> None:
        self._called.add(module)
        if not self.activity.in_backward:
            self.close()

    def on_param_group(self, original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self.trace.built_optimizer = True
        self.activity.in_loop |= not self.recording.has_loader

    def close(self) -> None:
        if self._updated:
            self._updated.clear()
            self.recorder.close_step()

    def _on_backward(self, _: Any) -> None:
        self.watchdog.note_progress()
        self._passes += 1
        if self._passes > MAX_PASSES:
            self.watchdog.stop()

    def _on_step(self, optimizer: Optimizer) -> None:
        self._passes = 0
        if optimizer in self._updated:
            self.close()
        if not self._updated and self.trace.steps >= self.recording.steps:
            go_on = self.recording.may_go_on and self._needs_more_steps()
            self.watchdog.vote(self.trace.steps, go_on)

    def _needs_more_steps(self) -> bool:
        """To see a second epoch's order, or whether an idle optimizer ever steps."""
        self._deadline = self._deadline or time.monotonic() + EXTRA_SECONDS
        if self.trace.faults or time.monotonic() > self._deadline:
            return False
        epochs = training_epochs(self.trace.epochs)
        is_short = bool(epochs) and 0 < (epochs[0].length or 0) <= SHORT_EPOCH
        awaits_epoch = is_short and (
            len(epochs) < 2 or len(epochs[1].order) < min(8, len(epochs[0].order))
        )
        idle = self.trace.never_stepped & self.trace.optimized
        awaits_optimizer = bool(idle) and self.trace.steps < MAX_IDLE_STEPS
        return self.trace.steps < 2 * SHORT_EPOCH and (awaits_epoch or awaits_optimizer)

    def _find_model(self, optimizer: Optimizer) -> None:
        """At the first step, and again if the script builds its model anew, as to resume."""
        if self._known.issuperset(parameters_of(optimizer)):
            return
        optimizers = list(self.activity.optimizers)
        if self.trace.states and self._known.isdisjoint(parameters_of(optimizer)):
            optimizers = [
                each for each in optimizers if self._known.isdisjoint(parameters_of(each))
            ]
        self.recorder.attach(*models.find(optimizers, self._called))
        self._known |= {p for each in [optimizer, *optimizers] for p in parameters_of(each)}
        for prefix, module in self.recorder.modules:
            if module is self.inputs.first_layer:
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

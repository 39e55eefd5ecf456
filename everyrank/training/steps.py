"""What happens between two steps of a trainer: logging, checkpoints and stopping."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from everyrank.launch.server import STOP_SIGNALS, on_stop_signals
from everyrank.runtime.run import Run
from everyrank.training.checkpoints import Checkpoints
from everyrank.training.config import Config
from everyrank.training.progress import Progress
from everyrank.training.transfers import Marker, Readback, local_shard, to_device

#: Every rank calls it with each new checkpoint's folder and that step's line of the log.
OnCheckpoint = Callable[[Path, dict[str, float]], None]


def model_tensors(
    model: nn.Module, only_trainable: bool, buffers: bool = True
) -> dict[str, Tensor]:
    """The model's part of a checkpoint. A tied weight is there once, under its first name."""
    tensors, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_buffer = not isinstance(tensor, nn.Parameter) and not hasattr(tensor, "to_local")
        wanted = tensor.requires_grad if only_trainable else buffers or not is_buffer
        if wanted and id(tensor) not in seen:
            tensors[f"model.{name}"] = tensor.detach()
        seen.add(id(tensor))
    return tensors


@dataclass(frozen=True)
class _PendingStep:
    """A step whose numbers have not been read yet."""

    step: int
    #: Its line of the log. ``readback`` will have the values of the tensors in it.
    line: dict[str, Any]
    began: Marker
    readback: Readback
    all_reduce: Any


class StepLoop:
    """The steps that are left to do. On every rank::

        steps = StepLoop(run, config, checkpoints, model, optimizer, scaler)  # loads a checkpoint
        for step in steps:                                                    # counts from 1
            loss = ...
            steps.finish(loss)

    ``model`` is the plain or the sharded model, not DDP's wrapper. A checkpoint holds no learning
    rate and no random state, so derive both from the step's number. A rank that trains nothing
    passes ``None`` for the model and the optimizer. Rank 0 must have both. With
    ``only_trainable``, as for LoRA, a checkpoint leaves out frozen weights and buffers.
    """

    def __init__(
        self,
        run: Run,
        config: Config,
        checkpoints: Checkpoints,
        model: nn.Module | None,
        optimizer: torch.optim.Optimizer | None,
        scaler: torch.amp.GradScaler,
        on_checkpoint: OnCheckpoint | None = None,
        only_trainable: bool = False,
    ) -> None:
        self.run, self.config, self.checkpoints, self.device = run, config, checkpoints, run.device
        self.model, self.optimizer, self.scaler = model, optimizer, scaler
        self.on_checkpoint, self.only_trainable = on_checkpoint, only_trainable
        self.step = checkpoints.step
        self._signals = [0.0] * len(STOP_SIGNALS)
        self._stop: signal.Signals | None = None
        self._pending: _PendingStep | None = None
        self._progress: Progress | None = None
        self._best_weights: dict[str, Tensor] | None = None
        self._create_optimizer_state()
        if self.step and (state := checkpoints.load(self._tensors(buffers=True))):
            scaler.load_state_dict(state)

    def _create_optimizer_state(self) -> None:
        """A checkpoint loads into tensors that exist, and an optimizer makes its own lazily."""
        if self.optimizer is None:
            return
        rates = [group["lr"] for group in self.optimizer.param_groups]
        for group in self.optimizer.param_groups:
            group["lr"] = 0.0
            for parameter in group["params"]:
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        for state in self.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def _tensors(self, buffers: bool) -> dict[str, Tensor]:
        """What a checkpoint holds."""
        if self.model is None or self.optimizer is None:
            return {}
        tensors = model_tensors(self.model, self.only_trainable, buffers)
        for name, parameter in self.model.named_parameters():
            for slot, tensor in self.optimizer.state.get(parameter, {}).items():
                tensors[f"optimizer.{name}.{slot}"] = tensor
        return tensors

    def __iter__(self) -> Iterator[int]:
        with ExitStack() as cleanup:
            cleanup.enter_context(on_stop_signals(self._note_signal))
            if dist.get_rank() == 0:
                self._progress = cleanup.enter_context(Progress(self.run, self.config, self.step))
            self._finished = Marker(self.device)
            for self.step in range(self.step + 1, self.run.steps + 1):  # noqa: B020
                yield self.step

    def _note_signal(self, number: int, _: object) -> None:
        self._signals[STOP_SIGNALS.index(number)] = 1.0

    @property
    def evaluates(self) -> bool:
        """Whether ``--eval-every`` asks for it now. The last step is left to the trainer."""
        every = self.config.eval_every
        return bool(every) and self.step % every == 0 and self.step < self.run.steps

    @property
    def saves(self) -> bool:
        """Whether ``--checkpoint-every``, or the end of the run, asks for a checkpoint now."""
        return self.step % self.config.checkpoint_every == 0 or self.step == self.run.steps

    def restore_best(self) -> int:
        """After the last step, put the best step's weights in the model. Returns that step."""
        best = self.checkpoints.best or self.step
        if best != self.step and self.model is not None:
            tensors = model_tensors(self.model, self.only_trainable)
            if self._best_weights is None:
                self.checkpoints.load(tensors, best)
            for name, shard in (self._best_weights or {}).items():
                local_shard(tensors[name]).copy_(shard)
        return best

    def finish(
        self, loss: Tensor, score: Callable[[], float] | None = None, **numbers: float | Tensor
    ) -> None:
        """Log the mean of the ranks' ``loss``, save if it is time, and stop after a signal.

        Pass tensors as they are. They are read one step later, when the GPU has the next step's
        work in its queue, so it never runs dry. Only a checkpoint or an evaluation waits for it.

        ``score`` returns the held-out loss, the same on every rank. The step with the lowest is
        saved, and stays for :meth:`restore_best`. Its time does not count as the step's.
        """
        self._log_pending_step()
        line = {"loss": loss, **numbers}
        if self.optimizer:
            line["lr"] = self.optimizer.param_groups[0]["lr"]
        self._start_reading(line)
        val_loss = None
        if score:
            line["val_loss"] = val_loss = score()
            self._finished = Marker(self.device)
            val_loss = val_loss if math.isfinite(val_loss) else None
        is_best = val_loss is not None and self.checkpoints.would_be_best(val_loss)
        if self.saves or is_best or self._stop:
            logged = self._log_pending_step(sync=True)
            self._save(val_loss)
            if is_best and self.config.synced_out and self.model is not None:
                # Until the next start, no node has all of this checkpoint to load it from.
                tensors = model_tensors(self.model, self.only_trainable).items()
                self._best_weights = {
                    name: local_shard(t).to("cpu", copy=True) for name, t in tensors
                }
            if self.on_checkpoint:
                folder = self.checkpoints.root / f"step-{self.step}"
                self.on_checkpoint(folder, {"step": self.step, **logged})
            if self._stop:
                raise self.checkpoints.stop(f"stopped by {self._stop.name}.", 128 + self._stop)
        elif self.evaluates:
            self._log_pending_step()

    def _start_reading(self, line: dict[str, Any]) -> None:
        # The ranks add up their losses, and their signals too, so that all stop at the same step.
        sums = to_device(torch.tensor([0.0, *self._signals]), self.device)
        sums[0] = line["loss"]
        all_reduce = dist.all_reduce(sums, async_op=True)
        if sums.is_cuda:
            all_reduce.wait()  # under NCCL the stream waits, and the host goes on
        tensors = {name: value for name, value in line.items() if isinstance(value, Tensor)}
        readback = Readback(tensors | {"loss": sums}, self.device)
        self._pending = _PendingStep(self.step, line, self._finished, readback, all_reduce)
        self._finished = readback.marker

    def _log_pending_step(self, sync: bool = False) -> dict[str, float]:
        """Read the pending step's numbers, log them and return them."""
        if self._pending is None:
            return {}
        pending, self._pending = self._pending, None
        if self.device.type != "cuda":
            pending.all_reduce.wait()  # on a CPU, the readback holds the very tensor that it fills
        step, tensors = pending.step, pending.readback.wait()
        total, *signals = tensors["loss"].tolist()
        if not math.isfinite(total):
            raise self.checkpoints.stop(f"the loss is {total} at step {step}. Lower --lr.")
        self._stop = next(compress(STOP_SIGNALS, signals), None)
        numbers = pending.line | tensors | {"loss": total / dist.get_world_size()}
        line = {name: float(value) for name, value in numbers.items()}
        line["seconds"] = pending.readback.marker.seconds_since(pending.began)
        if self._progress is not None:
            try:
                self._progress.report(step, line)
                if sync:
                    self._progress.sync()
            except OSError as error:
                raise self.checkpoints.stop(f"could not log step {step}: {error}.") from None
        return line

    def _save(self, val_loss: float | None) -> None:
        # Under DDP, BatchNorm's statistics differ by rank, and rank 0's are those that count.
        tensors = self._tensors(buffers=dist.get_rank() == 0)
        non_finite = torch.zeros((), device=self.device)
        for tensor in map(local_shard, tensors.values()):
            non_finite += ~tensor.isfinite().all().to(self.device)
        dist.all_reduce(non_finite)
        if non_finite:  # the loss would show it only at the next step, too late for this checkpoint
            raise self.checkpoints.stop(
                f"the weights are not finite at step {self.step}. Lower --lr."
            )
        self.checkpoints.save(self.step, tensors, self.scaler.state_dict(), val_loss)

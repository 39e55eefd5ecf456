"""Watching the order of a training loop: scaling, clipping, clearing and the optimizer's state.

One process that runs the same loop makes the same mistakes, so no comparison would show these.
"""

from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from everyrank.tools.recording.activity import Activity, unobserved, wrap
from everyrank.tools.recording.recorder import Recorder, has_values
from everyrank.tools.recording.sketches import local_shard
from everyrank.tools.recording.traces import Cause

NOT_CLEARED = Cause(
    "the last step's gradient is still there", "Call zero_grad() once in every step."
)
CLIPS_SCALED = Cause(
    "clipping before unscaling",
    "The gradients still hold the loss scale, so they are clipped to a tiny part of what you "
    "meant. Call scaler.unscale_(optimizer) first.",
)
NEVER_UNSCALED = Cause(
    "the gradients are never unscaled", "Call scaler.step(optimizer), and not optimizer.step()."
)
CLIPS_EACH = Cause(
    "clipping each micro-batch",
    "That shrinks the earlier micro-batches again and again. Clip once, after the last backward "
    "pass. With Accelerate, do it only if accelerator.sync_gradients.",
)
LOST_STATE = Cause(
    "the optimizer lost its state",
    "It was built again, or a resume restored the weights alone. Save its state too, and load "
    "that into an optimizer whose state exists already, as set_state_dict() does.",
)


class Loop:
    def __init__(self, recorder: Recorder, activity: Activity) -> None:
        self.recorder, self.trace = recorder, recorder.trace
        #: The loss scale that the gradients still hold, and whether they were clipped with it.
        self._scale: float | None = None
        self._clipped_scaled = False
        #: A gradient that clipping has shrunk, its parameter, and whether more was added to it.
        self._clipped: tuple[Tensor, Tensor] | None = None
        self._added_to_clipped = False
        #: For each optimizer, one gradient of its last step, until that is seen cleared.
        self._stale: dict[Optimizer, tuple[str, Tensor, int]] = {}
        self._optimizer_state: dict[str, tuple[bool, float]] = {}
        activity.on_backward.append(self._before_backward)
        recorder.on_gradients.append(self._before_update)
        recorder.on_update.append(self._after_update)
        wrap(GradScaler, "__init__", self._make_scaler)
        wrap(GradScaler, "scale", self._scale_loss)
        wrap(GradScaler, "unscale_", self._unscale)
        # Accelerate calls the first, and clip_grad_norm_() the second.
        wrap(torch.nn.utils, "clip_grads_with_norm_", self._clip)
        wrap(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", self._clip)
        wrap(torch.autocast, "__init__", self._autocast)
        wrap(torch, "compile", self._compile)
        wrap(torch.utils.checkpoint, "check_backward_validity", self._checkpoint)
        torch.compiler.set_stance("force_eager")

    def _make_scaler(
        self, original: Any, scaler: GradScaler, device: str = "cuda", *args: Any, **kwargs: Any
    ) -> None:
        """With no GPU, a CUDA scaler would turn itself off, and its faults with it."""
        original(scaler, device if torch.cuda.is_available() else "cpu", *args, **kwargs)
        if device == "cuda" and scaler.is_enabled() and not torch.cuda.is_available():
            self.trace.notes.add("A CUDA GradScaler ran as a CPU one.")

    def _scale_loss(self, original: Any, scaler: GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            self._scale, self._clipped_scaled = scaler.get_scale(), False
        else:
            self.trace.notes.add("A GradScaler was disabled, so loss scaling went untested.")
        return original(scaler, outputs)

    def _unscale(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._scale = None
        original(*args, **kwargs)

    def _autocast(self, original: Any, context: Any, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("device_type", "dtype", "enabled"), args, strict=False)) | kwargs
        is_cuda = given.get("device_type") == "cuda" and given.get("enabled", True)
        if is_cuda and not torch.cuda.is_available():
            self.trace.notes.add("CUDA's autocast was off, as no GPU was used.")
        original(context, *args, **kwargs)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.trace.notes.add("torch.compile was off.")
        return original(*args, **kwargs)

    def _checkpoint(self, original: Any, inputs: Any) -> None:
        needed = any(isinstance(each, Tensor) and each.requires_grad for each in inputs)
        self.trace.checkpoint_cuts_graph |= not needed
        original(inputs)

    def _clip(
        self, original: Any, parameters: Any, max_norm: Any, total_norm: Tensor, foreach: Any = None
    ) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        original(parameters, max_norm, total_norm, foreach)
        with unobserved():
            if float(local_shard(total_norm)) > max_norm:
                # A limit that was multiplied by the scale is right too.
                self._clipped_scaled = self._scale is not None and max_norm < self._scale / 100
                self._clipped = next(((p.grad, p) for p in parameters if p.grad is not None), None)

    def _before_backward(self, _: Any) -> None:
        with unobserved():
            if self._clipped:
                gradient, parameter = self._clipped
                self._added_to_clipped = parameter.grad is gradient and has_values(gradient)
            for optimizer, (name, gradient, _passes) in list(self._stale.items()):
                if not self._is_still_there(name, gradient):
                    del self._stale[optimizer]

    def _is_still_there(self, name: str, gradient: Tensor) -> bool:
        parameter = self.recorder.parameters.get(name)
        return parameter is not None and parameter.grad is gradient and has_values(gradient)

    def _before_update(self, optimizer: Optimizer) -> None:
        add_fault, held = self.trace.add_fault, self.recorder.names_in(optimizer)
        if self._clipped_scaled:
            add_fault("the gradients are clipped while they hold the loss scale.", CLIPS_SCALED)
        elif self._scale not in (None, 1) and getattr(optimizer, "grad_scale", None) is None:
            add_fault("the optimizer receives gradients that hold the loss scale.", NEVER_UNSCALED)
        if self._added_to_clipped and self._clipped and self._clipped[1] in set(held.values()):
            add_fault("a backward pass adds to gradients that are clipped already.", CLIPS_EACH)
        if optimizer in self._stale:
            name, gradient, passes = self._stale.pop(optimizer)
            if self.trace.backward_passes > passes and self._is_still_there(name, gradient):
                add_fault(f"the gradient of {name} was not cleared.", NOT_CLEARED, name)
        for name, parameter in held.items():
            had_moments, count = self._optimizer_state.get(name, (False, 0))
            has_moments, count_now = _state_of(optimizer, parameter)
            if (had_moments and not has_moments) or count_now < count:
                add_fault(f"the optimizer's state for {name} starts again.", LOST_STATE, name)
                break

    def _after_update(self, optimizer: Optimizer) -> None:
        self._scale, self._clipped = None, None
        self._clipped_scaled = self._added_to_clipped = False
        held = self.recorder.names_in(optimizer)
        self._optimizer_state |= {name: _state_of(optimizer, p) for name, p in held.items()}
        # The smallest, since holding on to it keeps its memory.
        for name, parameter in sorted(held.items(), key=lambda item: item[1].numel()):
            if parameter.grad is not None and has_values(parameter.grad):
                self._stale[optimizer] = name, parameter.grad, self.trace.backward_passes
                break


def _state_of(optimizer: Optimizer, parameter: Tensor) -> tuple[bool, float]:
    """Whether the optimizer has moments for that parameter, and its count of steps."""
    state = optimizer.state.get(parameter, {})
    tensors = [local_shard(value) for value in state.values() if isinstance(value, Tensor)]
    moments = any(type(each) is Tensor and each.ndim > 0 and has_values(each) for each in tensors)
    return moments, float(state.get("step", 0))

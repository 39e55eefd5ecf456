"""`verify` itself: its arguments, and the refusal of those that cannot work."""

import inspect
import math
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from everyrank.errors import BadInput
from everyrank.tools.verify import memory, verdicts
from everyrank.tools.verify.batches import cut, own_copy, take
from everyrank.tools.verify.functions import Functions, TrainingSpec, save
from everyrank.tools.verify.report import Verification, VerificationFailed

MAX_RANKS = 64


def verify(
    model: nn.Module | Callable[[], nn.Module],
    loss: Callable[[Any, Any], Tensor],
    batches: Iterable[Any],
    parallelize: Callable[[Any], object],
    *,
    optimizer: Callable[[Any], Any] | None = None,
    step: Callable[[Any, Any, Any], object] | None = None,
    reference_step: Callable[[Any, Any, Any], object] | None = None,
    split: bool | Callable[[Any, int, int], Any] = True,
    nproc: int = 2,
    steps: int | None = None,
    seed: int = 0,
    ignore: Sequence[str] = (),
    tolerance: float = 1e-6,
    timeout: float = 60,
    check: bool = True,
) -> Verification:
    """Train your model on several CPU ranks and in one process, and compare them at every step.

    .. code-block:: python

       def loss(model, batch):
           return F.cross_entropy(model(batch["images"]), batch["labels"])

       print(everyrank.verify(resnet18, loss, loader, DistributedDataParallel))

    It runs your code as it is written, and checks what must be true of that. Then it runs it in
    float64, whatever your code casts to, and compares the initial weights and each step's
    gradients, updates and saved buffers. If the model uses BatchNorm, dropout, other random numbers
    or a balancing loss, it judges a run with those frozen. ``torch.compile`` is off. Your
    functions run in child processes, inside a process group, and your own objects stay as they
    are. So do your files: as under the command ``everyrank verify``, what your functions write goes
    to a scratch folder, and trackers are off in them. It needs no
    :func:`start` and no ``__main__`` guard.

    Under DDP with plain SGD, each rank takes 12 bytes of memory for a parameter, and twice that
    in float64. So with over 100 million parameters on all the ranks together, it keeps to float32.
    A model that does not fit the free memory is refused.

    :param model: a module on the CPU, or a function that builds one. Every process is given the
        same seed first: if your job seeds its ranks differently, do that in this function.
    :param loss: ``loss(model, batch)`` returns the loss. On a whole batch and the plain model, it
        defines what is right.
    :param batches: global batches, in a list or from a loader. Each is a tensor, or tuples, lists,
        dicts and dataclasses of them.
    :param parallelize: ``parallelize(model)`` runs on each rank. It returns the whole model, or
        changes it in place and returns ``None``. Shards must be DTensors.
    :param optimizer: ``optimizer(model)`` returns an optimizer, or a tuple of optimizers and
        schedulers to step in that order. The default is SGD with a learning rate of 0.001.
    :param step: ``step(model, optimizer, local_batch)`` is the ranks' training step. The default is
        the plain step: clear the gradients, call ``backward()`` on the loss, and step.
    :param reference_step: the same for one process, if it needs more than the plain step, such as
        clipping. One process never runs ``step``, or it would share that function's mistakes.
    :param split: ``True`` gives each rank an equal number of every tensor's rows. ``False`` gives
        each the whole batch, as tensor parallelism needs. Or pass ``split(batch, rank,
        world_size)``, which returns that rank's local batch.
    :param nproc: the number of ranks, from 2 to 64.
    :param steps: the number of batches to use, up to 100. The default is all of a list or tuple,
        and the first 3 of anything else.
    :param seed: the seed of torch, NumPy and ``random`` in each process.
    :param ignore: parameters and buffers that are meant to differ, as patterns like ``"*.count"``.
    :param tolerance: the largest difference that counts as equal, as a share of a tensor's norm.
        Where it keeps to float32, that is at least 1e-4.
    :param timeout: the seconds that a rank waits for the others. A step may take twice as long.
    :param check: with ``False``, a wrong result is returned like any other.
    :raises VerificationFailed: if the verdict is ``"wrong"``.
    :raises RankFailure: if your code raises or hangs. The message has the rank and the line.
    :raises BadInput: if the arguments cannot work, or a comparison would prove nothing.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line and the report
    _require_function("loss", loss, "model", "batch")
    _require_function("parallelize", parallelize, "model")
    if optimizer is not None:
        _require_function("optimizer", optimizer, "model")
    for name, function in (("step", step), ("reference_step", reference_step)):
        if function is not None:
            _require_function(name, function, "model", "optimizer", "batch")
    if not isinstance(split, bool):
        _require_function("split", split, "batch", "rank", "world_size")
    _require_number("nproc", nproc, int, 2, MAX_RANKS)
    _require_number("steps", 1 if steps is None else steps, int, 1, math.inf)
    _require_number("seed", seed, int, 0, 2**63)
    _require_number("tolerance", tolerance, int | float, 1e-15, 0.1)
    _require_number("timeout", timeout, int | float, 1, 86_400)
    patterns = (
        [ignore] if isinstance(ignore, str) or not isinstance(ignore, Iterable) else [*ignore]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise BadInput(f"ignore must be a list of names or patterns, not {ignore!r}.")
    free_memory = memory.available()
    if not isinstance(model, nn.Module):
        _require_function("model", model)
    elif devices := {p.device.type for p in model.parameters()} - {"cpu"}:
        raise BadInput(f"model must be on the CPU, not on {min(devices)}.")
    else:
        memory.require_room_for(model, nproc, free_memory)

    with torch.random.fork_rng(devices=[]):  # a loader that shuffles draws from the caller's state
        torch.default_generator.manual_seed(seed)
        global_batches = take(batches, steps)
    local_batch = cut if split is True else split or (lambda batch, *_: batch)
    parts = [
        [own_copy(local_batch(batch, rank, nproc)) for rank in range(nproc)]
        for batch in global_batches
    ]
    spec = TrainingSpec(
        model, loss, parallelize, optimizer, step, reference_step, global_batches, parts, seed
    )
    with tempfile.TemporaryDirectory(prefix="everyrank-") as folder:
        spec_file = Path(folder, "spec.pickle")
        save(spec, sys._getframe(1).f_globals.get("__name__", ""), spec_file)
        functions = Functions(spec_file, timeout, nproc, free_memory, patterns, split is True)
        report = verdicts.judge_functions(functions, tolerance)
    if check and not report:
        raise VerificationFailed(report)
    return report


def _require_function(name: str, function: Any, *arguments: str) -> None:
    wanted = f"{name} must be a function that can be called as {name}({', '.join(arguments)})"
    if not callable(function) or isinstance(function, nn.modules.loss._Loss):
        raise BadInput(f"{wanted}, not a {type(function).__name__}.")
    if isinstance(function, type) and issubclass(function, torch.optim.Optimizer):
        raise BadInput(f"{wanted}, such as lambda model: {function.__name__}(model.parameters()).")
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        raise BadInput(f"{wanted}: {error}.") from None
    except ValueError:  # a builtin has no signature
        pass


def _require_number(name: str, value: Any, kind: Any, least: float, most: float) -> None:
    if not isinstance(value, kind) or not least <= value <= most:
        noun = "a whole number" if kind is int else "a number"
        limit = f"from {least:g} " + (f"to {most:g}" if most < 2**63 else "up")
        raise BadInput(f"{name} must be {noun} {limit}, not {value!r}.")

"""The trainers' two optimizers and their schedule."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.adamw import adamw

from everyrank.training.config import Config
from everyrank.training.transfers import local_shard

_BETAS = (0.9, 0.95)


def learning_rate(config: Config, step: int) -> float:
    """For ``step``, counted from 1: a straight rise from 0, a plateau and a straight fall."""
    rise = step / max(1, config.warmup)
    fall = (config.steps - step + 1) / max(1, config.decay * config.steps)
    return config.lr * min(1, rise, fall)


def new_optimizer(
    config: Config, model: nn.Module, outer: Collection[nn.Parameter]
) -> torch.optim.Optimizer:
    """``--optimizer``. Muon leaves ``outer``, the first and last layers' weights, to AdamW."""
    groups: dict[tuple[bool, bool], list[Tensor]] = defaultdict(list)
    for p in model.parameters():
        is_matrix = p.dim() > 1
        groups[is_matrix, is_matrix and not any(p is other for other in outer)].append(p)
    param_groups = [
        {"params": params, "weight_decay": config.weight_decay if decays else 0.0, "muon": muon}
        for (decays, muon), params in groups.items()
    ]
    if config.optimizer == "muon":
        return Muon(param_groups, config.lr, config.momentum)
    return torch.optim.AdamW(param_groups, config.lr, _BETAS, fused=True)


class Muon(torch.optim.Optimizer):
    """Muon for the parameter groups marked ``"muon"``, and AdamW for the others.

    Muon (Jordan et al., 2024) steps along the nearest orthogonal matrix to the momentum. Its steps
    are scaled to the size of AdamW's, so one learning rate serves both. ``torch.optim.Muon`` takes
    no convolutions, and computes in bf16, which most CPUs only emulate.
    """

    # GradScaler would read on the host whether the gradients overflowed, and so wait for the GPU.
    # With this flag it sets `grad_scale` and `found_inf` on the optimizer and leaves the skipping
    # to `step`, as it does for PyTorch's fused optimizers. There is no public name for it.
    _step_supports_amp_scaling = True

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            (self._muon if group["muon"] else self._adamw)(params, group)

    def _slot(self, params: list[Tensor], name: str) -> list[Tensor]:
        for p in params:
            if name not in self.state[p]:
                scalar = name == "step"
                self.state[p][name] = (
                    torch.zeros((), device=p.device) if scalar else torch.zeros_like(p)
                )
        return [self.state[p][name] for p in params]

    def _adamw(self, params: list[Any], group: dict[str, Any]) -> None:
        adamw(
            params,
            [p.grad for p in params],
            self._slot(params, "exp_avg"),
            self._slot(params, "exp_avg_sq"),
            [],
            self._slot(params, "step"),
            fused=True,
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            amsgrad=False,
            beta1=_BETAS[0],
            beta2=_BETAS[1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, params: list[Any], group: dict[str, Any]) -> None:
        for p, momentum in zip(params, self._slot(params, "momentum"), strict=True):
            if (scale := getattr(self, "grad_scale", None)) is not None:  # not unscaled yet
                p.grad.div_(scale)
            with _undone_if(getattr(self, "found_inf", None), p, momentum):
                _muon_step(p, momentum, group)


@contextmanager
def _undone_if(found_inf: Tensor | None, *tensors: Tensor) -> Iterator[None]:
    """Put ``tensors`` back as they were if ``found_inf`` is not 0. The device decides that."""
    if found_inf is None:
        yield
        return
    shards = [local_shard(tensor) for tensor in tensors]
    copies = [shard.clone() for shard in shards]
    yield
    for shard, copy in zip(shards, copies, strict=True):
        torch.where(found_inf != 0, copy, shard, out=shard)


def _muon_step(p: Any, momentum: Tensor, group: dict[str, Any]) -> None:
    momentum.lerp_(p.grad, 1 - group["momentum"])
    direction = p.grad.lerp(momentum, group["momentum"])  # Nesterov's look ahead
    if isinstance(p, DTensor):  # every shard of the step depends on the whole matrix
        direction = direction.full_tensor()
    step = _orthogonal(direction.flatten(1)).reshape(p.shape)
    if isinstance(p, DTensor):
        step = distribute_tensor(step, p.device_mesh, p.placements, src_data_rank=None)
    size = 0.2 * max(len(p), p.numel() // len(p)) ** 0.5
    p.mul_(1 - group["lr"] * group["weight_decay"]).add_(step, alpha=-group["lr"] * size)


def _orthogonal(x: Tensor) -> Tensor:
    """Five Newton-Schulz iterations, which bring the singular values close to 1."""
    if x.shape[0] > x.shape[1]:
        return _orthogonal(x.T).T
    x = x / (x.norm() + 1e-12)
    if x.shape[1] < 4 * x.shape[0]:
        for _ in range(5):
            x = _factor(x @ x.T) @ x
        return x
    # The same for a wide matrix, in fewer operations: iterate on its small Gram matrix alone.
    gram = x @ x.T
    product = factor = _factor(gram)
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        product = factor @ product
    return product @ x


def _factor(gram: Tensor) -> Tensor:
    factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal().add_(3.4445)
    return factor

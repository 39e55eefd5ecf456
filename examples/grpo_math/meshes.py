"""Which ranks train and which generate, how each side splits the model, and how weights cross."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import models
from engine import Model
from everyrank.huggingface import sharding
from everyrank.training.transfers import local_shard

#: The families whose modules have the names below, so that tensor parallelism can split them.
SPLITTABLE = ("llama", "qwen2")
#: Split by output features (``ColwiseParallel``), and by input features (``RowwiseParallel``).
BY_OUTPUT = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
BY_INPUT = ("o_proj", "down_proj")


@dataclass(frozen=True)
class Layout:
    """The trainer has the first ranks, and the engines have the last. They may be the same."""

    fsdp: int
    trainer_tp: int
    dp: int
    rollout_tp: int
    split: bool

    @property
    def trainers(self) -> range:
        return range(self.fsdp * self.trainer_tp)

    @property
    def replicas(self) -> list[range]:
        """The ranks of each copy of the engine."""
        first, tp = len(self.trainers) if self.split else 0, self.rollout_tp
        return [range(first + i * tp, first + (i + 1) * tp) for i in range(self.dp)]


def split_dim(name: str) -> int | None:
    """The dimension along which tensor parallelism splits a parameter, if it does."""
    *_, module, kind = f".{name}".split(".")
    return 0 if module in BY_OUTPUT else 1 if module in BY_INPUT and kind == "weight" else None


def trainer_mesh(layout: Layout, device: torch.device, timeout: timedelta) -> DeviceMesh | None:
    """Every rank calls it. Those outside the mesh get ``None``, and so does a lone trainer."""
    if len(layout.trainers) == 1:
        return None
    ranks = torch.tensor(layout.trainers).view(layout.fsdp, layout.trainer_tp)
    mesh = DeviceMesh(device.type, ranks, mesh_dim_names=("fsdp", "tp"))
    if dist.get_rank() not in layout.trainers:
        return None
    for group in mesh.get_all_groups():
        group.set_timeout(timeout)  # they do not inherit it
    # On a mesh of two dimensions, DTensor advises merging the two collectives of a gradient's norm.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    return mesh


def load_shards(
    base: Model,
    dtype: torch.dtype,
    mesh: DeviceMesh | None,
    device: torch.device,
    requires_grad: bool = True,
    bf16: bool = False,
) -> nn.Module:
    """The model, with only this rank's shards in memory. The files are read a block at a time."""
    model = models.skeleton(base, dtype).requires_grad_(requires_grad)
    if mesh is not None:
        if mesh["tp"].size() > 1:
            _split_matrices(model, mesh["tp"])
        precision = MixedPrecisionPolicy()
        if bf16:
            precision = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        for unit in (*sharding.fsdp_units(model), model):
            # By default the root stays whole after a forward pass, and some have no backward pass.
            fully_shard(unit, mesh=mesh["fsdp"], mp_policy=precision, reshard_after_forward=True)
    sharding.allocate(model, device, device)
    sharding.fill(model, models.read_weights(base))
    return model


def _split_matrices(model: Any, mesh: DeviceMesh) -> None:
    def enter(_: nn.Module, inputs: tuple[Tensor, ...], mesh: DeviceMesh) -> Any:
        return DTensor.from_local(inputs[0], mesh, [Replicate()], run_check=False)

    def leave(_: nn.Module, output: DTensor, mesh: DeviceMesh) -> Any:
        return output.to_local().clone()  # FSDP warns of a module that returns a view

    tied = model.lm_head.weight is model.model.embed_tokens.weight
    for name, module in model.named_modules():
        if name.endswith(BY_OUTPUT + BY_INPUT):
            style = ColwiseParallel() if name.endswith(BY_OUTPUT) else RowwiseParallel()
            parallelize_module(module, mesh, style, src_data_rank=None)
        elif list(module.parameters(recurse=False)):
            # Replicate it on the same mesh: clipping and fused optimizers refuse a mix of meshes.
            distribute_module(module, mesh, None, enter, leave)
    if tied:
        model.lm_head.weight = model.model.embed_tokens.weight


def stream(
    policy: nn.Module | None,
    shapes: Mapping[str, torch.Size],
    layout: Layout,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[tuple[str, Tensor]]:
    """Each of the trainer's parameters, whole, on every rank. Each overwrites the one before."""
    largest = max(shape.numel() for shape in shapes.values())
    buffer = torch.empty(largest, dtype=dtype, device=device)
    parameters = dict(policy.named_parameters()) if policy else {}
    fsdp_rank, tp_rank = divmod(dist.get_rank(), layout.trainer_tp)
    for name, shape in shapes.items():
        whole = buffer[: shape.numel()].view(shape).zero_()
        tp_dim = split_dim(name)
        # A parameter that TP does not split is on every TP rank, and only the first sends it.
        if name in parameters and (tp_dim is not None or tp_rank == 0):
            tp_part = whole if tp_dim is None else whole.chunk(layout.trainer_tp, tp_dim)[tp_rank]
            shard = local_shard(parameters[name]).detach()
            first_row = fsdp_rank * math.ceil(len(tp_part) / layout.fsdp)
            tp_part[first_row : first_row + len(shard)] = shard
        dist.all_reduce(whole)  # each element comes from one rank, and is zero on the others
        yield name, whole

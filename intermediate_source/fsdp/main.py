"""
Sharding a model with FSDP
==========================

Under :doc:`DDP </intermediate/ddp/main>`, every rank holds the same weights, gradients and
optimizer state, so more GPUs never make room for a larger model. **Fully sharded data parallelism**
(FSDP) gives each rank one part of all three, its **shard**, and puts a layer together only while it
runs. The idea is also called ZeRO, and PyTorch's current form of it is FSDP2. Use it when the
training state does not fit on one GPU. If it fits, stay with DDP, which is simpler.

.. diagram:: fsdp

   Each of two ranks holds half of every layer. An all-gather gives both the whole of the layer
   that runs. A reduce-scatter then leaves each with the averaged gradient of its own half.

The short version
-----------------

In place of the DDP wrapper, call ``fully_shard`` on each layer and then on the whole model. The
loop does not change. ``autocast`` alone would still gather the weights in float32, so a
``MixedPrecisionPolicy`` gathers them in bfloat16, which is half the bytes. The shards stay in
float32. To save one file, gather the shards on rank 0.

.. short-version:: ddp

Step by step
------------

The rest of this page is the lesson's own program, ``main.py``, which explains the technique and
checks its result.

This page first builds ZeRO by hand, so that you can see what is stored and sent. If you only want
to use FSDP, go on to `Shard layer by layer with fully_shard`_.

.. fold:: Imports and flags
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint

import everyrank
from everyrank import max_difference, plots
from everyrank.compat import all_gather_single, reduce_scatter_single
from everyrank.data import TEXT_HELP, load_text
from everyrank.models import Llama, LlamaConfig

GLOBAL_BATCH, LENGTH, MAX_NORM = 96, 8, 0.25
run = everyrank.start(
    "fsdp",
    nproc=4,
    world_sizes=everyrank.divisors(GLOBAL_BATCH),
    steps=3,
    max_steps=100,  # rounding errors grow with every step
    data=TEXT_HELP,
    gpu_per_rank=True,
)
data = run.load(load_text)

# %%
# Count the bytes
# ---------------
#
# The `ZeRO paper <https://arxiv.org/abs/1910.02054>`_ names three **stages**. Stage 1 shards the
# optimizer state, stage 2 the gradients too, and stage 3 the weights as well. Stage 0 is DDP.
#
# With Adam in mixed precision, a parameter costs 16 bytes. In PyTorch, weights stay in float32, so
# that is 4 bytes of weight, 4 of gradient and 8 for Adam's two moments. The paper and DeepSpeed
# count 2 + 2 + 12: their weights and gradients have 16 bits, and the optimizer keeps a float32
# copy. The total is the same, but stages 1 and 2 save less in PyTorch. Activations come on top.


# Runs once
def formula(stage: int, parameters: float, world_size: int, costs: tuple[int, ...]) -> list[float]:
    """A rank's bytes of weights, gradients and optimizer state."""
    sharded = (stage >= 3, stage >= 2, stage >= 1)
    shards = [world_size if is_sharded else 1 for is_sharded in sharded]
    return [parameters * cost / count for cost, count in zip(costs, shards, strict=True)]


print("7.5 billion parameters on 64 GPUs, in GB on each:")
for stage in range(4):
    pytorch = sum(formula(stage, 7.5e9, world_size=64, costs=(4, 4, 8))) / 1e9
    paper = sum(formula(stage, 7.5e9, world_size=64, costs=(2, 2, 12))) / 1e9
    print(f"stage {stage}: {pytorch:5.1f} in PyTorch, {paper:5.1f} in the paper")

# %%
# To measure, count the memory behind the tensors and not their shapes: a slice keeps the whole
# tensor alive. FSDP's parameters are **DTensors**, which have the shape of the whole tensor and
# hold one rank's shard. ``to_local()`` gives that shard.
#
# .. fold:: Counting the bytes that a rank holds


def bytes_of(tensors: Iterable[Any]) -> int:
    storages = [(t.to_local() if isinstance(t, DTensor) else t).untyped_storage() for t in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def state_bytes(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[int]:
    optimized = optimizer.param_groups[0]["params"]
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    return [
        bytes_of([*model.parameters(), *optimized]),
        bytes_of(p.grad for p in optimized),
        bytes_of(state),
    ]


# %%
# One process to compare with
# ---------------------------
#
# The reference is :doc:`a small Llama </guides/transformer>` in float64, trained by SGD with
# momentum. So a parameter costs 8 bytes of weight, 8 of gradient and 8 of optimizer state. Training
# **clips** the gradient, which means scaling it down to a norm of at most ``MAX_NORM``. A gradient
# that is twice too large would be clipped to the right one, so compare the norms as well as the
# weights.
#
# Like most real models, this one has a **non-persistent buffer**: a tensor that it computes as it
# is built, and that is neither trained nor saved. Sharding can lose such a buffer, as you will see.


# Runs on every rank, and in the reference
class Model(Llama):
    positions: Tensor

    def __init__(self) -> None:
        super().__init__(LlamaConfig())
        self.register_buffer("positions", torch.arange(LENGTH), persistent=False)

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        return super().forward(tokens, self.positions)


def new_model() -> Llama:
    model = Model()
    torch.manual_seed(run.seed)
    model.reset_parameters()
    return model.to(run.device, torch.float64)


def new_optimizer(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.2, momentum=0.9)


def batches(steps: int) -> Tensor:  # [steps, this rank's samples, LENGTH + 1]
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return data.batches(steps, GLOBAL_BATCH, LENGTH, run.seed)[:, rank::world_size].to(run.device)


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    logits = model(batch[:, :-1])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def flat_weights(model: nn.Module) -> Tensor:
    return torch.cat([whole(parameter).flatten() for parameter in model.parameters()])


# %%
# This loop trains the reference now. Later it trains the sharded model, with no change.


# Runs on every rank, and in the reference
def train(model: nn.Module, steps: int) -> dict[str, Any]:
    optimizer, norms = new_optimizer(model.parameters()), []
    for batch in batches(steps):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        norms.append(whole(clip_grad_norm_(model.parameters(), MAX_NORM)))
        optimizer.step()
    return {"weights": flat_weights(model), "norms": norms, "bytes": state_bytes(model, optimizer)}


# Runs once
initial, reference = flat_weights(new_model()), train(new_model(), run.steps)
run.check("the weights moved", max_difference(reference["weights"], initial), at_least=1e-4)
run.check("clipping had work to do", reference["norms"][0] / MAX_NORM, at_least=1.1)

# %%
# The three stages by hand
# ------------------------
#
# An all-reduce is two :doc:`collectives </intermediate/collectives/main>` in a row. A
# **reduce-scatter** gives each rank the sum of one part, and an **all-gather** gives every rank all
# the parts. ZeRO puts the optimizer's step between the two.
#
# Say that a model has two weights, and two ranks have the gradients [1, 2] and [3, 6]. After the
# reduce-scatter and a division by 2, rank 0 has the first weight's mean gradient, 2, and rank 1 has
# the second's, 4. Each updates its own weight, so each needs the optimizer state of that weight
# alone. The all-gather then gives both ranks both new weights.
#
# Clipping is the one place where a shard is not enough. Shards with norms 3 and 4 make a gradient
# of norm 5, and both must shrink by the same factor. So add up the *squares* over the ranks.


# Runs on every rank
def clip(gradient: Tensor, sharded: bool) -> Tensor:
    square = gradient.square().sum()
    if sharded:
        dist.all_reduce(square)
    gradient *= (MAX_NORM / (square.sqrt() + 1e-6)).clamp(max=1)
    return square.sqrt().cpu()


# %%
# Lay all the weights end to end in one vector, padded so that it splits evenly, and give the
# optimizer only this rank's shard of it. Stage 3 frees the vector's memory between uses.


# Runs on every rank
def zero(stage: int) -> dict[str, Any]:
    rank, world_size, model = dist.get_rank(), dist.get_world_size(), new_model()
    parameters = list(model.parameters())
    padding = (0, -sum(p.numel() for p in parameters) % world_size)
    weights = F.pad(parameters_to_vector(parameters).detach(), padding)
    vector_to_parameters(weights, parameters)  # the model's parameters are now views of it
    shard = weights.chunk(world_size)[rank] if stage >= 1 else weights
    shard = shard.clone() if stage == 3 else shard
    optimizer, norms = new_optimizer([shard]), []

    def gather() -> None:
        if stage >= 1:
            weights.untyped_storage().resize_(weights.nbytes)
            all_gather_single(weights, shard)

    for batch in batches(run.steps):
        gather()
        gradients = torch.autograd.grad(loss_of(model, batch), parameters)
        gradient = F.pad(parameters_to_vector(gradients), padding) / world_size
        if stage == 3:
            weights.untyped_storage().resize_(0)
        if stage == 0:
            shard.grad = gradient
            dist.all_reduce(gradient)
        else:  # stage 1 keeps the whole gradient's memory, and the later stages let it go
            shard.grad = gradient.chunk(world_size)[rank] if stage == 1 else torch.empty_like(shard)
            reduce_scatter_single(shard.grad, gradient)
        del gradients, gradient
        norms.append(clip(shard.grad, sharded=stage >= 1))
        optimizer.step()
    measured = state_bytes(model, optimizer)
    gather()
    return {"weights": flat_weights(model), "norms": norms, "bytes": measured}


def init_distributed() -> None:
    if run.device_type == "cuda":
        torch.cuda.set_device(run.device)
    dist.init_process_group(run.backend, timeout=run.timeout)


def all_stages() -> dict[str, Any]:
    init_distributed()
    results = {f"stage {stage}": zero(stage) for stage in range(4)}
    dist.destroy_process_group()
    return results


# %%
# Every stage must give one process's weights and norms on every rank, and hold at the optimizer's
# step exactly the bytes that the formula says.
#
# .. fold:: The comparisons


def compare(label: str, results: list[dict[str, Any]], predicted: dict[str, list[float]]) -> None:
    for key in ("weights", "norms"):
        found = [result[name][key] for result in results for name in predicted]
        gap = max_difference(found, [reference[key]] * len(found))
        run.check(f"{label}: {key} match one process", gap, at_most=1e-10)
    measured = {name: torch.tensor([r[name]["bytes"] for r in results]) for name in predicted}
    largest = {name: sizes.amax(0).tolist() for name, sizes in measured.items()}  # over the ranks
    run.check(f"{label}: bytes off the formula", max_difference(largest, predicted), equals=0)
    run.metrics[f"{label}: bytes"] = largest


by_hand = run.launch(all_stages)
world_size = run.world_size
padded = math.ceil(len(initial) / world_size) * world_size
zero_formula = {
    f"stage {stage}": formula(stage, padded, world_size, (8, 8, 8)) for stage in range(4)
}
compare("by hand", by_hand, zero_formula)

# %%
# Shard layer by layer with ``fully_shard``
# -----------------------------------------
#
# Stage 3 by hand still gathers the *whole* model to run it, so its peak memory is high. PyTorch's
# ``fully_shard``, known as FSDP2, gathers one layer at a time. Each call to it makes a **unit**: a
# module whose weights are gathered just before it runs, and freed just after. Call ``fully_shard``
# on each block, and then on the whole model. That last unit, the **root**, takes the parameters
# that are in no block. The **device mesh** is the grid of ranks to shard over.
#
# A model that needs FSDP may not fit anywhere before it is sharded. So put its parameters on the
# **meta device**, where tensors have shapes and no memory. Shard it, and only then call
# ``to_empty``, which allocates memory and leaves garbage in it.
#
# That garbage replaces the buffers too, and neither ``reset_parameters`` nor a checkpoint brings
# back a non-persistent one. The model then computes wrong numbers, with no error. So keep the
# buffers aside and copy them back. Under ``with torch.device("meta")`` they would have no values to
# keep, which is why a hook moves only the parameters there, each as it is made.


# Runs on every rank
def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    if parameter.is_meta:
        return parameter
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def sharded_model(mesh: DeviceMesh, dtype: torch.dtype = torch.float64, **options: Any) -> Llama:
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = Model().to(dtype)
    for block in model.layers.values():
        fully_shard(block, mesh=mesh, **options)
    fully_shard(model, mesh=mesh, **options)
    buffers = dict(model.named_buffers())
    model.to_empty(device=run.device)
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)
    torch.manual_seed(run.seed)
    for parameter in model.parameters():
        fill(parameter)
    return model


# %%
# The parameters still hold garbage. On GPUs, ``model.reset_parameters()`` can fill the shards
# directly. On CPUs, ranks with one seed would all draw the *same* shard. ``fill`` works on both,
# and gives the same model at any world size: it draws one whole tensor at a time, as one process
# would, and keeps this rank's shard.


# Runs on every rank
@torch.no_grad()
def fill(parameter: Any) -> None:
    drawn = torch.ones(parameter.shape)
    if parameter.dim() > 1:
        drawn.normal_(std=0.02)
    mesh, placements = parameter.device_mesh, parameter.placements
    parameter.copy_(distribute_tensor(drawn, mesh, placements, src_data_rank=None))


# %%
# ``train`` needs no change. It makes the optimizer after the sharding, and ``clip_grad_norm_``
# knows that a DTensor's norm spans the ranks. Four options trade memory for something else:
#
# ``reshard_after_forward=False``
#    Keeps each unit's weights from its forward to its backward pass. That saves the second of its
#    two all-gathers. With everything in float32, FSDP then sends 8 bytes for a parameter, as DDP
#    does, in place of 12. Gathering in bfloat16 also brings it to 8, with both all-gathers.
#
# Hybrid sharding (HSDP)
#    On a mesh with two dimensions, FSDP shards along the second and keeps copies along the first.
#    Shard inside a node, and only an all-reduce of gradient shards crosses the slow network.
#
# Activation checkpointing, or gradient checkpointing
#    FSDP does not shard **activations**, the results that the forward pass keeps for the backward
#    pass. ``checkpoint`` keeps only a block's input and runs the block again when it is needed.
#
# Mixed precision
#    The shards and the optimizer stay in float32, while units are gathered and run in bfloat16.
#    Reduce the gradients in float32, or the rounding grows with the number of ranks.


# Runs on every rank
def recompute_blocks(model: Llama) -> Llama:
    for block in model.layers.values():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def all_options(dp_replicate: int) -> dict[str, Any]:
    init_distributed()
    world_size = dist.get_world_size()
    fsdp_mesh = init_device_mesh(run.device_type, (world_size,))
    hsdp_mesh = init_device_mesh(
        run.device_type,
        (dp_replicate, world_size // dp_replicate),
        mesh_dim_names=("replicate", "shard"),
    )
    for group in hsdp_mesh.get_all_groups():
        group.set_timeout(run.timeout)  # a mesh's own groups do not inherit it
    bfloat16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    models = {
        "FSDP": sharded_model(fsdp_mesh),
        "no reshard": sharded_model(fsdp_mesh, reshard_after_forward=False),
        "hybrid": sharded_model(hsdp_mesh),
        "recompute": recompute_blocks(sharded_model(fsdp_mesh)),
        "bfloat16": sharded_model(fsdp_mesh, torch.float32, mp_policy=bfloat16),
    }
    results = {
        name: train(model, 1 if name == "bfloat16" else run.steps) | after_forward(model)
        for name, model in models.items()
    }
    dist.destroy_process_group()
    return results


# %%
# The proof
# ---------
#
# Each option must give the weights and the gradient norms of one process, and hold the bytes that
# the formula says. FSDP splits each parameter by rows, and pads the rows to a multiple of the
# number of shards.
#
# .. fold:: The measurements and the comparisons


def after_forward(model: nn.Module) -> dict[str, int]:
    """The bytes of whole weights and of activations that wait for the backward pass."""
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = loss_of(model, batches(1)[0])
    gathered = [p for p in model.parameters() if not isinstance(p, DTensor)]
    activations = bytes_of(saved + gathered) - bytes_of(gathered)
    sizes = {"gathered": sum(p.nbytes for p in gathered), "activations": activations}
    loss.backward()
    return sizes


def fsdp_formula(shards: int) -> list[float]:
    shapes = [parameter.shape for parameter in new_model().parameters()]
    padded = sum(math.ceil(shape[0] / shards) * shards * shape[1:].numel() for shape in shapes)
    return formula(3, padded, shards, (8, 8, 8))


dp_replicate = 2 if world_size % 2 == 0 else 1
options = run.launch(all_options, dp_replicate)
predicted = dict.fromkeys(["FSDP", "no reshard", "recompute"], fsdp_formula(world_size))
predicted["hybrid"] = fsdp_formula(world_size // dp_replicate)
compare("FSDP", options, predicted)

# %%
# Now see whether each option did its job. The root's weights stay gathered after the forward pass,
# because the backward pass starts with them. bfloat16 keeps under three decimal digits, so compare
# its first step with float64's, relative to the size of that step.
#
# .. fold:: The table and its checks

first = options[0]
print(f"{'kB on rank 0':<12} {'shards':>10} {'gathered':>10} {'activations':>12}")
for name, row in first.items():
    shards, gathered, activations = sum(row["bytes"]), row["gathered"], row["activations"]
    print(f"{name:<12} {shards / 1e3:10,.0f} {gathered / 1e3:10,.0f} {activations / 1e3:12,.0f}")

root = initial.nbytes - bytes_of(new_model().layers.parameters())
run.check("only the root stays gathered", first["FSDP"]["gathered"], equals=root)
run.check("no reshard: all stays gathered", first["no reshard"]["gathered"], equals=initial.nbytes)
kept = first["recompute"]["activations"] / first["FSDP"]["activations"]
run.check("recompute: share of activations kept", kept, at_most=0.5)
run.check(
    "bfloat16: bytes of a gathered weight", 8 * first["bfloat16"]["gathered"] / root, equals=2
)
exact = train(new_model(), 1)["weights"]
error = (first["bfloat16"]["weights"] - exact).norm() / (exact - initial).norm()
run.check("bfloat16: relative error of a step", error, at_most=0.03)

# %%
# Each stage shrinks one more part of the bar, and FSDP lands on stage 3. Hybrid sharding pays for
# its copies. The gathered units and the activations in the table come on top of these bars.
#
# .. fold:: The plot

expected = zero_formula | {name: predicted[name] for name in ("FSDP", "hybrid")}
names = list(expected)
kilobytes = torch.tensor([(by_hand[0] | first)[name]["bytes"] for name in names]) / 1e3
figure, axes = plots.subplots(height=3.6)
for i, part in enumerate(["weights", "gradients", "optimizer"]):
    axes.barh(names, kilobytes[:, i], left=kilobytes[:, :i].sum(1), label=part)
totals = [sum(parts) / 1e3 for parts in expected.values()]
axes.plot(totals, names, "D", color=plots.INK, label="formula")
axes.set(xlabel=f"held by rank 0 of {world_size} at the optimizer's step (kB)")
axes.invert_yaxis()
figure.legend(loc="outside upper center", ncols=4, columnspacing=1, handlelength=1)
run.show(figure, "bytes", "Bytes on a rank for each stage. Each bar ends where the formula says.")
run.finish()

# %%
# On GPUs and on several machines
# -------------------------------
#
# Each rank needs a GPU of its own. On two nodes, run this on both. The hybrid mesh then keeps one
# copy on each node, because a node's ranks have consecutive numbers:
#
# .. code-block:: bash
#
#    torchrun --nnodes 2 --nproc-per-node 4 --rdzv-id job1 \
#        --rdzv-backend c10d --rdzv-endpoint node0:29400 main.py
#
# On GPUs, FSDP **prefetches**: it gathers the next unit while this one computes. So plan for two
# gathered units and the root. The gathers hide behind the compute only if each rank has enough
# tokens to work on. When the global batch is too small for that, add :doc:`tensor parallelism
# </advanced/tensor_parallel/main>`.
#
# .. diagram:: fsdp-prefetch
#
#    A timeline of one rank. Block 1 is gathered while block 0 computes. In the backward pass, block
#    0 is gathered while block 1 computes, and block 1's gradients are reduce-scattered while block
#    0 computes. The root's weights stay in memory throughout.
#
# Read down from any moment to see what runs at once. The GPU idles only at the start and at the
# end, where no computation can hide a collective. Each block is gathered twice, but the root only
# once. The bars' lengths are a sketch, not a measurement.
#
# For stage 1 alone, PyTorch has ``ZeroRedundancyOptimizer``. It keeps DDP's all-reduce and then
# broadcasts the new weights, so it sends half as much again as DDP.
#
# What goes wrong
# ---------------
#
# ``CUDA out of memory``, however many GPUs you add
#    You called ``fully_shard`` on the root only, so the whole model is one unit. Or the activations
#    fill the GPU: recompute them, or give each rank fewer samples.
#
# ``got mixed torch.Tensor and DTensor``
#    A sharded weight was used outside its unit's forward pass. Call ``model(x)`` and not
#    ``model.forward(x)``, which skips the hook that gathers. For a method such as ``generate``, use
#    ``register_fsdp_forward_method``.
#
# ``FSDP parameters should be materialized from meta device before training``
#    Call ``to_empty`` after ``fully_shard``, then fill the weights.
#
# The loss does not move, and there is no error
#    You made the optimizer before ``fully_shard``, which replaces the parameters.
#
# The weights are right, the outputs are wrong, and there is no error
#    ``to_empty`` wiped a non-persistent buffer, such as a rotary embedding's ``inv_freq``. Copy the
#    buffers back, as ``sharded_model`` does.
#
# The job hangs when it logs or saves
#    ``full_tensor()`` is a collective. Call it on every rank, not under ``if rank == 0``.
#
# Check yourself
# --------------
#
# In ``zero``, delete the ``/ world_size``, so that the gradients are summed and not averaged.
# Which check must fail?
#
# .. dropdown:: Answer
#
#    The check of the norms, which are too large by the number of ranks. A step that is clipped
#    anyway ends at nearly the same weights, which is why the weights alone are not proof enough.
#
# In ``sharded_model``, delete the ``fully_shard`` of each block, and keep that of the root. Are the
# weights still right? Is the memory?
#
# .. dropdown:: Answer
#
#    The weights are right, and so are the bytes at the optimizer's step. But the whole model is now
#    one unit, and is gathered all at once. The column "gathered" grows to the whole model, and
#    "only the root stays gathered" fails.
#
# In ``sharded_model``, do not copy the buffers back. What error do you get?
#
# .. dropdown:: Answer
#
#    None. The positions are garbage, so the model computes something else, and only the comparison
#    with one process notices.
#
# To practise on a faulty job, with your fix graded, try :ref:`puzzle 10 <puzzle-worse-sharded>`.
#
# Read next
# ---------
#
# No rank has the whole model now, so none can save it alone. :doc:`Checkpointing
# </intermediate/checkpointing/main>` saves the shards and loads them on any number of ranks.
# :doc:`The planner </guides/planner>` counts the bytes for your model and your GPUs. The papers are
# `Rajbhandari et al., 2019 <https://arxiv.org/abs/1910.02054>`__ on ZeRO, and `Zhao et al., 2023
# <https://arxiv.org/abs/2304.11277>`__ on FSDP.

"""
LoRA by hand, and with peft under FSDP
======================================

With Adam, a weight that trains costs :doc:`16 bytes </intermediate/fsdp/main>`, and a frozen weight
costs only 2. **Low-rank adaptation** (LoRA) freezes the pretrained model, and trains two thin
matrices, the **adapter**, beside each of its large ones. Use it to fine-tune on fewer GPUs, or to
keep many variants of one model as small files. It saves little time, and hardly any memory for
activations. To teach a model much that is new, train every weight.

.. diagram:: lora

   The input goes through a frozen matrix W, and through two thin trained matrices A and B. Under
   FSDP all three are sharded and gathered, but only the gradients of A and B are sent back.

The short version
-----------------

Load the base model in bfloat16, since its weights never change. Add the adapter before
``fully_shard``, give only the adapter to the optimizer, and save only the adapter.

.. code-block:: python

   model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
   torch.manual_seed(0)  # so that every rank draws the same adapter
   lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
   model = peft.get_peft_model(model, lora)  # freezes the base, and adds an adapter in float32

   policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
   for unit in [*model.get_decoder().layers, model]:
       fully_shard(unit, mesh=mesh, mp_policy=policy)

   adapter = {name: p for name, p in model.named_parameters() if p.requires_grad}
   optimizer = torch.optim.AdamW(adapter.values(), lr=2e-4)
   train(model, optimizer)  # your loop, as it was

   weights = {name: p.detach().full_tensor() for name, p in adapter.items()}  # on every rank
   if dist.get_rank() == 0:
       model.save_pretrained(out, state_dict=weights)

A whole script to download is under `A base model that is too large to load whole`_.

Step by step
------------

The rest of this page is the lesson's own program, ``main.py``, which explains the technique and
checks its result. Its small Llama has random weights, which stand in for pretrained ones.

.. fold:: Imports and flags
"""

import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import everyrank
from everyrank import huggingface, max_difference, plots
from everyrank.data import TEXT_HELP, load_text

GLOBAL_BATCH, LENGTH, LORA_RANK, ALPHA = 8, 16, 4, 8
run = everyrank.start(
    "lora",
    world_sizes=(2, 4),
    steps=3,
    max_steps=20,
    data=TEXT_HELP,
    writes=["adapter"],
    gpu_per_rank=True,
)
data = run.load(load_text)
transformers, peft = huggingface.require("transformers"), huggingface.require("peft", "this lesson")

# %%
# Two thin matrices
# -----------------
#
# A 4,096 × 4,096 matrix W has 16.8 million numbers. Leave it as it is, and add the product of B,
# which is 4,096 × 16, and A, which is 16 × 4,096. Those two have 131,072 numbers, which is 0.8% of
# W. The 16 is LoRA's **rank**: the rank of a matrix, which has nothing to do with a process's rank.
#
# The layer computes ``W x + (alpha / rank) B A x``. A starts random and B starts at zero, so the
# model starts out exactly as it was pretrained. With both at zero, neither would get a gradient.


# Runs on every rank, and in the reference
class LoRALinear(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.a = nn.Parameter(base.weight.new_empty(LORA_RANK, base.in_features))
        self.b = nn.Parameter(base.weight.new_zeros(base.out_features, LORA_RANK))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + ALPHA / LORA_RANK * F.linear(F.linear(x, self.a), self.b)

    def merged(self) -> Tensor:
        """One matrix that does the same."""
        return self.base.weight + ALPHA / LORA_RANK * self.b @ self.a


def by_hand(model: nn.Module) -> nn.Module:
    model.requires_grad_(False)
    for module in list(model.model.layers.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, LoRALinear(child))
    return init_lora_a(model)


# %%
# The library ``peft`` makes the same change. Here both versions draw each A from one seed, so that
# they can be compared. In your own script, seed every rank alike before you call it: FSDP shards
# what each rank has, and does not copy rank 0's weights to the others as DDP does.


# Runs on every rank, and in the reference
def with_peft(model: nn.Module) -> nn.Module:
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=ALPHA, target_modules="all-linear")
    return init_lora_a(peft.get_peft_model(model, config))


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def init_lora_a(model: nn.Module) -> nn.Module:
    generator = torch.Generator().manual_seed(run.seed)
    for a in trainable(model)[::2]:  # they come in pairs: A, then B
        a.detach().copy_(torch.randn(a.shape, generator=generator) / a.shape[1] ** 0.5)
    return model


def base_model() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    torch.manual_seed(run.seed)
    return transformers.LlamaForCausalLM(config).to(run.device, torch.float64)


# %%
# Train it under FSDP
# -------------------
#
# The loop is the usual one. Only the trainable parameters go to the optimizer, so only they get
# gradients and optimizer state.


# Runs on every rank, and in the reference
def batches() -> Tensor:  # [steps, GLOBAL_BATCH, LENGTH + 1]
    return data.batches(run.steps, GLOBAL_BATCH, LENGTH, run.seed).to(run.device)


def train(model: nn.Module, rank: int = 0, world_size: int = 1) -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD(trainable(model), lr=0.1, momentum=0.9)
    for batch in batches()[:, rank::world_size]:
        optimizer.zero_grad()
        logits = model(batch[:, :-1], use_cache=False).logits
        F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
    return optimizer


def shard(model: nn.Module) -> nn.Module:
    mesh = init_device_mesh(run.device_type, (dist.get_world_size(),))
    for block in model.get_decoder().layers:
        fully_shard(block, mesh=mesh)  # frozen and trainable weights can share a unit
    return fully_shard(model, mesh=mesh)


# %%
# Save the adapter
# ----------------
#
# Save only what was trained. Gathering it is cheap, because it is small. Every rank must join the
# gather, and one rank writes. Without ``state_dict``, ``peft`` would be handed shards.


# Runs on every rank
def whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def save_adapter(model: nn.Module) -> None:
    state = {name: whole(p) for name, p in model.named_parameters() if p.requires_grad}
    if dist.get_rank() == 0:
        model.save_pretrained(run.out / "adapter", state_dict=state)


# %%
# What is held, and what is sent
# ------------------------------
#
# Run a full fine-tune and both kinds of LoRA. For each, count the bytes that a rank holds, and the
# bytes that go through FSDP's two collectives. A **dispatch mode** is called for every operation
# that PyTorch runs, collectives included. PyTorch documents it, but its module's name is private.
#
# .. fold:: Counting the bytes


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on plain tensors
        if "_allgather_base" in op.__name__:
            self.bytes["all-gather"] += args[0].nbytes
        if "_reduce_scatter_base" in op.__name__:
            self.bytes["reduce-scatter"] += args[1].nbytes
        return op(*args, **kwargs or {})


def local_bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.to_local().nbytes for tensor in tensors if tensor is not None)


def train_and_count(model: nn.Module) -> dict[str, Any]:
    with Traffic() as traffic:
        optimizer = train(model, dist.get_rank(), dist.get_world_size())
    return {
        "weights": local_bytes(model.parameters()),
        "gradients": local_bytes(p.grad for p in model.parameters()),
        "optimizer": local_bytes(state["momentum_buffer"] for state in optimizer.state.values()),
        "all-gather": traffic.bytes["all-gather"] // run.steps,
        "reduce-scatter": traffic.bytes["reduce-scatter"] // run.steps,
        "trained": [whole(p) for p in trainable(model)],
        "frozen": [whole(p) for p in model.parameters() if not p.requires_grad],
    }


# %%
# After training, rank 0 loads the saved adapter onto a fresh model, as a user of the adapter
# would, and **merges** it: each W becomes W + (alpha / rank) B A. The result is a plain model,
# which runs as fast as before and needs no ``peft``.


# Runs on every rank
def worker() -> dict[str, Any]:
    if run.device_type == "cuda":
        torch.cuda.set_device(run.device)
    dist.init_process_group(run.backend, timeout=run.timeout)
    huggingface.require("peft")  # on this rank too: it keeps peft's imports off the network
    models = {
        "full": base_model(),
        "by hand": by_hand(base_model()),
        "peft": with_peft(base_model()),
    }
    found: dict[str, Any] = {name: train_and_count(shard(model)) for name, model in models.items()}
    save_adapter(models["peft"])
    if dist.get_rank() == 0:
        loaded = peft.PeftModel.from_pretrained(
            base_model(), run.out / "adapter", torch_device="cpu"
        )
        found["merged"] = loaded.merge_and_unload().cpu().state_dict()
    dist.destroy_process_group()
    return found


# Runs once
results = run.launch(worker)
first, parts = results[0], ["weights", "gradients", "optimizer", "all-gather", "reduce-scatter"]
print(f"{'kB':<15}{'full':>8}{'LoRA':>8}")
for part in parts:
    print(f"{part:<15}{first['full'][part] / 1e3:8,.0f}{first['peft'][part] / 1e3:8,.0f}")

# %%
# The proof
# ---------
#
# One process trains the hand-written LoRA on the whole batches. Both sharded versions must end at
# its adapter, and the merged model must give its logits. The limits are those of float32, since
# ``transformers`` computes its norms in float32 whatever the model's type.
#
# .. fold:: The comparisons


@torch.no_grad()
def logits_of(model: nn.Module) -> Tensor:
    return model(batches()[0], use_cache=False).logits


plain = base_model()
reference, before = by_hand(copy.deepcopy(plain)), logits_of(plain)
run.check("it starts as the base model", max_difference(logits_of(reference), before), equals=0)
train(reference)
after, adapter = logits_of(reference), [whole(p) for p in trainable(reference)]
run.check("training changed the logits", max_difference(after, before), at_least=1e-3)
for name in ("by hand", "peft"):
    gap = max_difference([result[name]["trained"] for result in results], [adapter] * len(results))
    run.check(f"{name}: the adapter matches one process", gap, at_most=1e-6)
frozen = [first[name]["frozen"] for name in ("by hand", "peft")]
run.check("the base is unchanged", max_difference(frozen, [[*plain.parameters()]] * 2), equals=0)
sent = first["peft"]["reduce-scatter"]
run.check("only the adapter's gradients are sent", sent, equals=sum(a.nbytes for a in adapter))

layers = {name: m for name, m in reference.named_modules() if isinstance(m, LoRALinear)}
ours = [layer.merged() for layer in layers.values()]
gap = max_difference([first["merged"][f"{name}.weight"] for name in layers], ours)
run.check("peft merges as we do", gap, at_most=1e-6)
plain.load_state_dict(first["merged"])
run.check(
    "the merged model gives the logits", max_difference(logits_of(plain), after), at_most=1e-4
)

# %%
# LoRA removes nearly all of the gradients, the optimizer state and the reduce-scatter. It removes
# none of the all-gather: the frozen weights are still sharded, and every block still needs its own
# whole, in both directions. So if the frozen model fits on one GPU, use DDP. Then nothing is
# gathered, and only the adapter's gradients are sent.
#
# .. fold:: The plot

figure, axes = plots.subplots(height=3.4)
for offset, name, label in ((-0.2, "full", "full fine-tune"), (0.2, "peft", "LoRA")):
    sizes = [first[name][part] / 1e6 for part in parts]
    axes.barh(torch.arange(len(parts)) + offset, sizes, height=0.4, label=label)
labels = [f"held: {part}" for part in parts[:3]] + [f"a step's {part}" for part in parts[3:]]
axes.set(yticks=range(len(parts)), yticklabels=labels, xlabel=f"on rank 0 of {run.world_size} (MB)")
axes.invert_yaxis()
figure.legend(loc="outside upper center", ncols=2)
run.show(figure, "bytes", "LoRA shrinks all but the weights that are held, and their all-gather.")
run.finish()

# %%
# A base model that is too large to load whole
# --------------------------------------------
#
# ``from_pretrained`` gives every rank the whole base model. If that does not fit, :doc:`load it
# straight into its shards </intermediate/pretrained/main>`. With an adapter, that takes two more
# steps:
#
# - **Undo the new names.** ``peft`` renames ``q_proj.weight`` to ``q_proj.base_layer.weight``, and
#   adds weights that are in no file. ``load`` asks the files for the old names only.
# - **Start the adapter again.** ``to_empty`` wipes it along with everything else, so ``initialize``
#   makes A random and B zero once more.
#
# .. short-version:: pretrained
#
# At real size
# ------------
#
# Adapters of rank 16 on all the linear layers of Llama 3 8B have 42 million parameters, or 0.5% of
# the model. The state shrinks from 128 GB to 16 GB of frozen weights and 0.7 GB for the adapters,
# so DDP will do. Its all-reduce sends 8 × 42 million bytes = 0.3 GB, where a full fine-tune sends
# 64 GB.
#
# .. real-size:: lora
#
# LoRA saves no activations, and little time on a fast network: the backward pass skips the weights'
# gradients, but still goes through every layer. Under FSDP it loses its edge in traffic too, since
# the frozen weights are gathered twice in each step. Those 32 GB hide behind 0.5 s of compute only
# above about 700 Gbit/s for each node. So shard the frozen weights only if they do not fit.
#
# **Published:** for Llama 3.2 3B on an A100, `torchtune <https://github.com/pytorch/torchtune>`__
# measured 8.5 GiB with LoRA, against 17.6 GiB for its leanest full fine-tune. LoRA also trained on
# 18% more tokens a second.
#
# On GPUs and on several machines
# -------------------------------
#
# Each rank needs a GPU of its own. On two nodes:
#
# .. code-block:: bash
#
#    torchrun --nnodes 2 --nproc-per-node 2 --rdzv-id job1 \
#        --rdzv-backend c10d --rdzv-endpoint node0:29400 main.py
#
# Keep the frozen weights in bfloat16 and the adapter in float32. Merging into bfloat16 rounds the
# adapter's change, so score the merged model again.
#
# What goes wrong
# ---------------
#
# ``element 0 of tensors does not require grad and does not have a grad_fn``
#    With a frozen embedding, reentrant activation checkpointing sees no input that needs a
#    gradient, and cuts the graph. Pass ``use_reentrant=False``.
#
# The adapter does not learn, and there is no error
#    A and B both started at zero, or you made the optimizer before you added the adapter or before
#    ``fully_shard``.
#
# The merged model scores worse than the adapter did
#    The merge left out ``alpha / rank``, used another base model, or rounded into 16 bits or fewer.
#
# Check yourself
# --------------
#
# Start B at ones, not zeros. Which check fails before any training?
#
# .. dropdown:: Answer
#
#    "it starts as the base model". The product B A is no longer zero, so the adapter changes the
#    pretrained model at random before it has learned anything.
#
# Start A at zero too. What error do you get?
#
# .. dropdown:: Answer
#
#    None, and nothing is learned. The gradient of A is a product with B, and that of B is a product
#    with A, so both stay zero. "training changed the logits" fails.
#
# Read next
# ---------
#
# :doc:`Low precision </intermediate/low_precision/main>` shrinks the frozen weights to 4 bits. If
# the job still does not fit, :doc:`try the remedies for memory </intermediate/out_of_memory/main>`.
# :doc:`The fine-tuning trainer </recipes/finetune/main>` has all this behind ``--lora``. The paper
# is `Hu et al., 2021 <https://arxiv.org/abs/2106.09685>`_.

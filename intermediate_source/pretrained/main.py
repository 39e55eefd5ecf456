"""
Pretrained weights into FSDP and back
=====================================

``from_pretrained`` puts the whole model in every rank's memory. For 70 billion parameters in
float32 on 8 GPUs, that is 2.2 TB of one machine's memory before :doc:`FSDP
</intermediate/fsdp/main>` has sharded anything. So build the model with no memory behind it, shard
it, and let each rank read only its own rows of the files. If your model fits in every rank's memory
anyway, ``from_pretrained`` and then ``fully_shard`` is simpler, and has none of this page's traps.

.. diagram:: pretrained

   The files hold the weights, and each rank reads its rows of them. Buffers such as inv_freq are in
   no file, so each rank must keep the ones that it computed.

The short version
-----------------

Build the model with parameters that take no memory, shard it, and let each rank read its own rows
of the files. ``to_empty`` wipes the buffers, so keep them aside and copy them back. The script
makes a tiny Llama to load. For a real model, download its folder and add ``--model DIR``.

.. short-version:: fsdp

Step by step
------------

The rest of this page is the lesson's own program, ``main.py``, which explains the technique and
checks its result.

It makes a small checkpoint of its own. To use a real one, add
``--model HuggingFaceTB/SmolLM2-135M-Instruct``. The proof holds several whole copies in float64,
so that run took 15 GB of memory on two CPU ranks.

.. fold:: Imports and flags
"""

import argparse
import hashlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

import everyrank
from everyrank import huggingface, max_difference, plots
from everyrank.data import TEXT_HELP, load_text

GLOBAL_BATCH, LENGTH, FILES = 12, 24, 3
flags = argparse.ArgumentParser(add_help=False)
flags.add_argument("--model", metavar="NAME|DIR", help="a small model of the Llama kind")
run = everyrank.start(
    "pretrained",
    world_sizes=everyrank.divisors(GLOBAL_BATCH),
    steps=2,
    max_steps=20,
    data=TEXT_HELP,
    flags=flags,
    writes=["exported"],
    gpu_per_rank=True,
)
data = run.load(load_text)
transformers = huggingface.require("transformers")

# %%
# A checkpoint, and what is not in it
# -----------------------------------
#
# A Hugging Face model is a folder: ``config.json`` gives its sizes, and ``.safetensors`` files hold
# its tensors by name. Two things of a real model are missing from those files.
#
# A **tied weight** is one matrix with two names. Many small models use the embedding as their
# output layer too, and the files hold it once. A **buffer** is a tensor that is not trained, and a
# **non-persistent** buffer is not saved either, because the model computes it as it is built.
# ``inv_freq`` is one: it holds the frequencies with which rotary position embeddings (RoPE) tell a
# token's position.


# Runs once
def small_checkpoint(folder: Path) -> Path:
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.1,  # large enough for positions to matter, as in a trained model
    )
    torch.manual_seed(run.seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def load_whole(folder: Path) -> Any:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    return model.to(run.device)


scratch = tempfile.TemporaryDirectory()
if run.flags.model:
    source = huggingface.model_folder(run.flags.model)
    huggingface.causal_config(source, run.flags.model)
else:
    source = small_checkpoint(Path(scratch.name))
if sum(path.stat().st_size for path in source.glob("*.safetensors")) > 1e9:
    raise everyrank.BadInput("--model is over 1 GB, and the proof holds it whole, in float64.")
reference = load_whole(source)
stored = {key for path in source.glob("*.safetensors") for key in safe_open(path, "pt").keys()}  # noqa: SIM118
if dict(reference.named_parameters()).keys() - stored or not hasattr(reference, "model"):
    raise everyrank.BadInput(
        "this model's files use other names than its code. `everyrank run finetune` converts them."
    )
in_the_model = [*reference.state_dict(), *dict(reference.named_buffers())]
print("in the model, and in no file:", *sorted(set(in_the_model) - stored), sep="\n  ")

# %%
# Build it without memory, and shard it
# -------------------------------------
#
# A tensor on the **meta device** has a shape and no memory. ``with torch.device("meta")`` would put
# the buffers there too, and their values would never be computed. This hook moves only the
# parameters, each as soon as it is made. Accelerate's ``init_empty_weights`` does the same.
#
# The embedding and the output layer both stay in the root unit. FSDP keeps a weight tied only if
# all its names are in one unit.


# Runs on every rank
def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    if parameter.is_meta:
        return parameter
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def sharded_skeleton(folder: Path, mesh: DeviceMesh) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with register_module_parameter_registration_hook(to_meta):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float64)
    for block in model.model.layers:
        fully_shard(block, mesh=mesh)
    return fully_shard(model.eval(), mesh=mesh)


# %%
# Read each rank's rows
# ---------------------
#
# ``to_empty`` gives every tensor new memory, with whatever happened to be there. Then PyTorch's
# distributed checkpointing (DCP) fills the shards. It sees which rows each one has, and reads only
# those. Give it what the files hold: the state dict, but with a tied weight under its first name
# only. ``named_parameters()`` lists each weight once, so it tells which names to keep.


# Runs on every rank
def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    names = {*dict(model.named_parameters()), *dict(model.named_buffers())}
    return {name: tensor for name, tensor in model.state_dict().items() if name in names}


@torch.no_grad()
def load_weights(model: nn.Module, folder: Path) -> None:
    model.to_empty(device=run.device)
    reader = dcp.HuggingFaceStorageReader(str(folder))
    dcp.load(stored_tensors(model), storage_reader=reader)


# %%
# The trap: exact weights, and a wrong model
# ------------------------------------------
#
# Many scripts stop there. Every weight is exact, nothing raises, and the loss falls when you train.
# But ``to_empty`` has also wiped ``inv_freq``, and no file brings it back. The model no longer
# knows where its tokens stand. The fix is to keep aside the buffers that no file holds, and copy
# them back.


# Runs on every rank
def load_everything(model: nn.Module, folder: Path) -> None:
    stored = stored_tensors(model)
    buffers = {name: buffer for name, buffer in model.named_buffers() if name not in stored}
    load_weights(model, folder)
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)


# %%
# Write it out again
# ------------------
#
# No rank has room for the whole model, so gather it one file's worth at a time. ``full_tensor()``
# is a collective: every rank calls it, and only rank 0 keeps the result. An index says which file
# has which tensor, and ``from_pretrained`` reads such a folder.


# Runs on every rank
def export(model: nn.Module, folder: Path) -> None:
    stored, is_writer = list(stored_tensors(model).items()), dist.get_rank() == 0
    weight_map = {}
    if is_writer:
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        model.config.save_pretrained(folder)
    for i in range(FILES):
        file, tensors = f"model-{i + 1:05}-of-{FILES:05}.safetensors", {}
        for name, tensor in stored[i::FILES]:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            weight_map[name] = file
            if is_writer:
                tensors[name] = whole.cpu()
        if is_writer:
            save_file(tensors, folder / file, metadata={"format": "pt"})
    if is_writer:
        index = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
        (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")


# %%
# The run
# -------
#
# Each rank loads the model twice: once into the trap, and once with its buffers. It trains the
# second for a few steps, on bytes of text as tokens, and exports it.


# Runs on every rank, and in the reference
def batches() -> Tensor:  # [steps, GLOBAL_BATCH, LENGTH + 1]
    return data.batches(run.steps, GLOBAL_BATCH, LENGTH, run.seed).to(run.device)


@torch.no_grad()
def logits_of(model: nn.Module) -> Tensor:
    return model(batches()[0, :1, :-1], use_cache=False).logits[0].cpu()


def train(model: nn.Module, rank: int = 0, world_size: int = 1) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches()[:, rank::world_size]:
        logits = model(batch[:, :-1], use_cache=False).logits
        F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def weights_of(model: nn.Module) -> Iterator[Tensor]:  # whole, and one at a time
    for p in model.parameters():
        yield (p.full_tensor() if isinstance(p, DTensor) else p).detach().cpu()


def digests_of(model: nn.Module) -> list[bytes]:  # equal only if the weights are, bit for bit
    return [hashlib.sha256(tensor.numpy().data).digest() for tensor in weights_of(model)]


# Runs on every rank
def worker(folder: Path) -> dict[str, Any]:
    if run.device_type == "cuda":
        torch.cuda.set_device(run.device)
    dist.init_process_group(run.backend, timeout=run.timeout)
    mesh = init_device_mesh(run.device_type, (dist.get_world_size(),))

    trapped = sharded_skeleton(folder, mesh)
    load_weights(trapped, folder)
    found: dict[str, Any] = {"garbage": trapped.model.rotary_emb.inv_freq[:3].tolist()}
    for buffer in trapped.buffers():
        buffer.zero_()  # garbage differs from run to run. Zeros are what fresh memory holds.
    found |= {"trap weights": digests_of(trapped), "trap logits": logits_of(trapped)}

    model = sharded_skeleton(folder, mesh)
    load_everything(model, folder)
    found["held"] = sum(p.to_local().numel() for p in model.parameters())
    found["logits"] = logits_of(model)
    model.reshard()  # a forward pass with no backward pass leaves the root gathered
    train(model, dist.get_rank(), dist.get_world_size())
    found["trained"] = [weight for weight in weights_of(model) if dist.get_rank() == 0]
    export(model, run.out / "exported")
    if dist.get_rank() == 0:
        found["exported"] = logits_of(load_whole(run.out / "exported"))
    dist.destroy_process_group()
    return found


# Runs once
results = run.launch(worker, source)
for label, values in [
    ("should begin", reference.model.rotary_emb.inv_freq[:3].tolist()),
    ("after to_empty", results[0]["garbage"]),
]:
    print(f"inv_freq {label}:", *(f"{value:.3g}" for value in values))

# %%
# The proof
# ---------
#
# The reference is plain ``from_pretrained`` in one process. Compare *outputs* with it, because the
# trap passes any comparison of weights. The limits are those of float32, since ``transformers``
# computes its norms in float32 whatever the model's type.
#
# .. fold:: The comparisons

first, expected = results[0], logits_of(reference)
errors = {key: (first[key] - expected).abs().amax(1) for key in ("trap logits", "logits")}
pairs = zip(first["trap weights"], digests_of(reference), strict=True)
run.check("trap: the weights are exact", sum(ours != theirs for ours, theirs in pairs), equals=0)
run.check("trap: the logits are off by", errors["trap logits"].max(), at_least=0.01)
run.check("with the buffers, the logits match", errors["logits"].max(), at_most=1e-4)
held = max(result["held"] for result in results) / reference.num_parameters()
run.check("a rank holds this part of the weights", held, at_most=1.05 / run.world_size)

loaded = [weight.clone() for weight in weights_of(reference)]
train(reference)
trained = list(weights_of(reference))
gap = max_difference(first["trained"], trained)
run.check("the weights moved", max_difference(trained, loaded), at_least=1e-4)
run.check("trained weights match one process", gap, at_most=1e-6)
gap = max_difference(first["exported"], logits_of(reference))
run.check("the export gives the same logits", gap, at_most=1e-3)
scratch.cleanup()

# %%
# In the trap, the first token is right, because position 0 is not rotated at all. Every later token
# is wrong. So a test with a one-token prompt would pass too.
#
# .. fold:: The plot

figure, axes = plots.subplots()
axes.plot(errors["trap logits"], "o-", color=plots.SERIES_COLORS[2], label="weights alone")
axes.plot(errors["logits"], "o-", color=plots.SERIES_COLORS[1], label="weights and buffers")
axes.set(xlabel="position of the token", ylabel="largest error of a logit (nats)")
figure.legend(loc="outside upper center", ncols=2)
run.show(figure, "errors", "Without its buffers, the model is wrong from the second token on.")
run.finish()

# %%
# Why not ``device_map="auto"``?
# ------------------------------
#
# ``from_pretrained(name, device_map="auto")`` also spreads a model over GPUs, but for *one
# process*. It puts the first layers on GPU 0, the next on GPU 1, and so on, and a batch visits them
# in turn. So one GPU works while the others wait: you gain memory, and no speed. Under
# ``torchrun``, every rank would spread a copy of its own over all the GPUs. Choose by what fits:
#
# - **The model and its optimizer fit on one GPU.** Give each rank a whole copy, with
#   ``device_map={"": local_rank}``, and use DDP. That is also the way for a :doc:`4-bit model
#   </intermediate/low_precision/main>`.
# - **They do not fit.** Leave ``device_map`` out and shard the model, as this page does.
# - **It does not fit, and speed does not matter.** Keep ``"auto"``, and start the script with plain
#   ``python``.
#
# On GPUs and on several machines
# -------------------------------
#
# Each rank needs a GPU of its own, and each node needs the model's files. On two nodes:
#
# .. code-block:: bash
#
#    torchrun --nnodes 2 --nproc-per-node 2 --rdzv-id job1 \
#        --rdzv-backend c10d --rdzv-endpoint node0:29400 main.py
#
# For real training, build in float32. DCP converts a bfloat16 file as it reads. A folder that
# others will use also needs the tokenizer and ``generation_config.json``, which the short script
# saves.
#
# What goes wrong
# ---------------
#
# A pretrained model starts at a high loss under FSDP, and there is no error
#    ``to_empty`` wiped a non-persistent buffer, such as ``inv_freq``. Keep the buffers aside and
#    copy them back. Compare the logits of one batch with those of ``from_pretrained``.
#
# ``Missing key in checkpoint state_dict: lm_head.weight``
#    The weight is tied, and the files hold it under its other name. Leave that name out
#    of the state dict, as ``stored_tensors`` does. If other keys are missing, the files use
#    older names or a matrix for each expert, which only ``transformers`` converts.
#
# ``You can't train a model that has been loaded with `device_map='auto'` in any distributed mode``
#    The Trainer or Accelerate got a model that lies on several GPUs, in a job with several ranks.
#    Load it with ``device_map={"": local_rank}``, or shard it.
#
# ``DistributedDataParallel device_ids and output_device arguments only work with single-device``
#    The same mistake, in plain DDP. Do not just drop ``device_ids``: every rank would still have
#    its weights on every GPU.
#
# ``Cannot copy out of meta tensor; no data!``
#    You called ``.to(device)`` on a model with meta parameters. Use ``to_empty``, then load.
#
# Check yourself
# --------------
#
# Suppose that you test a loaded model by comparing its weights with those of ``from_pretrained``,
# and its logits on a prompt of one token. Does the trap pass?
#
# .. dropdown:: Answer
#
#    It passes both. The weights are exact, and the first token is not rotated, so ``inv_freq`` does
#    not touch it. The figure shows that. Compare the logits of a whole sentence.
#
# In ``load_weights``, give ``dcp.load`` the model's ``state_dict()`` in place of
# ``stored_tensors(model)``. What happens?
#
# .. dropdown:: Answer
#
#    ``Missing key in checkpoint state_dict: lm_head.weight``. A state dict lists a tied weight
#    under both its names, and the files hold only one.
#
# Read next
# ---------
#
# :doc:`LoRA </intermediate/lora/main>` trains a small part of such a model. :doc:`The fine-tuning
# trainer </recipes/finetune/main>` does all of this page for any causal language model. FSDP's
# design, with building on the meta device, is in `Zhao et al., 2023
# <https://arxiv.org/abs/2304.11277>`_.

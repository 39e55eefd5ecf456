"""
Train a language model
======================

This trainer is for real work: copy it, point it at your text, and leave it running for days. It
trains a Llama-style model from random weights, from a laptop's size up to the shapes of Llama 2 7B
and Llama 3 8B, on any mix of data, sharded and tensor parallelism. Kill it at any moment, and the
same command carries on. To start from an existing model, use :doc:`the fine-tuning trainer
</recipes/finetune/main>`.

.. diagram:: language_model

   Text is tokenised once into a file that every rank maps. The ranks train on a mesh, write
   checkpoints and resume from them, and export one file of weights.

From your text to a model
-------------------------

.. code-block:: bash

   everyrank copy language_model my-lm && cd my-lm
   python main.py --data ~/my-books --dry-run    # what it would read, with examples
   python main.py --preset laptop --data ~/my-books --out runs/books
   python generate.py runs/books --prompt "Once upon"

``--data`` is a text file, a JSON, CSV or Parquet file with a document or a conversation in each
row, or a folder of them. In some minutes, and from a megabyte or more, the ``laptop`` preset learns
the spelling and the look of your text, but not its sense. Tokens are bytes, unless you name a
Hugging Face tokenizer, as in ``--tokenizer openai-community/gpt2`` (``pip install tokenizers``).
Its own end token then separates the documents.

``--out`` holds none of your text: the tokens go to ``--cache``, and the closing sample to the
terminal. It is also a model folder for ``transformers``:

.. code-block:: python

   model = transformers.LlamaForCausalLM.from_pretrained("runs/books")
   ids = model.generate(torch.tensor([list(b"Once upon")]), max_new_tokens=20)
   print(bytes(ids[0].tolist()))  # with --tokenizer, AutoTokenizer loads from the same folder

============= ======================= ======= ====== ==============================
``--preset``  model                   context batch  for
============= ======================= ======= ====== ==============================
``demo``      2 layers, width 64      32      48     this page
``cpu``       1 layer, width 96       48      36     a first result in seconds
``laptop``    4 layers, width 128     128     24     a better one in minutes
``gpu``       GPT-2's size            1,024   512    one GPU to a node
``llama2-7b`` Llama 2 7B's shape      4,096   256    a node or more, with ``--fsdp``
``llama3-8b`` Llama 3 8B's shape      8,192   256    a node or more, with ``--fsdp``
============= ======================= ======= ====== ==============================

Any flag overrides the preset, and ``--help`` lists them. :doc:`The trainers' guide
</guides/trainers>` covers what data can be read, resuming, signals, ``--out`` and calling the
trainer from Python. The rest of this page is ``main.py``, run with the ``demo`` preset of
``settings.py`` on the source of Python's own library.
"""

if __name__ == "__main__":  # before torch, this starts the ranks sooner
    import everyrank.launch.early  # noqa: F401

import contextlib
import math
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import corpus
import generate
import parallelize
import report
import settings
import tokens
from everyrank import Run, training
from everyrank.models import Llama
from settings import Config

# %%
# One step
# --------
#
# ``--batch`` is the global batch, so the loss curve is the same on any mesh. The ``dp × fsdp``
# groups of ranks each read a part of it, their **local batch**. The ranks of a tensor-parallel
# group read the same one. A local batch that is larger than ``--micro-batch`` is split into
# micro-batches whose gradients add up, which is called **gradient accumulation**.
#
# The model returns its own summed loss, and never holds all the logits: at 32,768 tokens and a
# vocabulary of 128,256, those would take 50 GB. It makes them :doc:`a chunk at a time
# </intermediate/out_of_memory/main>`. Under ``--tp``, each rank makes only those of its part of the
# vocabulary, and the ranks exchange three numbers for each token.


def forward(config: Config, model: nn.Module, windows: Tensor, scale: Tensor | float = 1) -> Tensor:
    tokens = windows[:, :-1].clamp(min=0)  # only held-out windows have padding
    with training.mixed_precision(config.precision, windows.device):
        return model(tokens, windows[:, 1:], scale)


def train_step(
    config: Config,
    step: int,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    local_batch: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the local batch's mean loss, and the norm of the gradient."""
    for group in optimizer.param_groups:
        group["lr"] = training.learning_rate(config, step)

    mean_loss = torch.zeros((), device=local_batch.device)
    micro_batches = local_batch.split(config.micro_batch)
    num_tokens = local_batch[:, 1:].numel()
    scale = scaler.scale(mean_loss + 1 / num_tokens)  # the scaler does nothing, except in fp16
    for micro_batch in micro_batches:
        with contextlib.ExitStack() as context:
            # DDP averages once, after the last one. FSDP does each time, to stay sharded.
            if isinstance(model, DistributedDataParallel) and micro_batch is not micro_batches[-1]:
                context.enter_context(model.no_sync())
            loss = forward(config, model, micro_batch, scale) / num_tokens
            scaler.scale(loss).backward()
        mean_loss += loss.detach()

    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), config.clip)  # over all shards
    scaler.step(optimizer)  # optimizer.step(), unless an fp16 gradient has overflowed
    scaler.update()
    optimizer.zero_grad()
    return mean_loss, norm.full_tensor() if isinstance(norm, DTensor) else norm


def new_optimizer(
    config: Config, model: Llama, device: torch.device
) -> tuple[torch.optim.Optimizer, torch.amp.GradScaler]:
    outer = [*model.embed_tokens.parameters(), *model.lm_head.parameters()]
    scaler = torch.amp.GradScaler(device.type, enabled=config.precision == "fp16")
    return training.new_optimizer(config, model, outer), scaler


def local_rows(config: Config, global_batch: int) -> slice:
    size, data_rank = global_batch // (config.dp * config.fsdp), dist.get_rank() // config.tp
    return slice(data_rank * size, (data_rank + 1) * size)


# %%
# Evaluation
# ----------
#
# Every held-out token is predicted once. The last batch is padded, so that all ranks run the same
# number of micro-batches, as sharding requires, and the padding counts for nothing. A tenth of a
# large corpus takes long, so the evaluations on the way read only its beginning.


@torch.no_grad()
def evaluate(
    run: Run, config: Config, model: Llama, data: corpus.Corpus, max_tokens: float = math.inf
) -> dict[str, float]:
    totals = torch.zeros(2, dtype=torch.float64, device=run.device)
    size = config.micro_batch * config.dp * config.fsdp
    for batch in data.held_out(size, max_tokens, local_rows(config, size)):
        windows = training.to_device(batch, run.device)
        totals[0] += forward(config, model, windows)
        totals[1] += (windows[:, 1:] != training.IGNORED).sum()
    dist.all_reduce(totals)
    return {"val_loss": float(totals[0] / totals[1]), "val_tokens": int(totals[1]) // config.tp}


# %%
# The loop
# --------
#
# This runs on every rank. ``StepLoop`` loads the newest whole checkpoint and counts from there. Its
# ``finish`` logs the step, saves when it is time, and stops the run after a signal or a loss that
# is not finite. The batch, the learning rate and the random numbers follow from the step's number,
# so nothing else needs to be restored.
#
# To :doc:`keep a GPU busy </intermediate/gpu_training/main>`, ``training.to_device`` copies through
# pinned memory without blocking, and ``finish`` reads each step's numbers one step late.


def train(
    run: Run,
    config: Config,
    tokenizer: tokens.Tokenizer,
    data: corpus.Corpus,
    checkpoints: training.Checkpoints,
    on_checkpoint: training.OnCheckpoint | None,
) -> dict[str, Any]:
    if run.device_type == "cuda":
        torch.cuda.set_device(run.device)
    dist.init_process_group(run.backend, timeout=run.timeout)
    rank, sizes = dist.get_rank(), settings.model_config(config, tokenizer.size)
    model, wrapped = parallelize.build(run, config, sizes)
    optimizer, scaler = new_optimizer(config, model, run.device)

    def local_batch(step: int) -> Tensor:
        rows = data.batch(step, config.batch, config.seed, local_rows(config, config.batch))
        return training.to_device(rows, run.device)

    if checkpoints.step and wrapped is not model:
        # DDP regroups its buckets after its first step, which changes the rounding. To resume
        # exactly, take a throwaway step first. The checkpoint then overwrites its result.
        train_step(config, 1, wrapped, optimizer, scaler, local_batch(1))
    steps = training.StepLoop(run, config, checkpoints, model, optimizer, scaler, on_checkpoint)
    for step in steps:
        training.seed_step(config.seed, step, rank, run.device)
        batch = local_batch(step)
        loss, norm = train_step(config, step, wrapped, optimizer, scaler, batch)
        scores: dict[str, Any] = {}
        if steps.evaluates:
            scores["val_loss"] = evaluate(run, config, model, data, 250_000)["val_loss"]
        steps.finish(loss, grad_norm=norm, **scores)

    checkpoints.export(model, lambda to: generate.save_config(to, sizes, config.context, tokenizer))
    if rank == 0:
        print(f"the model is saved, and {data.size - data.cut:,} held-out tokens are left to score")
    metrics: dict[str, Any] = evaluate(run, config, model, data)
    if rank == 0:
        metrics |= report.measure(run, config, sizes.vocabulary)
    if rank == 0 and config.sample:
        metrics["sample"] = generate.sample(
            run.out, config.prompt, config.sample, run.device, config.seed
        )
    dist.destroy_process_group()
    return metrics


# %%
# The proof
# ---------
#
# With ``--prove``, which ``demo`` sets, one process repeats the first steps on the whole batches.
# Its losses must match the log's, and so must its gradient norms, since these optimizers would hide
# a gradient of the wrong scale. Then it loads the export into a plain model and scores it again.


class PlainLoss(nn.Module):
    """The plain model, with all its logits and PyTorch's own loss."""

    def __init__(self, model: Llama) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, targets: Tensor, _: object) -> Tensor:
        logits = self.model(tokens).flatten(0, 1).float()
        return F.cross_entropy(logits, targets.flatten(), reduction="sum")


def one_process(
    run: Run, config: Config, data: corpus.Corpus, vocabulary: int
) -> list[list[float]]:
    model = Llama(settings.model_config(config, vocabulary))
    parallelize.initialize(model, run.device, config.seed)
    optimizer, scaler = new_optimizer(config, model, run.device)
    whole, rows = replace(config, micro_batch=config.batch), []
    for step in range(1, min(config.steps, 3) + 1):
        batch = data.batch(step, config.batch, config.seed).to(run.device)
        loss, norm = train_step(whole, step, PlainLoss(model), optimizer, scaler, batch)
        rows.append([loss.item(), norm.item()])
    return rows


def prove(run: Run, config: Config, data: corpus.Corpus, vocabulary: int, resumed: bool) -> None:
    held_out = data.size - data.cut
    run.check("each held-out token counts once", run.metrics["val_tokens"], equals=held_out)
    limit = 1e-3 if config.precision == "fp32" else 5e-2
    if config.prove and not resumed:
        gap = training.gap_to_log(run.out, one_process(run, config, data, vocabulary))
        run.check("the first steps match one process", gap, at_most=limit)
    if config.prove:
        exported = PlainLoss(generate.load(run.out, run.device)[0])
        with torch.no_grad():
            batches = (batch.to(run.device) for batch in data.held_out(64))
            total = sum(float(forward(config, exported, batch)) for batch in batches)
        gap = abs(total / held_out - run.metrics["val_loss"])
        run.check("the export scores the same alone", gap, at_most=limit)
    if run.default_training:
        run.check("held-out loss", run.metrics["val_loss"], at_most=2.3)


# %%
# The run
# -------
#
# Everything that can be refused is refused before any rank starts: a mesh that does not fit,
# unreadable text, an ``--out`` that is in use, or a checkpoint of another model or other data.


def main(config: Config | None = None, on_checkpoint: training.OnCheckpoint | None = None) -> Run:
    """Train with ``config``, or else with the flags of the command line."""
    with training.start_run("language_model", settings, config) as (run, config):
        tokenizer = tokens.load(config.tokenizer, config.end_token, training.saved_notes(run))
        data = run.load(lambda path: corpus.prepare(config, tokenizer, path))
        data.summary.show(in_full=config.dry_run)
        if config.dry_run:
            return run
        identity = {
            **asdict(settings.model_config(config, tokenizer.size)),
            "batch": config.batch,
            "context": config.context,
            "seed": config.seed,
            "optimizer": config.optimizer,
            "the tokenised data": data.fingerprint,
        }
        checkpoints = training.open_checkpoints(
            run,
            config,
            identity,
            export=generate.config_files(tokenizer),
            notes=tokenizer.pin,
        )
        resumed = checkpoints.step > 0
        results = run.launch(train, run, config, tokenizer, data, checkpoints, on_checkpoint)
        sample = results[0].pop("sample", None)  # it may recite your text, so it is in no file
        run.metrics.update(results[0])
        report.summary(run.metrics, sample)
        prove(run, config, data, tokenizer.size, resumed)
        run.show(report.curves(run), "loss", "The training loss falls to about the held-out loss.")
        run.finish()
    return run


if __name__ == "__main__":
    main()

# %%
# The loss starts at the logarithm of the vocabulary's size, which is a blind guess. If the held-out
# loss ends well above the training loss, the model is memorising: give it more text or fewer steps.

# %%
# On GPUs and on several machines
# -------------------------------
#
# Use ``--dp`` alone while the model fits on one GPU. When it does not, shard it with ``--fsdp``,
# over one node's GPUs if that is enough, and let ``--dp`` take the ranks that are left. Add
# ``--tp``, inside a node, when even one sequence does not fit or the batch has run out.
#
# .. code-block:: bash
#
#    python main.py --preset gpu --nproc 1 --data corpus --tokenizer openai-community/gpt2 --out run
#
#    # On each of 4 nodes with 8 GPUs: 2 copies, each sharded 8 ways and split in 2
#    torchrun --nnodes 4 --nproc-per-node 8 --rdzv-id lm --rdzv-backend c10d \
#        --rdzv-endpoint node0:29400 main.py --preset llama3-8b --fsdp 8 --tp 2 \
#        --data /shared/corpus --tokenizer /shared/tokenizer --out /shared/run
#
# A run resumes on any mesh whose ``dp × fsdp`` divides ``--batch``, so if you may lose a node,
# choose a batch with many divisors, such as 240. The GPU presets use bf16, or fp16 with a scaler on
# a GPU without it, and ``torch.compile``. Their learning rates are common choices that we have not
# tuned. This is all the code that spreads the model. Its ``fused`` is a faster forward pass for
# CPUs, which GPUs do not use.
#
# .. dropdown:: parallelize.py
#
#    .. literalinclude:: /examples/language_model/parallelize.py
#
# What goes wrong
# ---------------
#
# ``CUDA out of memory``
#    Lower ``--micro-batch``, which leaves the result as it is. Then add
#    ``--activation-checkpointing``, and then raise ``--fsdp``.
#
# ``the loss is nan at step``
#    Run the command again with a lower ``--lr``. It resumes from the last good checkpoint.
#
# ``cannot resume``
#    ``--out`` holds a run of another model or other text, and the message names the difference.
#
# ``holds a finished model``
#    ``--out`` has weights and no checkpoint, so a new run would overwrite them. Change ``--out``.
#
# ``exists, and language_model did not write it``
#    ``--out`` has a file of yours with the name of one of the run's. Move it, or change ``--out``.
#
# ``is not UTF-8 text``
#    The file is in another encoding, which ``iconv`` converts, or it holds token ids and no text.
#
# ``has no text, messages, or prompt and completion``
#    The message lists the file's columns. Name yours, as in ``--columns text=body``.
#
# Read next
# ---------
#
# :doc:`FSDP </intermediate/fsdp/main>`, :doc:`tensor parallelism </advanced/tensor_parallel/main>`
# and :doc:`checkpoints </intermediate/checkpointing/main>` explain the parts.
# :doc:`Benchmarks </guides/benchmarks>` has this trainer's speed.

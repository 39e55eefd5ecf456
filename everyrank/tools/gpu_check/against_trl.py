"""The fine-tuning job of the benchmarks, and TRL's ``SFTTrainer`` doing it on the same batches.

``python -m everyrank.tools.gpu_check.against_trl SETTINGS`` takes a :class:`Workload` as JSON, and
prints one line of JSON. TRL gets the trainer's own tokens and labels, in the trainer's order.
"""

import importlib
import json
import random
import string
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from everyrank import catalog
from everyrank.plan.tables import MODELS

TRAINER = "finetune"
BATCH, RATE = 8, 1e-4


@dataclass(frozen=True)
class Workload:
    model: str
    data: str
    val_data: str
    lora: int
    steps: int
    device: str = "cpu"
    precision: str = "fp32"
    checkpointing: bool = True
    #: Further fields of TRL's ``SFTConfig``.
    options: dict[str, Any] = field(default_factory=dict)

    def flags(self) -> list[str]:
        """For our trainer: one rank, the whole batch at once, and a constant learning rate."""
        values = {
            "--model": self.model,
            "--data": self.data,
            "--val-data": self.val_data,
            "--lora": self.lora,
            "--steps": self.steps,
            "--device": self.device,
            "--precision": self.precision,
            "--batch": BATCH,
            "--micro-batch": BATCH,
            "--lr": RATE,
            "--warmup": 0,
            "--decay": 0,
            "--checkpoint-every": self.steps,
            "--nproc": 1,
            "--show-answers": 0,
        }
        recompute = f"--{'' if self.checkpointing else 'no-'}activation-checkpointing"
        return [*(f"{flag}={value}" for flag, value in values.items()), recompute, "--no-prove"]

    def trl_arguments(self) -> list[str]:
        """For ``python``, to do the job with TRL."""
        return ["-m", "everyrank.tools.gpu_check.against_trl", json.dumps(asdict(self))]


def cut_rows(path: Path, folder: Path) -> tuple[str, str]:
    """Of a JSON Lines file, a file to train on, and one of a batch to hold out."""
    lines = path.read_bytes().splitlines(keepends=True)
    (folder / "train.jsonl").write_bytes(b"".join(lines[BATCH:]))
    (folder / "val.jsonl").write_bytes(b"".join(lines[:BATCH]))
    return str(folder / "train.jsonl"), str(folder / "val.jsonl")


def write_model(folder: Path) -> str:
    """SmolLM2-135M's shape with random weights, which is as fast and needs no download."""
    from everyrank.huggingface import tiny

    config = MODELS["smollm2-135m"]["config"]
    sizes = {key: n for key, n in config.items() if key.startswith("num_") or key.endswith("_size")}
    return str(tiny.write_model(folder, 0, **sizes))


def write_rows(folder: Path) -> Path:
    """Random letters. With a token for each byte, the rows are about as long as GSM8K's."""
    chance = random.Random(0)

    def letters(fewest: int, most: int) -> str:
        return "".join(chance.choices(string.ascii_letters, k=chance.randint(fewest, most)))

    rows = ({"prompt": letters(55, 130), "completion": letters(40, 220)} for _ in range(500))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return folder / "rows.jsonl"


def summarise(losses: list[float], seconds: list[float], peak: int) -> dict[str, Any]:
    """The first step warms up, and is left out of the mean."""
    return {"losses": losses, "seconds": sum(seconds[1:]) / len(seconds[1:]), "peak_bytes": peak}


def run_trl(job: Workload, scratch: Path) -> dict[str, Any]:
    import datasets
    import torch
    import transformers
    import trl

    from everyrank import training
    from everyrank.huggingface import encoding, lora, pretrained

    with catalog.find(TRAINER).importable():
        settings, corpus = map(importlib.import_module, ("settings", "corpus"))
    config = replace(settings.validate(settings.parse(job.flags()), 1), cache=scratch)
    source = pretrained.find(job.model, weights=False)
    encoder = encoding.Encoder(source)
    data = corpus.prepare(config, encoder, source.text_config.vocab_size, config.data)
    rows = [
        {"input_ids": example.tokens.tolist(), "completion_mask": (1 * example.labelled).tolist()}
        for step in range(1, job.steps + 1)
        for example in data.batch(step, BATCH, config.seed)
    ]
    fields = {
        "output_dir": str(scratch / "trl"),
        "per_device_train_batch_size": BATCH,
        "max_steps": job.steps,
        "train_sampling_strategy": "sequential",
        "completion_only_loss": True,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "adam_beta2": 0.95,
        "use_cpu": job.device == "cpu",
        "bf16": job.precision == "bf16",
        "fp16": job.precision == "fp16",
        "activation_checkpointing": job.checkpointing,
        "logging_steps": 1,
        "save_steps": job.steps,
        "report_to": "none",
        "disable_tqdm": True,
    }
    dtype = training.DTYPES[job.precision if job.lora else "fp32"]
    # Left to itself, a model on a GPU downloads kernels from the Hub when it starts to train.
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(job.model, dtype=dtype, use_kernels=False)
    times: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if job.device == "cuda":
                torch.cuda.synchronize()
            times.append(time.monotonic())

        on_train_begin = on_step_end

    trainer = trl.SFTTrainer(
        model=model,
        args=trl.SFTConfig(**fields | job.options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=encoder.tokenizer,
        peft_config=lora.peft_config(config, source, model) if job.lora else None,
        callbacks=[Clock()],
    )
    for name, parameter in model.named_parameters():
        if lora.A in name:
            parameter.detach().copy_(lora.initial(name, parameter.shape, config.seed))
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    seconds = [later - earlier for earlier, later in pairwise(times)]
    return summarise(losses, seconds, training.peak_memory(torch.device(job.device)))


def read_ours(out: Path) -> dict[str, Any]:
    """The same figures, from the ``--out`` of our trainer."""
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_bytes().splitlines()]
    peak = json.loads((out / "run.json").read_bytes())["metrics"]["peak_memory_bytes"]
    return summarise([row["loss"] for row in rows], [row["seconds"] for row in rows], peak)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        result = run_trl(Workload(**json.loads(sys.argv[1])), Path(folder))
    print(json.dumps(result))

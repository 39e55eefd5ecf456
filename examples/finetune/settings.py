"""The config, its presets and flags, and what is refused before any rank starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from everyrank import BadInput, plan, training
from everyrank.training import setting

EPOCHS = 3


@dataclass(frozen=True, kw_only=True)
class Config(training.Config):
    PATHS = (*training.Config.PATHS, "model", "chat_template", "from_checkpoint")
    FREE = (*training.Config.FREE, "offload", "export", "shard_size", "show_answers")

    #: ``None`` stands for a tiny model with random weights.
    model: str | None = setting(
        None, "a Hugging Face name or folder", metavar="NAME|DIR", heading="model"
    )
    lora: int = setting(0, "0 trains every weight", limits=(0, 4096), metavar="RANK")
    lora_alpha: float | None = setting(None, "default: twice the rank", limits=(1e-6, 1e6))
    context: int = setting(1024, "the most tokens in an example", limits=(2, 2**20))
    chat_template: Path | None = setting(None, "Jinja, in place of the model's own", metavar="FILE")
    epochs: float | None = setting(
        None, f"in place of --steps (cpu and gpu: {EPOCHS})", limits=(1e-6, 1e6)
    )
    #: ``None`` leaves it to :func:`count_steps`.
    warmup: int | None  # type: ignore[assignment]
    #: ``None`` leaves it to :func:`validate`.
    lr: float | None = None  # type: ignore[assignment]

    export: str = setting(
        "best", "default: best, by held-out loss", choices=["best", "last"], heading="the result"
    )
    from_checkpoint: Path | None = setting(
        None, "only export that checkpoint, to --out", metavar="DIR"
    )
    shard_size: float = setting(2.0, "of the export's files", limits=(1e-6, 1e3), metavar="GB")
    #: ``None`` stands for 3, except in the page's run, whose tiny model has nothing to say.
    show_answers: int | None = setting(None, "to held-out prompts (default: 3)", limits=(0, 16))

    #: 0 stands for the ranks that are left over, until :func:`validate` has counted them.
    dp: int = setting(
        0,
        "copies of the model (default: the ranks left over)",
        heading="memory (none of these changes the result)",
    )
    fsdp: int = setting(1, "ranks that shard each copy")
    micro_batch: int = setting(8, "the most examples on a rank at once")
    activation_checkpointing: bool = setting(False, "recompute each block going backward")
    offload: bool = setting(False, "keep weights, gradients and optimizer in CPU memory")

    @property
    def packages(self) -> list[str]:
        return super().packages + (["transformers", "peft"] if self.lora else ["transformers"])

    @property
    def sharded(self) -> bool:
        """Whether the trainer uses ``fully_shard``, which also does the offloading."""
        return self.fsdp > 1 or self.offload

    def dp_size(self, world_size: int) -> int:
        return self.dp or max(1, world_size // self.fsdp)

    def default_ranks(self) -> int:
        if self.from_checkpoint:
            return self.fsdp
        return self.dp * self.fsdp or max(min(2, self.batch), self.fsdp)

    def can_use(self, world_size: int) -> bool:
        if self.from_checkpoint:
            return world_size == self.fsdp
        return self.dp_size(world_size) * self.fsdp == world_size <= self.batch

    def needs_nccl(self) -> bool:
        return self.sharded


DEMO = Config(
    batch=16,
    steps=40,
    warmup=4,
    decay=0.5,
    precision="auto",
    checkpoint_every=20,
    prove=None,
)
CPU = replace(
    DEMO,
    preset="cpu",
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    lora=16,
    batch=8,
    micro_batch=2,
    steps=0,
    warmup=None,
    checkpoint_every=25,
    prove=False,
)
GPU = replace(
    CPU,
    preset="gpu",
    model="HuggingFaceTB/SmolLM2-1.7B-Instruct",
    context=2048,
    batch=64,
    micro_batch=4,
    activation_checkpointing=True,
    checkpoint_every=100,
)
PRESETS = {config.preset: config for config in (DEMO, CPU, GPU)}
_EXPORT_FLAGS = {"--from-checkpoint", "--out", "--model", "--precision", "--shard-size", "--cache"}
_LAUNCH_FLAGS = {"--nproc", "--fsdp", "--offload", "--device", "--share-gpus", "--timeout"}


def parse(argv: Sequence[str]) -> Config:
    data = "conversations, prompts with completions, or text: a file or a folder"
    config = training.parse_config(argv, "finetune", PRESETS, data)
    given = {word.partition("=")[0] for word in argv if word.startswith("--")}
    if {"--steps", "--epochs"} <= given:
        raise BadInput("give --steps or --epochs, and not both.")
    if config.from_checkpoint and (unused := sorted(given - _EXPORT_FLAGS - _LAUNCH_FLAGS)):
        raise BadInput(f"--from-checkpoint trains nothing, so {unused[0]} would have no effect.")
    return config


def validate(config: Config, world_size: int) -> Config:
    """Fill in what is open, and refuse a mesh that does not fit the ranks."""
    dp = config.dp_size(world_size)
    if dp * config.fsdp != world_size:
        raise BadInput(f"--dp {dp} × --fsdp {config.fsdp} is not the {world_size} ranks.")
    if config.batch < world_size:
        raise BadInput(f"--batch {config.batch} leaves some of the {world_size} ranks no example.")
    if config.offload and config.optimizer == "muon":
        raise BadInput("--offload needs --optimizer adamw: a CPU is too slow for Muon's products.")
    if config.from_checkpoint and not config.out:
        raise BadInput("--from-checkpoint needs an --out.")
    answers = 3 if config.model or config.data else 0
    default_lr = 3e-3 if config.model is None else 2e-4 if config.lora else 2e-5
    return replace(
        config,
        dp=dp,
        lr=default_lr if config.lr is None else config.lr,
        lora_alpha=config.lora_alpha or 2 * config.lora,
        show_answers=answers if config.show_answers is None else config.show_answers,
    )


def count_steps(config: Config, examples: int) -> Config:
    """Fill in what depends on the size of the data."""
    epochs = config.epochs or (None if config.steps else EPOCHS)
    steps = math.ceil(round(epochs * examples / config.batch, 6)) if epochs else config.steps
    warmup = min(30, steps // 10) if config.warmup is None else config.warmup
    return replace(config, epochs=epochs, steps=max(1, steps), warmup=warmup)


def smoke_run(config: Config, can_shard: bool) -> Config:
    """The tiny model on the sample data. It still uses FSDP and LoRA if the job does."""
    return replace(
        config,
        model=None,
        data=None,
        lora=min(config.lora, 8),
        chat_template=None,
        epochs=None,
        show_answers=0,
        context=128,
        batch=4,
        dp=0,
        fsdp=2 if can_shard and config.fsdp > 1 else 1,
        offload=can_shard and config.offload,
        shard_size=DEMO.shard_size,
    )


def gpu_bytes(config: Config, world_size: int) -> float | None:
    """For examples that all fill ``--context``, if the planner knows the model with no download."""
    if config.model is None:
        return None
    try:
        job = plan.find_job(config.model, download=False)
    except BadInput:
        return None
    job = replace(
        job,
        batch=config.batch,
        context=min(config.context, job.model.longest or config.context),
        optimizer=config.optimizer,
        precision=config.precision,
        lora=config.lora,
        offload=config.offload,
    )
    mesh = config.dp, config.fsdp, 1
    layout = plan.Layout(*mesh, config.micro_batch, config.activation_checkpointing)
    return plan.memory(job, layout).total

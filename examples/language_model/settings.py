"""The config, its presets and flags, and what is refused before any rank starts."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from everyrank import BadInput, divisors, plan, training
from everyrank.models import LlamaConfig
from everyrank.training import setting


@dataclass(frozen=True, kw_only=True)
class Config(training.Config):
    PATHS = (*training.Config.PATHS, "tokenizer")
    FREE = (*training.Config.FREE, "read_as", "end_token", "prompt", "sample")

    #: 0 stands for the ranks that are left over, until :func:`validate` has counted them.
    dp: int = setting(
        0,
        "copies of the model (default: the ranks left over)",
        heading="mesh (the product is the number of ranks)",
    )
    fsdp: int = setting(1, "ranks that shard each copy")
    tp: int = setting(1, "ranks that split each matrix")
    micro_batch: int = setting(48, "the most sequences on a rank at once")
    activation_checkpointing: bool = setting(False)

    hidden_size: int = setting(64, "of the residual stream", heading="model and text")
    intermediate_size: int = setting(192, "of the MLP")
    vocabulary: int = setting(256)
    layers: int = setting(2)
    heads: int = setting(4)
    kv_heads: int = setting(4)
    context: int = setting(32)
    rope_base: float = setting(10_000.0, limits=(1, 1e12))
    tokenizer: str | None = setting(
        None, "a Hugging Face name, folder or file (default: bytes)", metavar="NAME"
    )
    end_token: str | None = setting(
        None, "after each document (default: the tokenizer's own)", metavar="TEXT"
    )
    read_as: str | None = setting(None, "default: by a file's ending", choices=["text", "rows"])
    prompt: str = setting("\n", "how the closing sample begins", metavar="TEXT")
    sample: int = setting(120, "its length, in tokens", limits=(0, 100_000))

    @property
    def packages(self) -> list[str]:
        return super().packages + (["tokenizers"] if self.tokenizer else [])

    def dp_size(self, world_size: int) -> int:
        return self.dp or max(1, world_size // (self.fsdp * self.tp))

    def default_ranks(self) -> int:
        return self.dp * self.fsdp * self.tp or max(2, self.fsdp * self.tp)

    def can_use(self, world_size: int) -> bool:
        data_ranks = self.dp_size(world_size) * self.fsdp
        return data_ranks * self.tp == world_size and self.batch % data_ranks == 0

    def needs_nccl(self) -> bool:
        return self.fsdp * self.tp > 1


DEMO = Config(
    batch=48,
    steps=150,
    optimizer="muon",
    lr=1e-2,
    warmup=10,
    decay=0.6,
    momentum=0.8,
    checkpoint_every=50,
    prove=True,
)
CPU = replace(
    DEMO,
    preset="cpu",
    hidden_size=96,
    intermediate_size=160,
    layers=1,
    kv_heads=1,
    rope_base=100.0,
    context=48,
    batch=36,
    steps=200,
    lr=3e-2,
    warmup=5,
    decay=0.8,
    weight_decay=0.1,
    checkpoint_every=500,
    prove=False,
    sample=80,
)
LAPTOP = replace(
    DEMO,
    preset="laptop",
    hidden_size=128,
    intermediate_size=384,
    layers=4,
    context=128,
    batch=24,
    steps=1500,
    lr=6e-3,
    warmup=30,
    momentum=0.95,
    weight_decay=0.1,
    checkpoint_every=100,
    eval_every=250,
    prove=False,
    sample=300,
)
GPU = replace(
    DEMO,
    preset="gpu",
    vocabulary=50_304,
    hidden_size=768,
    intermediate_size=2048,
    layers=12,
    heads=12,
    kv_heads=12,
    context=1024,
    batch=512,
    micro_batch=32,
    steps=5000,
    optimizer="adamw",
    lr=1.5e-3,
    warmup=200,
    decay=0.2,
    weight_decay=0.1,
    precision="auto",
    compile=True,
    checkpoint_every=500,
    prove=False,
)
LLAMA2_7B = replace(
    GPU,
    preset="llama2-7b",
    vocabulary=32_000,
    hidden_size=4096,
    intermediate_size=11_008,
    layers=32,
    heads=32,
    kv_heads=32,
    context=4096,
    batch=256,
    micro_batch=1,
    steps=100_000,
    lr=3e-4,
    warmup=2000,
    activation_checkpointing=True,
    sample=0,
)
LLAMA3_8B = replace(
    LLAMA2_7B,
    preset="llama3-8b",
    vocabulary=128_256,
    intermediate_size=14_336,
    kv_heads=8,
    rope_base=500_000.0,
    context=8192,
)
PRESETS = {config.preset: config for config in (DEMO, CPU, LAPTOP, GPU, LLAMA2_7B, LLAMA3_8B)}


def parse(argv: Sequence[str]) -> Config:
    data = "a text, JSON, CSV or Parquet file, or a folder of them"
    return training.parse_config(argv, "language_model", PRESETS, data)


def validate(config: Config, world_size: int) -> Config:
    """Fill in ``dp``, and refuse a mesh that does not fit the ranks, the batch or the model."""
    dp, fsdp, tp = config.dp_size(world_size), config.fsdp, config.tp
    if dp * fsdp * tp != world_size:
        raise BadInput(f"--dp {dp} × --fsdp {fsdp} × --tp {tp} is not the {world_size} ranks.")
    if config.batch % (dp * fsdp):
        raise BadInput(
            f"--batch {config.batch} must be a multiple of --dp × --fsdp, which is {dp * fsdp}."
        )
    if config.hidden_size % (2 * config.heads) or config.heads % config.kv_heads:
        raise BadInput(
            "--hidden-size must be a multiple of twice --heads, and --heads one of --kv-heads."
        )
    split_sizes = (config.kv_heads, config.intermediate_size, config.context, config.vocabulary)
    if tp not in (fitting := divisors(math.gcd(*split_sizes))):
        raise BadInput(
            f"--tp {tp} must divide the {config.kv_heads} key-value heads, --intermediate-size, "
            f"--context and --vocabulary. These fit: {', '.join(map(str, fitting))}."
        )
    return replace(config, dp=dp)


def smoke_run(config: Config, can_shard: bool) -> Config:
    """A tiny model on a short text. It still uses TP, or else FSDP, if the job does."""
    tp = 2 if can_shard and config.tp > 1 else 1
    fsdp = 2 if can_shard and config.fsdp > 1 and tp == 1 else 1
    return replace(
        config,
        vocabulary=256,
        hidden_size=32,
        intermediate_size=64,
        layers=1,
        heads=4,
        kv_heads=4,
        context=32,
        batch=16,
        micro_batch=16,
        dp=0,
        fsdp=fsdp,
        tp=tp,
        data=Path(textwrap.__file__),
        tokenizer=None,
        end_token=None,
        read_as=None,
        sample=0,
    )


def as_planned(config: Config) -> tuple[plan.Job, plan.Layout]:
    """A validated config, in the terms of ``everyrank plan``."""
    model = plan.Model(
        "model",
        vocabulary=config.vocabulary,
        width=config.hidden_size,
        hidden=config.intermediate_size,
        layers=config.layers,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_width=config.hidden_size // config.heads,
    )
    job = plan.Job(
        model, config.preset, config.batch, config.context, config.optimizer, config.precision
    )
    micro_batch = min(config.micro_batch, config.batch // (config.dp * config.fsdp))
    mesh = config.dp, config.fsdp, config.tp
    return job, plan.Layout(*mesh, micro_batch, config.activation_checkpointing)


def gpu_bytes(config: Config, world_size: int) -> float:
    return plan.memory(*as_planned(config)).total


def model_config(config: Config, tokens: int) -> LlamaConfig:
    """A vocabulary that is too small for the tokenizer grows, to a size that GPUs are fast at."""
    return LlamaConfig(
        vocabulary=config.vocabulary if tokens <= config.vocabulary else -(-tokens // 128) * 128,
        width=config.hidden_size,
        hidden=config.intermediate_size,
        layers=config.layers,
        heads=config.heads,
        kv_heads=config.kv_heads,
        rope_base=config.rope_base,
    )

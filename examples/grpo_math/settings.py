"""The config, its presets and flags, and what is refused before any rank starts."""

import argparse
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import models
import problems
from engine import NAMES as ENGINES
from engine import Model
from everyrank import BadInput, divisors, training
from everyrank.common.wording import counted
from everyrank.launch import environ
from everyrank.training import setting
from meshes import SPLITTABLE, Layout

_ROLLOUTS = ("trainer_mesh", "rollout_mesh", "placement", "engine", "server_flags", "rollout_batch")
_REPORTING = ("eval_problems", "pass_k", "max_gap")
#: A checkpoint's identity holds their effect on the problems.
_INDIRECT = ("instruction", "max_prompt", "answer_list")


def mesh(text: str) -> tuple[int, int]:
    sizes = [part.strip() for part in text.split(",")]
    if len(sizes) != 2 or not all(size.isdecimal() and 0 < int(size) <= 2**16 for size in sizes):
        raise argparse.ArgumentTypeError(f"must be two sizes from 1 up, such as 2,1, not {text!r}")
    return int(sizes[0]), int(sizes[1])


@dataclass(frozen=True, kw_only=True)
class Config(training.Config):
    PATHS = (*training.Config.PATHS, "model", "reward", "server")
    FREE = (*training.Config.FREE, *_ROLLOUTS, *_REPORTING, *_INDIRECT)

    trainer_mesh: tuple[int, int] | None = setting(
        None,
        "default: FSDP over its ranks",
        type=mesh,
        metavar="FSDP,TP",
        heading="meshes and engine",
    )
    rollout_mesh: tuple[int, int] | None = setting(
        None, "default: an engine on each of its ranks", type=mesh, metavar="DP,TP"
    )
    placement: str = setting("together", choices=["together", "split"])
    engine: str = setting("torch", choices=ENGINES)
    server: str | None = setting(
        None, "the engine's program, if it is not on the PATH", metavar="PROGRAM"
    )
    server_flags: Sequence[str] = setting((), "for that program", type=shlex.split, metavar="TEXT")
    micro_batch: int = setting(128, "the most samples on a trainer at once")
    rollout_batch: int = setting(1024, "the most samples in a torch engine at once")
    activation_checkpointing: bool = setting(False)
    #: ``None`` leaves it to :func:`validate`.
    max_gap: float | None = setting(None, "the limit on engine_gap", limits=(0, 100))

    model: str | None = setting(
        None,
        "a Hugging Face name or folder (default: a tiny Llama)",
        metavar="NAME",
        heading="model and problems",
    )
    pretrain: int = setting(600, "the tiny Llama", limits=(0, 10**5))
    instruction: str = setting("", "added to each question", metavar="TEXT")
    reward: str | None = setting(
        None, "your function of (question, completion, answer)", metavar="FILE.py:NAME"
    )
    answer_list: str | None = setting(None, "where a row has several", choices=["any", "all"])
    max_prompt: int = setting(1024, "problems with more tokens are left out")
    max_tokens: int = setting(7, "the longest sample")
    eval_problems: int | None = setting(None, "held-out problems to use (default: all)")
    pass_k: int = setting(4, "samples of each, for pass@k", limits=(1, 1024), metavar="K")

    group: int = setting(
        8,
        "samples of each problem",
        limits=(2, 1024),
        heading="GRPO (--batch counts problems, not samples)",
    )
    #: 0 leaves it to :func:`validate`.
    mini_batch: int = setting(0, "problems in one update (default: --batch)")
    temperature: float = setting(1.0, limits=(0.01, 100))
    kl: float = setting(0.001, "0 needs no reference model", limits=(0, 100))
    clip_low: float = setting(0.2, "how far a token's ratio may fall below 1", limits=(0, 1))
    clip_high: float = setting(0.2, "and how far it may rise", limits=(0, 100))

    @property
    def packages(self) -> list[str]:
        needs = {
            "transformers": self.model,
            "math-verify": (self.model or self.data) and not self.reward,
            "gguf": self.engine == "llamacpp",
        }
        return super().packages + [package for package, needed in needs.items() if needed]

    def default_ranks(self) -> int:
        if self.placement == "split":
            return math.prod(self.trainer_mesh or (1,)) + math.prod(self.rollout_mesh or (1,))
        return math.prod(self.trainer_mesh or self.rollout_mesh or (2,))

    def can_use(self, world_size: int) -> bool:
        """Whether the meshes can be laid out on that many ranks, with a sample for each."""
        split, meshes = self.placement == "split", (self.trainer_mesh, self.rollout_mesh)
        if all(meshes) if split else any(meshes):  # the flags fix the number of ranks
            return world_size == self.default_ranks()
        fewest = self.default_ranks() if split else 1
        return fewest <= world_size <= (self.mini_batch or self.batch) * self.group

    def needs_nccl(self) -> bool:
        return True


_BOXED = "Let's think step by step, and put your final answer within \\boxed{}."
DEMO = Config(
    steps=60,
    batch=16,
    lr=3e-4,
    warmup=1,
    decay=0.0,
    checkpoint_every=20,
    eval_every=5,
    prove=None,
)
SMOLLM2 = replace(
    DEMO,
    preset="smollm2",
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    instruction=_BOXED,
    steps=200,
    batch=4,
    micro_batch=4,
    rollout_batch=64,
    temperature=0.8,
    max_prompt=256,
    max_tokens=192,
    lr=3e-6,
    warmup=10,
    precision="auto",
    eval_problems=64,
    eval_every=50,
)
DEEPSCALER = replace(
    SMOLLM2,
    preset="deepscaler",
    model="deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B",
    trainer_mesh=(2, 2),  # it has 2 key-value heads
    rollout_mesh=(2, 2),
    steps=300,
    batch=128,
    mini_batch=64,
    micro_batch=1,
    temperature=0.6,
    max_prompt=2048,
    max_tokens=8192,
    pass_k=8,
    lr=1e-6,
    warmup=30,
    decay=0.9,
    weight_decay=0.01,
    activation_checkpointing=True,
    eval_problems=256,
)
PRESETS = {config.preset: config for config in (DEMO, SMOLLM2, DEEPSCALER)}
#: Of the presets' models, as their cards on the Hugging Face Hub give them.
_PARAMETERS = {SMOLLM2.model: 135e6, DEEPSCALER.model: 1.78e9}


def parse(argv: Sequence[str]) -> Config:
    return training.parse_config(argv, "grpo_math", PRESETS, problems.HELP)


def validate(config: Config, world_size: int) -> Config:
    """Fill in the fields whose defaults depend on others, and refuse what no model could do."""
    if config.preset != "demo" and not config.data:
        raise BadInput(f"--preset {config.preset} needs --data: a file of problems and answers.")
    mini_batch = config.mini_batch or config.batch
    if config.batch % mini_batch:
        raise BadInput(
            f"--mini-batch {mini_batch} must divide --batch {config.batch}. Both count "
            f"problems. These fit: {', '.join(map(str, divisors(config.batch)))}."
        )
    if config.batch * config.group * config.max_tokens > 2**28:
        raise BadInput(f"--batch × --group × --max-tokens must be at most {2**28:,}.")
    if (
        config.model
        and config.out
        and Path(config.model).expanduser().resolve() == config.out.resolve()
    ):
        raise BadInput("--out is the folder of --model, whose weights it would overwrite.")
    # The model itself may be out of reach, as on a login node. `layout` then has the last word.
    layout(config, world_size, None if config.model else models.tiny_in(Path()))
    default_gap = 0.005 if config.precision == "fp32" else 0.05
    return replace(
        config,
        mini_batch=mini_batch,
        prove=not config.model if config.prove is None else config.prove,
        max_gap=default_gap if config.max_gap is None else config.max_gap,
    )


def smoke_run(config: Config, can_shard: bool) -> Config:
    """The tiny model on its sums, with the built-in engine and reward."""
    return replace(
        config,
        preset="demo",
        model=None,
        data=None,
        reward=None,
        instruction="",
        pretrain=40,
        batch=4,
        mini_batch=0,
        group=4,
        micro_batch=16,
        max_prompt=DEMO.max_prompt,
        max_tokens=DEMO.max_tokens,
        eval_problems=4,
        engine="torch",
        trainer_mesh=None,
        rollout_mesh=None,
        placement=config.placement if can_shard else "together",
        nproc=2 if can_shard else 1,
    )


def gpu_bytes(config: Config, world_size: int) -> float | None:
    """The weights and the optimizer alone, for the presets' models. Long samples need far more."""
    if config.model not in _PARAMETERS:
        return None if config.model else 0
    chosen = layout(config, world_size, None)
    number_bytes = 4 if config.precision == "fp32" else 2
    reference_bytes = number_bytes if config.kl else 0
    trainer = (16 + reference_bytes) / len(chosen.trainers)
    rollouts = number_bytes / chosen.rollout_tp
    return _PARAMETERS[config.model] * (
        max(trainer, rollouts) if chosen.split else trainer + rollouts
    )


def layout(config: Config, ranks: int, model: Model | None) -> Layout:
    """Which ranks train and which generate. Without the ``model``, any TP is taken to fit it."""
    split = config.placement == "split"
    trainers = generators = ranks
    if split:
        if ranks < 2:
            raise BadInput("--placement split needs at least 2 ranks.")
        trainers = ranks - math.prod(config.rollout_mesh or (ranks // 2,))
        trainers = math.prod(config.trainer_mesh or (trainers,))
        if not 0 < trainers < ranks:
            raise BadInput(
                f"with --placement split, the two meshes must add up to the {ranks} ranks, as "
                f"--trainer-mesh {ranks - ranks // 2},1 and --rollout-mesh {ranks // 2},1 do."
            )
        generators = ranks - trainers
    fsdp, trainer_tp = _fit("--trainer-mesh", config.trainer_mesh, trainers, model, "torch")
    dp, rollout_tp = _fit("--rollout-mesh", config.rollout_mesh, generators, model, config.engine)
    chosen = Layout(fsdp, trainer_tp, dp, rollout_tp, split)
    here = environ.local_world_size() if environ.launched() else ranks
    if config.engine != "torch" and any(r[0] // here != r[-1] // here for r in chosen.replicas):
        raise BadInput(f"a server's {chosen.rollout_tp} ranks must be on one machine of {here}.")
    return chosen


def _fit(
    flag: str, asked: tuple[int, int] | None, ranks: int, model: Model | None, runner: str
) -> tuple[int, int]:
    sizes, reason = _tp_sizes(model, runner) if model else (divisors(ranks), "")
    fitting = [(ranks // tp, tp) for tp in sizes if ranks % tp == 0]
    if asked is None or asked in fitting:
        return asked or fitting[0]
    if math.prod(asked) != ranks:
        reason = f"it has {counted(ranks, 'rank')} to fill"
    options = " or ".join(f"{first},{tp}" for first, tp in fitting)
    raise BadInput(f"{flag} {asked[0]},{asked[1]} does not fit: {reason}. Use {options}.")


def _tp_sizes(model: Model, runner: str) -> tuple[list[int], str]:
    config = model.config
    heads = config.get("num_attention_heads", 1)
    kv_heads = config.get("num_key_value_heads") or heads
    if runner == "llamacpp":
        return [1], "llamacpp takes TP 1"
    if runner != "torch":  # these servers copy key-value heads when there are too few
        sizes = [tp for tp in divisors(heads) if kv_heads % tp == 0 or tp % kv_heads == 0]
        return sizes, f"TP must divide {heads} heads and {kv_heads} key-value heads"
    if (family := config.get("model_type")) not in SPLITTABLE:
        return [1], f"TP splits Llama and Qwen2 models, and this is a {family}"
    intermediate = config["intermediate_size"]
    reason = f"TP must divide the model's {kv_heads} key-value heads and its MLP's {intermediate}"
    return divisors(math.gcd(kv_heads, intermediate)), reason

"""The settings that every trainer has, and reading them from flags."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

from everyrank import flags
from everyrank.data import rows
from everyrank.flags import Parser, setting

MAX_STEPS = 10**9
PRECISIONS = ("fp32", "bf16", "fp16")
TRACKERS = ("tensorboard", "wandb", "mlflow")
_LAUNCH = ("nproc", "device", "share_gpus", "timeout", "synced_out")
_PARALLELISM = ("dp", "fsdp", "tp", "micro_batch", "activation_checkpointing")
_REPORTING = ("prove", "dry_run", "tracker", "tensorboard")
#: A checkpoint holds their effect instead: the other settings, and the fingerprint of the data.
_INDIRECT = ("preset", "columns", "max_skipped")


@dataclass(frozen=True, kw_only=True)
class Config:
    """A field for each flag of the trainers' guide. A trainer's config adds its own.

    It declares each with :func:`setting`, and overrides the methods here that do not suit it.
    """

    #: The fields that can name a file, and so may differ between nodes.
    PATHS: ClassVar[tuple[str, ...]] = ("data", "val_data", "out", "cache")
    #: The fields that may differ when a finished run is started again. A change to any other is
    #: refused, since no step is left for it to act on.
    FREE: ClassVar[tuple[str, ...]] = (*_LAUNCH, *_PARALLELISM, *_REPORTING, *_INDIRECT)

    batch: int = setting(
        help="samples a step, on all ranks", heading="training (a flag overrides the preset)"
    )
    optimizer: str = setting("adamw", choices=["adamw", "muon"])
    lr: float = setting(help="the peak learning rate", limits=(0, 1e38))
    warmup: int = setting(help="steps in which it rises to the peak", limits=(0, MAX_STEPS))
    decay: float = setting(help="fraction of steps in which it falls", limits=(0, 1))
    momentum: float = setting(0.95, "Muon's", limits=(0, 1))
    weight_decay: float = setting(0.0, limits=(0, 10))
    clip: float = setting(1.0, "the largest gradient norm", limits=(1e-6, 1e38))
    precision: str = setting("fp32", "auto: fp32 on a CPU", choices=["auto", *PRECISIONS])
    compile: bool = setting(False, "use torch.compile")
    checkpoint_every: int = setting(help="steps between checkpoints", limits=(1, MAX_STEPS))
    keep: int = setting(2, "checkpoints kept", limits=(2, MAX_STEPS))
    eval_every: int = setting(0, "0 evaluates only at the end", limits=(0, MAX_STEPS))
    cache: Path | None = setting(
        None, "for prepared data (default: ~/.cache/everyrank)", metavar="DIR"
    )
    synced_out: bool = setting(
        False, "nodes' own --out are merged between starts", action="store_true"
    )
    tracker: str | None = setting(None, "also log each step there", choices=TRACKERS)
    tensorboard: bool = setting(False, "the same as --tracker tensorboard", action="store_true")
    #: ``None`` leaves the choice to the trainer.
    prove: bool | None = setting(False, "compare the first steps and the export with one process")

    val_data: Path | None = setting(
        None,
        "held-out data (default: a part of --data)",
        metavar="PATH",
        heading="reading the data",
    )
    columns: str = setting("", "where the guess is wrong, or there is none", metavar="ROLE=NAME,…")
    max_skipped: float = setting(rows.DEFAULTS.max_skipped, "of a file's rows", limits=(0, 1))
    dry_run: bool = setting(False, "say how the data is read, and exit", action="store_true")

    # parse_config makes the flags of these: --preset, and those that the lessons have too.
    preset: str = "demo"
    steps: int
    data: Path | None = None
    out: Path | None = None
    nproc: int | None = None
    device: str = "auto"
    share_gpus: bool = False
    seed: int = 0
    timeout: float = 600.0

    @property
    def reading(self) -> rows.Options:
        return rows.Options(self.val_data, self.columns, self.max_skipped)

    @property
    def trackers(self) -> list[str]:
        chosen = (self.tracker, "tensorboard" if self.tensorboard else None)
        return [name for name in TRACKERS if name in chosen]

    @property
    def packages(self) -> list[str]:
        """What these settings need installed, beyond everyrank's own dependencies."""
        return self.trackers

    def default_ranks(self) -> int:
        """How many ranks to start with no ``--nproc`` and no GPU."""
        return 2

    def can_use(self, world_size: int) -> bool:
        """Whether to start that many ranks with no ``--nproc``, if there are GPUs for them."""
        return self.batch % world_size == 0

    def needs_nccl(self) -> bool:
        """Whether the ranks cannot share a GPU over gloo, as those of a device mesh cannot."""
        return False


AnyConfig = TypeVar("AnyConfig", bound=Config)


def parse_config(
    argv: Sequence[str], program: str, presets: Mapping[str, AnyConfig], data_help: str
) -> AnyConfig:
    """The preset that ``--preset`` names, or else the first, with the other flags applied to it."""
    names, preset_flag = list(presets), Parser(add_help=False)
    preset_flag.add_argument(
        "--preset", type=str.lower, choices=names, default=names[0], help="default: %(default)s"
    )
    preset = presets[preset_flag.parse_known_args(argv)[0].preset]
    parents = [preset_flag, flags.parser_for(type(preset))]
    values = flags.parse(
        argv,
        program=program,
        nproc="one for each GPU, or 2",
        timeout=preset.timeout,
        steps=preset.steps,
        max_steps=MAX_STEPS,
        data=data_help,
        own=Parser(add_help=False, parents=parents),
        defaults=argparse.Namespace(**vars(preset)),
    )
    return type(preset)(**vars(values))

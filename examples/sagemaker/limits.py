"""What SageMaker accepts: instance types, versions of torch, SMDDP, and the names of things."""

import argparse
import difflib
import re
from collections.abc import Iterable

from torch.distributed.run import get_args_parser

from everyrank import BadInput
from everyrank.recipes.flags import matching

_G4 = {"xlarge": 1, "2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "16xlarge": 1, "12xlarge": 4}
_G5 = _G4 | {"24xlarge": 4, "48xlarge": 8}
_G7 = {"2xlarge": 1, "4xlarge": 1, "8xlarge": 1, "12xlarge": 2, "24xlarge": 4, "48xlarge": 8}
_CPU = ("", 0, {"xlarge": 0, "2xlarge": 0, "4xlarge": 0})
#: Each family's GPU, that GPU's memory in GB, and how many of them each size has.
_FAMILIES: dict[str, tuple[str, int, dict[str, int]]] = {
    "g4dn": ("T4", 16, _G4),
    "g5": ("A10G", 24, _G5),
    "g6": ("L4", 24, _G5),
    "g6e": ("L40S", 48, _G5),
    "g7": ("RTX PRO 4500", 32, _G7),
    "g7e": ("RTX PRO 6000", 96, _G7),
    "p4d": ("A100-40GB", 40, {"24xlarge": 8}),
    "p4de": ("A100-80GB", 80, {"24xlarge": 8}),
    "p5": ("H100", 80, {"4xlarge": 1, "48xlarge": 8}),
    "p5e": ("H200", 141, {"48xlarge": 8}),
    "p5en": ("H200", 141, {"48xlarge": 8}),
    "p6-b200": ("B200", 180, {"48xlarge": 8}),
    "p6-b300": ("B300", 268, {"48xlarge": 8}),
    "m5": _CPU,
    "m6i": _CPU,
    "m7i": _CPU,
    "c5": _CPU,
    "c6i": _CPU,
    "c7i": _CPU,
}
#: The GPUs of each instance type. The images' CUDA 13 has dropped those of p2 and p3.
GPUS = {f"ml.{name}.{size}": n for name, row in _FAMILIES.items() for size, n in row[2].items()}
TORCH_VERSIONS = ("2.11", "2.12", "2.13", "2.14")
SMDDP_TORCH, SMDDP_TYPES = "2.4.1", ("ml.p4d.24xlarge", "ml.p4de.24xlarge")
role = matching(
    r"arn:aws[a-z-]*:iam::\d{12}:role/[\w+=,.@/-]{1,576}", "arn:aws:iam::ACCOUNT:role/NAME"
)


def gpu_of(instance_type: str) -> tuple[str, int]:
    """Its name, and its memory in GB."""
    return _FAMILIES[instance_type.split(".")[1]][:2]


def ranks_per_host(instance_type: str, asked: int | None) -> int:
    if instance_type not in GPUS:
        near = difflib.get_close_matches(instance_type, GPUS, cutoff=0)
        raise BadInput(
            f"{instance_type!r} is not an instance type that this recipe knows. The nearest are "
            f"{', '.join(near)}. limits.py has them all, and takes new ones."
        )
    if asked and 0 < (gpus := GPUS[instance_type]) < asked:
        raise BadInput(f"--per-host {asked}: {instance_type} has GPUs for {gpus} rank(s).")
    return asked or GPUS[instance_type] or 1


def image(flags: argparse.Namespace) -> dict[str, str]:
    """The arguments from which the SDK finds the image in the job's region."""
    if flags.backend == "nccl":
        if flags.torch not in (None, *TORCH_VERSIONS):
            raise BadInput(f"--torch must be one of {', '.join(TORCH_VERSIONS)} with NCCL.")
        return {"framework": "pytorch-amzn2023", "version": flags.torch or TORCH_VERSIONS[-1]}
    if flags.instance_type not in SMDDP_TYPES:
        raise BadInput(
            f"under torchrun, SMDDP works on {' and '.join(SMDDP_TYPES)} only, "
            f"not on {flags.instance_type}. Use --backend nccl."
        )
    if flags.torch not in (None, SMDDP_TORCH):
        raise BadInput(
            f"SMDDP's last release is for torch {SMDDP_TORCH}, not {flags.torch}. "
            "Leave out --torch, or use --backend nccl."
        )
    if not flags.script:
        raise BadInput(
            f"SMDDP needs torch {SMDDP_TORCH}, and the trainers need {TORCH_VERSIONS[0]} or newer. "
            f"Use --backend nccl, or give a --script of your own that runs on {SMDDP_TORCH}."
        )
    return {"framework": "pytorch-smp", "version": SMDDP_TORCH, "container_version": "cu121"}


def pass_torchrun(names: Iterable[str]) -> None:
    """The SDK puts the hyperparameters on torchrun's command line, with no ``--`` before them."""
    own = set(re.findall(r"--([\w-]+)", get_args_parser().format_help()))
    for name in names:
        longer = sorted(flag for flag in own if flag.startswith(name))
        if len(longer) > 1 and name not in own:
            raise BadInput(
                f"torchrun would take --{name} for an unclear short form of its own "
                f"--{longer[0]} or --{longer[-1]}. Give that flag a longer name."
            )


def s3_uri(text: str) -> str:
    scheme = re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/.*)?", text)
    # The API allows 1,024 characters, and the SDK adds the job's name and more.
    if not scheme or not text.isprintable() or len(text.encode()) > 768:
        raise argparse.ArgumentTypeError(
            f"{text[:80]!r} must be s3://bucket or s3://bucket/prefix, in one line of 768 bytes"
        )
    return text


def channel(text: str) -> tuple[str, str]:
    name, _, uri = text.partition("=")
    # The SDK makes the name of a shell variable out of it, and has two channels of its own.
    taken = ("code", "sm_drivers", "program")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name) or name in taken:
        raise argparse.ArgumentTypeError(
            f"{text[:80]!r} must be NAME=s3://…, with a NAME of lower-case letters, digits and _ "
            "that is not code, sm_drivers or program"
        )
    return name, s3_uri(uri)


def keep_apart(channels: list[tuple[str, str]], home: str) -> None:
    """To S3 a prefix is text, not a folder: ``s3://bucket/book`` also holds ``books/…``."""
    for name, uri in channels:
        if home.startswith(uri if uri.count("/") > 2 else f"{uri}/"):
            raise BadInput(
                f"--channel {name} includes {home}, so the job's own code and checkpoints would "
                "be read as data. Change --name or --s3, or give a narrower prefix."
            )


def environment(variables: dict[str, str], secrets: list[str]) -> dict[str, str]:
    if len(variables) + len(secrets) > 99:  # submit.py may add one, and 100 is the limit
        raise BadInput("a job can have 99 of --env and --secret at most.")
    for name, value in variables.items():
        if len(value) > 512:
            raise BadInput(f"--env {name} is over SageMaker's limit of 512 characters.")
    return variables

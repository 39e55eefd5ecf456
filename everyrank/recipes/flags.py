"""The flags that every recipe takes, and types for text that goes into a platform's files."""

import argparse
import os
import re
from collections.abc import Callable

from everyrank.flags import path
from everyrank.gpus import GPUS
from everyrank.recipes import variables

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
#: As the OCI distribution specification has it: a registry, a path, a tag and a digest.
_IMAGE = re.compile(
    rf"(?:[a-zA-Z0-9.-]+(?::\d+)?/)?{_PART}(?:/{_PART})*"
    r"(?::\w[\w.-]{0,127})?(?:@sha256:[0-9a-f]{64})?",
    re.ASCII,
)


def one_line(text: str) -> str:
    """An argparse type for text that goes into a script or a manifest."""
    if not text.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} has a line break or a control character")
    return text


def matching(pattern: str, example: str) -> Callable[[str], str]:
    """An argparse type for text of that form, such as a cloud's name for something."""

    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"{text[:80]!r} is not like {example}")
        return text

    return parse


def job_name(text: str) -> str:
    """An argparse type for a name that Slurm, Kubernetes and SageMaker all accept."""
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} must be up to 40 lower-case letters, digits and dashes, "
            "start with a letter and not end with a dash"
        )
    return text


def cluster_path(text: str) -> str:
    """An argparse type for a path on the cluster, which this machine cannot resolve."""
    if not one_line(text).startswith("/"):
        raise argparse.ArgumentTypeError(f"{text!r} must be a full path on the cluster, from /")
    return text.rstrip("/") or "/"


def image_name(text: str) -> str:
    """An argparse type for the name of a container image."""
    if len(text) > 512 or text.startswith(("-", ".")) or not _IMAGE.fullmatch(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not like REGISTRY/NAME:TAG")
    return text


def gpu_name(text: str) -> str:
    """An argparse type for a GPU of the planner's table."""
    names = {name.lower(): name for name in GPUS}
    if text.lower() not in names:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(GPUS)}")
    return names[text.lower()]


def job_flags(default_trainer: str) -> argparse.ArgumentParser:
    """The flags that every recipe takes, and those after ``--``. Add the recipe's own."""
    flags = argparse.ArgumentParser(add_help=False)
    add = flags.add_argument
    add(
        "--trainer",
        metavar="NAME|DIR",
        help=f"one of ours, or the folder of your copy (default: {default_trainer})",
    )
    add("--script", type=path, metavar="FILE", help="any torchrun script, in place of a trainer")
    add(
        "--include",
        type=one_line,
        action="append",
        default=[],
        metavar="PATH",
        help="also ship this small file, folder or pattern of your project",
    )
    add(
        "--env",
        type=variables.assignment,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a variable on every rank",
    )
    add(
        "--secret",
        type=variables.secret_name,
        action="append",
        default=[],
        metavar="NAME",
        help="pass a variable, such as HF_TOKEN, whose value must be in no file",
    )
    add(
        "--simulate",
        action=argparse.BooleanOptionalAction,
        default=os.environ.get("EVERYRANK_SIMULATE") != "0",
        help="first run the job on simulated GPUs, at its real size (default: yes)",
    )
    add("--name", type=job_name, default="everyrank", help="the job's (default: %(default)s)")
    add("arguments", nargs="*", type=one_line, metavar="-- FLAGS", help="for the trainer or script")
    flags.set_defaults(default_trainer=default_trainer)
    return flags

"""The RayJob's command line: its flags, and how it gets through Kubernetes and a shell."""

import argparse
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from everyrank import BadInput, recipes
from everyrank.flags import Parser, number, path
from everyrank.recipes.workload import files_under, fingerprint

PROGRAM = ["python", "train.py"]
DEFAULT_TRAINER = "image_classifier"


def parse(words: Sequence[str]) -> argparse.Namespace:
    """``train.py``'s flags. In the result, ``arguments`` is all that your code gets."""
    parser = Parser(prog="train.py", description="Run a trainer or a script with Ray Train.")
    add = parser.add_argument
    add("--workers", type=number(int, 1, 4096), required=True, metavar="N", help="ranks in all")
    add("--device", choices=["cpu", "cuda"], required=True)
    add("--out", type=path, required=True, metavar="DIR", help="a folder that all pods share")
    add("--wait", type=number(int, 1, 86_400), default=1200, metavar="S", help="for the workers")
    add("--restarts", type=number(int, 0, 1000), default=3, metavar="N", help="default: 3")
    add("--trainer", default=DEFAULT_TRAINER, metavar="NAME|DIR", help="default: %(default)s")
    add("--script", metavar="FILE", help="a torchrun script, in place of a trainer")
    add("--imports", action="append", default=[], metavar="DIR", help="for its PYTHONPATH")
    add("--fingerprint", metavar="HASH", help="of your code, to notice an image with older code")
    add("arguments", nargs="*", metavar="-- FLAGS", help="for the trainer or the script")
    job = parser.parse_args(words)
    if not job.script:
        job.arguments += ["--device", job.device, "--out", str(job.out)]
    return job


def workload_flags(workload: recipes.Workload) -> list[str]:
    """The flags with which ``train.py`` finds that code in the image."""
    if workload.is_installed:
        return [] if workload.name == DEFAULT_TRAINER else ["--trainer", workload.name]
    if workload.is_trainer:
        return ["--trainer", f"./{recipes.PROGRAM}", "--fingerprint", workload.fingerprint]
    script = f"{recipes.PROGRAM}/{workload.project.entry}"
    imports = [f"--imports={folder}" for folder in workload.project.import_path]
    return ["--script", script, *imports, "--fingerprint", workload.fingerprint]


def workload_of(job: argparse.Namespace, folder: Path) -> recipes.Workload:
    """The code that the flags name. ``folder`` holds ``train.py``."""
    if job.script:
        found = recipes.find_script(folder / job.script)
    elif "/" in job.trainer:
        found = recipes.find_trainer(str(folder / job.trainer))
    else:
        return recipes.installed_trainer(job.trainer)
    program = folder / recipes.PROGRAM
    if job.fingerprint not in (None, fingerprint(files_under(program))):
        raise BadInput(
            f"{program} holds other code than this job was written for. Run the recipe "
            "again, and build and push the image under a new tag."
        )
    return found


def join(words: Sequence[str]) -> str:
    """A line that reaches ``train.py`` as exactly these words.

    KubeRay puts it in a container's arguments, where Kubernetes expands ``$(NAME)`` and ``$$``,
    inside quotes too. Only then does bash read it. ``shlex`` has put each ``$`` between single
    quotes, so two more after it hide it from Kubernetes, and bash drops them.
    """
    return shlex.join([*PROGRAM, *words]).replace("$", "$''")


def read(line: str) -> argparse.Namespace:
    """What ``train.py`` will make of a manifest's entrypoint."""
    line = line.strip()
    unquoted = re.sub(r"""\\.|'[^']*'|"[^"$`]*\"""", "", line)
    if found := re.search(r"\$[$(]|\n", line) or re.search(r"[$`;&|<>()*?#~]", unquoted):
        raise BadInput(f"Kubernetes or bash would act on the {found[0]!r} in the entrypoint.")
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise BadInput(f"the entrypoint is not a whole command: {error}.") from None
    if words[:2] != PROGRAM:
        raise BadInput(f"the entrypoint must start with: {shlex.join(PROGRAM)}")
    return parse(words[2:])

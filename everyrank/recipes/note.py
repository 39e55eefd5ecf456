"""``JOB.md``: what a job runs, and each step that is left to do by hand."""

import glob
import shlex
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from everyrank.recipes.project import LeftBehind, Project
from everyrank.recipes.workload import Workload
from everyrank.training import Config

#: Where the commands put what they fetch, in the job's folder.
RESULTS = "results"
BUILD_THE_IMAGE = (
    "First download everyrank's wheel into this folder, with the command on the recipe's page. The "
    "image installs it, and `image-requirements.txt`. Nodes do not pull a tag that they have, so "
    "give each new image a new tag with `--image`."
)


@dataclass(frozen=True)
class Step:
    """A part of ``JOB.md``."""

    title: str
    #: Markdown, with none of the reader's own words in it.
    text: str
    #: For a shell in the job's folder. They are shown as they are.
    commands: Sequence[str] = ()


def render(summary: str, program: str, project: Project | None, steps: Iterable[Step]) -> str:
    parts = ["# This job", _code_block([summary])]
    parts.append("Run the commands below in this folder, in order, in one bash shell.")
    for number, step in enumerate(steps, 1):
        parts += [
            f"## {number}. {step.title}",
            textwrap.fill(step.text, 100, break_on_hyphens=False),
        ]
        if step.commands:
            parts.append(_code_block(step.commands))
    if project:
        parts += [
            "## What is shipped",
            f"These files are in `{program}`:",
            _code_block(project.files),
        ]
        if project.left_behind:
            parts.append("The code or its flags also name these, which are not shipped:")
            parts.append(_code_block(f"{item.name}: {item.reason}" for item in project.left_behind))
            parts.append(
                "If the job reads a small one, run the recipe again with `--include`, or pass a "
                "token with `--secret`."
            )
        if project.other_imports:
            parts.append(
                "It imports these from outside the project. List any that the job's environment "
                "lacks in a `requirements.txt` beside the script, and run the recipe again."
            )
            parts.append(_code_block([" ".join(project.other_imports)]))
    return "\n\n".join(parts) + "\n"


def _code_block(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def input_steps(workload: Workload, config: Config | None, where: str) -> list[Step]:
    """The step for the paths on the cluster that the flags name, if they name any."""
    if not (paths := workload.cluster_inputs(config)):
        return []
    text = f"The job's flags name these paths. Put what it reads there, {where}."
    return [Step("Put the data in place", text, [f"# {path}" for path in paths])]


def copy_steps(workload: Workload, copy: Callable[[LeftBehind], str]) -> list[Step]:
    """The step for what the code looks for among its own files, and that is not shipped."""
    items = [] if workload.is_installed else workload.project.to_copy
    if not items:
        return []
    text = "The code looks for these among its own files. They are never shipped, so copy them."
    if not all(item.is_needed for item in items):
        text += " Leave out any that your flags keep it from reading."
    return [Step("Copy what the code reads", text, [copy(item) for item in items])]


def pack(folder: str | PurePosixPath, leave_out: Iterable[str] = ()) -> str:
    """A command that writes a folder to its output, without these paths inside it."""
    path = PurePosixPath(folder)
    excluded = (f"--exclude=./{glob.escape(f'{path.name}/{name}')}" for name in leave_out)
    return shlex.join(["tar", "-C", str(path.parent), "-cf", "-", *excluded, f"./{path.name}"])


def unpacked(command: str) -> str:
    """Pipe the archive that ``command`` writes into ``RESULTS``."""
    return f"mkdir -p {RESULTS} && {command} | tar -xf - -C {RESULTS}"


def pack_local(item: LeftBehind, project: Project) -> str:
    """A :func:`pack` of what stayed on this machine, under the name that the job looks for."""
    return shlex.join(["tar", "-C", str(project.base), "-chf", "-", f"./{item.name}"])


def result_archives(
    workload: Workload, out: str, program: str, outputs: Iterable[PurePosixPath]
) -> list[str]:
    """A :func:`pack` for each folder of the shared disk that may hold results, with no data."""
    if workload.is_trainer:
        return [pack(out, ["checkpoints", "ray"])]
    # A folder above `out` has other jobs' files and the caches too.
    others = [
        p for p in outputs if not p.is_relative_to(out) and p not in PurePosixPath(out).parents
    ]
    return [pack(out), *map(pack, others), pack(program, workload.project.data)]


def warn_of_lost_outputs(workload: Workload, shared: str) -> None:
    for path in workload.outputs:
        if not path.is_relative_to(shared):
            print(f"{path} is not on the shared disk, {shared}. What a pod writes there is lost.")

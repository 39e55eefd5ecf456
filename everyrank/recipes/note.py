"""``JOB.md``: what a job runs, and each step that is left to do by hand."""

import glob
import shlex
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from everyrank.recipes.project import Project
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


def copy_steps(project: Project, commands: Sequence[str]) -> list[Step]:
    """The step for what the code looks for among its own files: a command for each to copy."""
    text = "The code looks for these among its own files. They are never shipped, so copy them."
    if not all(item.is_needed for item in project.to_copy):
        text += " Leave out any that your flags keep it from reading."
    return [Step("Copy what the code reads", text, commands)] if commands else []


def piped_copy_steps(project: Project, receive: str) -> list[Step]:
    """The same, for a command that unpacks an archive in the job's copy of the code."""
    packs = (["tar", "-C", str(project.base), "-chf", "-", f"./{i.name}"] for i in project.to_copy)
    return copy_steps(project, [f"{shlex.join(pack)} | {receive}" for pack in packs])


def _pack(folder: str | PurePosixPath, leave_out: Iterable[str] = ()) -> str:
    """A command that writes a folder to its output, without these paths inside it."""
    path = PurePosixPath(folder)
    excluded = (f"--exclude=./{glob.escape(f'{path.name}/{name}')}" for name in leave_out)
    return shlex.join(["tar", "-C", str(path.parent), "-cf", "-", *excluded, f"./{path.name}"])


def fetch_step(
    workload: Workload,
    out: str,
    program: str,
    outputs: Iterable[PurePosixPath],
    on_the_cluster: Callable[[str], str],
) -> Step:
    """The step for each folder of the shared disk that may hold results, with no data."""
    text = f"The result goes to `{RESULTS}`."
    if workload.is_trainer:
        packs = [_pack(out, ["checkpoints", "ray"])]
    else:
        text += f" Its `{PurePosixPath(program).name}` has what the script wrote in its own folder."
        # A folder above `out` has other jobs' files and the caches too.
        above = PurePosixPath(out).parents
        others = [path for path in outputs if not path.is_relative_to(out) and path not in above]
        packs = [_pack(out), *map(_pack, others), _pack(program, workload.project.data)]
    commands = [
        f"mkdir -p {RESULTS} && {on_the_cluster(p)} | tar -xf - -C {RESULTS}" for p in packs
    ]
    return Step("Fetch the result", text, commands)


def warn_of_lost_outputs(workload: Workload, shared: str) -> None:
    for path in workload.outputs:
        if not path.is_relative_to(shared):
            print(f"{path} is not on the shared disk, {shared}. What a pod writes there is lost.")

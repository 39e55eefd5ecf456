"""Writing a job's folder: its own files, a copy of the named code, and ``JOB.md``."""

import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from everyrank.common.wording import listed
from everyrank.errors import BadInput
from everyrank.recipes import note, variables
from everyrank.recipes.project import Project
from everyrank.recipes.rehearsal import reserve_rehearsals
from everyrank.recipes.selection import JOB_NOTE
from everyrank.recipes.workload import Workload, files_under
from everyrank.runtime.run import Run

#: The folder that holds a job's copy of the code. `code` would hide a module of Python's own.
PROGRAM = "program"
_SHOWN = 12


def ship(
    run: Run,
    workload: Workload,
    files: Mapping[str, str | Path],
    steps: Iterable[note.Step],
    *,
    job: str = ".",
    program: str = PROGRAM,
    copy_ours: bool = False,
    sent_whole: str | None = None,
) -> None:
    """Write the job in place of an earlier one, and list what it ships.

    If that would replace a file which the recipe did not write, nothing is written.

    :param files: the platform's own, by their names: each one's text, or the file to copy.
    :param steps: what is left to do by hand, for ``JOB.md``.
    :param job: the job's folder in ``--out``. The other names are paths from there.
    :param program: the folder for the copy of the code.
    :param copy_ours: also copy one of our own trainers, which the cluster may not have installed.
    :param sent_whole: a folder that goes to the cluster with all that is in it, so that it must
        hold the job's files alone.
    """
    project = workload.project if copy_ours or not workload.is_installed else None
    if workload.is_installed:
        summary = f"The job runs everyrank's own {workload.name}. For a copy, give --trainer DIR."
    else:
        summary = f"The job runs a copy of {workload.entry}, as it is now."
    code_folder = run.out / job / (sent_whole or program)
    if workload.entry.is_relative_to(code_folder.resolve()):
        raise BadInput(
            f"{code_folder} is rewritten for each job, and holds your code. Change --out."
        )
    sources = list(workload.project.files.values())
    variables.refuse_secrets_in(run.flags, sources, workload.requirements(None))
    code = {f"{program}/{name}": file for name, file in project.files.items()} if project else {}
    contents = {**code, **files, JOB_NOTE: note.render(summary, program, project, steps)}
    contents = {str(PurePosixPath(job, name)): content for name, content in contents.items()}
    folders = [code_folder.relative_to(run.out).as_posix()] if project or sent_whole else []
    try:
        run.files.reserve([*folders, *contents])
        if workload.is_trainer:
            reserve_rehearsals(run)
        if sent_whole:
            _refuse_foreign_files(run, code_folder)
        run.files.claim(folders)
        _write(run, contents)
    except OSError as error:
        raise BadInput(f"could not write the job: {error}") from None
    print(summary)
    if project:
        _list(project)
    print(f"{JOB_NOTE} has each step that is left to do, through to fetching the result.")


def _refuse_foreign_files(run: Run, folder: Path) -> None:
    ours = run.files.recorded()
    for file in files_under(folder).values():
        if file.relative_to(run.out).as_posix() not in ours:
            raise BadInput(
                f"{file} is not one of the job's files, and would go to the cluster with them. "
                "Move it away, or change --out."
            )


def _write(run: Run, contents: Mapping[str, str | Path]) -> None:
    with tempfile.TemporaryDirectory(prefix=".job-", dir=run.out) as staging:
        for name, content in contents.items():
            (path := Path(staging, name)).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                path.write_text(content, encoding="utf-8")
            else:
                shutil.copyfile(content, path)
                path.chmod(path.stat().st_mode | (content.stat().st_mode & 0o111))
        run.files.move_in(Path(staging), "job")


def _list(project: Project) -> None:
    print(f"It ships {listed(project.files, _SHOWN)}.")
    needed = listed([item.name for item in project.left_behind if item.is_needed], _SHOWN)
    others = listed([item.name for item in project.left_behind if not item.is_needed], _SHOWN)
    if needed:
        print(f"It also reads these, which are not shipped, so copy them first: {needed}.")
    if others:
        print(f"Its code or its flags also name these, which are not shipped: {others}.")

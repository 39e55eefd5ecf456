"""For Slurm and Slinky: the steps from a written job to its result, through the login node."""

import shlex
from dataclasses import replace
from pathlib import PurePosixPath

from everyrank.recipes import note, slurm
from everyrank.recipes.note import Step
from everyrank.recipes.shipping import PROGRAM
from everyrank.training import Config

LOG_IN = Step(
    "Name the login node",
    "If you are on it, and all nodes see this folder, you can also run `sbatch job.sbatch` here.",
    ["read -rp 'The login node, as USER@HOST: ' login"],
)


def steps(job: slurm.SlurmJob, config: Config | None, folder: str | None = None) -> list[Step]:
    """They need the variable ``login``, for ``ssh``.

    :param folder: the job's folder, if it is on the shared disk already. The commands up to the
        fetch are then for the login node itself.
    """
    workload, is_there = job.workload, folder is not None
    folder = folder or str(PurePosixPath(job.out).parent / "jobs" / job.name)

    def in_the_folder(command: str) -> str:
        return command if is_there else _over_ssh(f"cd {shlex.quote(folder)} && {command}")

    found = [] if is_there else [_send(job, folder)]
    found += note.piped_copy_steps(workload.project, in_the_folder(f"tar -xf - -C {PROGRAM}"))
    found += note.input_steps(workload, config, "on a disk that all nodes share")
    if job.requirements:
        install = [job.python, slurm.INSTALLER.name, f"{job.out}.work/venv"]
        text = (
            "The job installs `job-requirements.txt` when it starts, into an environment of its "
            "own. If the nodes have no internet, do that first"
        )
        where = "from inside the container:" if job.container else "on the login node:"
        found.append(Step("Install", f"{text}, {where}", [in_the_folder(shlex.join(install))]))
    found.append(_submit(job, folder, is_there))
    watch = f"squeue --me; tail {job.name}-*.out"
    text = "The job is done when it has left the queue. If it failed, run `everyrank diagnose` on "
    found.append(Step("Wait", f"{text}its log.", [in_the_folder(watch)]))
    fetch = note.fetch_step(workload, job.out, f"{folder}/{PROGRAM}", workload.outputs, _over_ssh)
    text = "Run this on your own machine, with `login` set to your USER@HOST."
    found.append(replace(fetch, text=f"{text} {fetch.text}") if is_there else fetch)
    text = "Once the result loads, you may delete the job's logs, downloads and prepared data."
    found.append(Step("Clean up", text, [in_the_folder(f"rm -r {shlex.quote(job.out)}.work")]))
    return found


def _over_ssh(command: str) -> str:
    return f'ssh "$login" {shlex.quote(command)}'


def _send(job: slurm.SlurmJob, folder: str) -> Step:
    names = [*slurm.files(job), *([] if job.workload.is_installed else [PROGRAM])]
    unpack = _over_ssh(f"mkdir -p {shlex.quote(folder)} && tar -xf - -C {shlex.quote(folder)}")
    text = "It goes to a disk that all nodes share. The job reads its files there at each start."
    return Step("Copy the job", text, [f"tar -cf - {' '.join(names)} | {unpack}"])


def _submit(job: slurm.SlurmJob, folder: str, is_there: bool) -> Step:
    text = "Add `--partition` and `--account` after `sbatch` if your cluster asks for them."
    submit = f"sbatch {slurm.TEMPLATE.name}"
    if job.secrets:
        text += (
            f" First export {', '.join(job.secrets)} in this shell. `sbatch` hands its own "
            "variables to the job, so no value is in a file or on a command line."
        )
    if is_there:
        return Step("Submit", text, [submit])
    command = f"cd {shlex.quote(folder)} && {submit}"
    if not job.secrets:
        return Step("Submit", text, [_over_ssh(command)])
    values = " ".join(f'"${name}"' for name in job.secrets)
    receive = "".join(f'IFS= read -rd "" {name} && export {name} && ' for name in job.secrets)
    return Step("Submit", text, [rf"printf '%s\0' {values} | {_over_ssh(receive + command)}"])

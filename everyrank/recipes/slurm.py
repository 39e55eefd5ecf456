"""For Slurm and Slinky: filling in job.sbatch, and asking bash what the result would start."""

import argparse
import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch.distributed.run import get_args_parser

from everyrank.errors import BadInput
from everyrank.flags import Parser
from everyrank.recipes import install, named
from everyrank.recipes.flags import one_line
from everyrank.recipes.shipping import PROGRAM
from everyrank.recipes.workload import Workload, find_script, find_trainer
from everyrank.training import Config

TEMPLATE = Path(__file__).with_name("job.sbatch")
#: What ``hostname`` answers while a script is read back.
FIRST_NODE = "first-node"
_STAND_INS = rf"""
srun() {{ printf '%s\0' "$@" >&3; printf '\n\0' >&3; }}
hostname() {{ if (($#)); then echo 127.0.1.1; else echo {FIRST_NODE}; fi; }}
mkdir() {{ :; }}; find() {{ :; }}; module() {{ :; }}; scancel() {{ :; }}; scontrol() {{ :; }}
exec 3>&1 >&2
source "$0"
"""
INSTALLER = Path(install.__file__)


@dataclass(frozen=True)
class SlurmJob:
    name: str
    nodes: int
    #: On each node. With none, a node runs one rank on its CPUs.
    gpus: int
    cpus: int
    minutes: int
    #: How long before the time limit the trainer is told to save.
    save_seconds: int
    python: str
    out: str
    workload: Workload
    arguments: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    #: The words between ``srun`` and the command.
    container: Sequence[str] = ()
    #: The names of the variables that the shell which submits the job must have.
    secrets: Sequence[str] = ()
    #: The lines of a requirements file, which the job installs when it starts.
    requirements: str = ""

    @property
    def device(self) -> str:
        """The ``--device`` among a trainer's flags. A script's flags mean nothing to us."""
        parser = Parser(add_help=False)
        parser.add_argument("--device", type=str.lower, default="auto")
        arguments = self.arguments if self.workload.is_trainer else []
        return parser.parse_known_args(arguments)[0].device

    @property
    def device_type(self) -> str:
        """Never ``auto``, with which a job that lost its GPUs would go on, on CPUs."""
        return "cuda" if self.gpus and self.device != "cpu" else "cpu"

    @property
    def added_arguments(self) -> list[str]:
        """What the job script puts after ``arguments``."""
        return ["--device", self.device_type, "--out", self.out] if self.workload.is_trainer else []


@dataclass(frozen=True)
class Launch:
    """One ``srun`` of a script."""

    #: Its own options, and the container's command.
    srun: list[str]
    python: str
    #: As torchrun's own parser reads them.
    torchrun: argparse.Namespace

    @property
    def ranks(self) -> int:
        return int(self.torchrun.nnodes) * int(self.torchrun.nproc_per_node)

    @property
    def arguments(self) -> list[str]:
        """What follows ``everyrank run NAME``, or the script's name."""
        return self.torchrun.training_script_args[2 if self.torchrun.module else 0 :]

    @property
    def workload(self) -> Workload:
        if self.torchrun.module:
            return find_trainer(self.torchrun.training_script_args[1])
        return find_script(Path(self.torchrun.training_script))


def word(text: str) -> str:
    """An argparse type for a value that a command in the script gets as one word."""
    if not one_line(text).strip() or text.startswith(("-", "~")):
        raise argparse.ArgumentTypeError(f"{text!r} must not be empty, or begin with - or ~")
    return text


def refuse_mistakes(job: SlurmJob, folder: Path) -> None:
    # Slurm may send the signal up to a minute early.
    if job.minutes * 60 < job.save_seconds + 120:
        raise BadInput(
            f"--minutes {job.minutes} leaves no time to train before the save, which begins "
            f"{job.save_seconds} seconds before the limit. Raise it, or lower --save-seconds."
        )
    if job.device == "cuda" and not job.gpus:
        raise BadInput("the trainer's --device is cuda, but the job asks for no GPU.")
    if job.cpus < job.gpus:
        raise BadInput(f"{job.gpus} ranks on a node need at least as many CPUs, not {job.cpus}.")
    if folder.is_relative_to(job.out):
        raise BadInput(
            f"--out {folder} is for the job's files, and {job.out} for its results, from --shared "
            "and --name. Keep them apart."
        )
    in_use = set(re.findall(r"\b([a-z_]+|LOGS)=", TEMPLATE.read_text(encoding="utf-8-sig")))
    if taken := sorted(in_use & {*job.variables, *job.secrets}):
        raise BadInput(f"the job script has a variable {taken[0]} of its own. Use another name.")
    require_log_folder("--out", str(folder))


def files(job: SlurmJob) -> dict[str, str | Path]:
    """The job script, and what it installs the job's requirements with."""
    found: dict[str, str | Path] = {TEMPLATE.name: render(job)}
    if job.requirements:
        found |= {INSTALLER.name: INSTALLER, install.REQUIREMENTS.name: job.requirements}
    return found


def render(job: SlurmJob) -> str:
    """A filled-in copy of job.sbatch."""
    options = {"job-name": job.name, "nodes": job.nodes, "gpus-per-node": job.gpus}
    options |= {"cpus-per-task": job.cpus, "time": job.minutes}
    options |= {"signal": f"B:USR1@{job.save_seconds}"}
    variables = {"NCCL_DEBUG": "WARN", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": job.save_seconds}
    variables |= job.variables
    values = {f"#SBATCH --{name}": str(value) for name, value in options.items()}
    project = job.workload.project
    code = job.workload.name if job.workload.is_installed else f"{PROGRAM}/{project.entry}"
    trainer, script = (code, "") if job.workload.is_trainer else ("", code)
    texts = {"python": job.python, "out": job.out, "trainer": trainer, "script": script}
    values |= {name: shlex.quote(text) for name, text in texts.items()}
    values |= {"device": job.device_type, "arguments": _array(job.arguments)}
    values |= {"variables": _array([f"{name}={value}" for name, value in variables.items()])}
    values["container"] = _array(job.container)
    values["secrets"] = _array(job.secrets)
    values["imports"] = shlex.quote(":".join(project.import_path))
    values["installer"] = shlex.quote(INSTALLER.name if job.requirements else "")

    lines = []
    for line in TEMPLATE.read_text(encoding="utf-8-sig").splitlines():
        if (key := line.partition("=")[0]) in values:
            line = f"{key}={values.pop(key)}"
        if line != "#SBATCH --gpus-per-node=0":
            lines.append(line)
    if values:
        raise BadInput(f"{TEMPLATE} has no line that begins with {next(iter(values))}=")
    return "\n".join(lines) + "\n"


def require_log_folder(flag: str, folder: str) -> None:
    """Slurm treats the whole path of the log as a pattern, with the folder of the submission."""
    if re.search(r"[%\\]", folder):
        raise BadInput(
            f"{flag} {folder!r} has a % or a backslash, which Slurm would replace in the path of "
            "the job's log. Choose another folder."
        )


def _array(words: Sequence[str]) -> str:
    """A bash array, with new lines only before flags and variables."""
    lines = [""]
    for word in words:
        if len(lines[-1] + word) > 70 and (word.startswith("--") or "=" in word):
            lines.append("")
        lines[-1] += " " + shlex.quote(word)
    return "(" + "\n ".join(lines)[1:] + ")"


def read_back(path: Path) -> list[Launch]:
    """Run the script in bash, with stand-ins for Slurm's commands that only note their words."""
    text = path.read_text(encoding="utf-8")
    options = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)", text, re.MULTILINE))
    nodes = int(options["nodes"])
    tasks = options.get("ntasks", nodes * int(options.get("ntasks-per-node", 1)))
    slurm = {"JOB_ID": 1, "JOB_NUM_NODES": nodes, "NTASKS": tasks, "NODEID": 0, "PROCID": 0}
    slurm["CPUS_PER_TASK"] = options["cpus-per-task"]
    slurm["SUBMIT_DIR"] = path.parent.absolute()
    slurm["GPUS_PER_NODE"] = options.get("gpus-per-node", "")
    env = {"PATH": os.defpath, **{f"SLURM_{name}": str(value) for name, value in slurm.items()}}
    for names in re.findall(r"^secrets=\((.*?)\)", text, re.MULTILINE | re.DOTALL):
        env |= dict.fromkeys(names.split(), "a stand-in")
    done = subprocess.run(
        ["bash", "-c", _STAND_INS, path], env=env, capture_output=True, encoding="utf-8", timeout=30
    )
    if done.returncode:
        raise BadInput(f"{path} stops with: {done.stderr.strip().removeprefix('error: ')}")
    launches = []
    for call in done.stdout.split("\0\n\0")[:-1]:
        words = call.split("\0")
        if "torch.distributed.run" in words:
            at = words.index("torch.distributed.run")
            torchrun = get_args_parser().parse_args(words[at + 1 :])
            launches.append(Launch(words[: at - 2], words[at - 2], torchrun))
    if not launches:
        raise BadInput(f"{path} never calls srun with python -m torch.distributed.run.")
    return launches


def require_full_paths(workload: Workload, config: Config | None, folder: Path) -> None:
    """Refuse a trainer's input that is named from the current folder, where no job starts."""
    inputs = workload.inputs(config)
    for flag, value in named.values_of(workload.given):
        is_here = flag in inputs and not os.path.isabs(value) and os.path.exists(value)
        if is_here and not (workload.is_installed and (folder / value).exists()):
            raise BadInput(
                f"{flag} {value} is a path from this folder, and the job starts in another. "
                "Give its full path on the cluster."
            )


def require_inside(shared: str, config: Config, workload: Workload) -> None:
    """Refuse a trainer's input files and ``--cache`` where a container would not see them."""
    for flag, path in (workload.inputs(config) | {"--cache": config.cache}).items():
        if path and not Path(os.path.normpath(path)).is_relative_to(shared):
            raise BadInput(f"{flag} {path} is outside {shared}, so the job would not see it.")


def changes(path: Path) -> str:
    """The lines of a filled-in script that the template does not have."""
    template = TEMPLATE.read_text(encoding="utf-8-sig").splitlines()
    return "\n".join(line for line in path.read_text("utf-8").splitlines() if line not in template)

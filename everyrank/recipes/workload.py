"""The code that a job runs: one of our trainers, an edited copy of one, or any torchrun script."""

import argparse
import ast
import hashlib
import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from everyrank import catalog
from everyrank.errors import BadInput
from everyrank.recipes import modules, named, requirements
from everyrank.recipes.project import Project, gather
from everyrank.training import Config, Settings

_LOCAL_FILE = (".json", ".pt", ".pth", ".py", ".safetensors")


@dataclass(frozen=True)
class Workload:
    """What ``--trainer`` or ``--script`` names."""

    #: The file that each rank runs.
    entry: Path
    #: A trainer also gets ``--device`` and ``--out``. A script gets only the flags that you give.
    is_trainer: bool
    #: One of ours, which is wherever everyrank is installed.
    is_installed: bool = False
    #: The flags after ``--``.
    given: Sequence[str] = field(default=(), compare=False)
    #: The values of ``--include``.
    include: Sequence[str] = field(default=(), compare=False)

    @property
    def name(self) -> str:
        return self.entry.parent.name if self.is_trainer else self.entry.name

    @cached_property
    def project(self) -> Project:
        """What a job gets of its files. Raises :class:`BadInput` if it plainly could not start."""
        folder = self.entry.parent
        root = folder if self.is_trainer else modules.project_root(folder)
        return gather(self.entry, root, () if self.is_installed else self.given, self.include)

    @property
    def fingerprint(self) -> str:
        """A hash of the files that are shipped."""
        return fingerprint(self.project.files)

    def is_copied_to(self, entry: Path) -> bool:
        """Whether ``entry`` is a copy of the entry, with a copy of each other file in its place."""
        if not entry.as_posix().endswith(f"/{self.project.entry}"):
            return False
        base = entry.parents[self.project.entry.count("/")]
        copies = {name: base / name for name in self.project.files if (base / name).is_file()}
        return fingerprint(copies) == self.fingerprint

    @property
    def outputs(self) -> list[PurePosixPath]:
        """The full paths that a script is given to write to, going by its flags' names."""
        values = [] if self.is_trainer else named.values_of(self.given)
        paths = (v for flag, v in values if named.is_for_output(flag) and v.startswith("/"))
        found = dict.fromkeys(PurePosixPath(os.path.normpath(path)) for path in paths)
        return [path for path in found if path.name]

    def inputs(self, config: Config | None) -> dict[str, Path]:
        """The files that a trainer's job reads, by their flags, without a copy's own files."""
        folder, found = self.entry.parent, {}
        for name in config.PATHS if config else ():
            value = getattr(config, name)
            if isinstance(value, str):  # a name on the Hugging Face Hub is no file
                file = named.without_function(value)
                is_path = file.startswith(("/", "./", "../", "~")) or file.endswith(_LOCAL_FILE)
                value = Path(file) if is_path else None
            if not value or name in ("out", "cache", "server"):
                continue
            path = folder / value
            if self.is_installed or not (path.is_relative_to(folder) and path.exists()):
                found[f"--{name.replace('_', '-')}"] = value
        return found

    def cluster_inputs(self, config: Config | None) -> list[str]:
        """The paths that the job may read on the cluster, each after its flag."""
        if config:
            return [f"{flag} {path}" for flag, path in self.inputs(config).items()]
        values = named.values_of(self.given)
        inputs = [(flag, v) for flag, v in values if v[0] == "/" and not named.is_for_output(flag)]
        return [f"{flag} {value}".strip() for flag, value in inputs]

    def refuse_paths_of_this_machine(self, shared: str) -> None:
        """For a cluster that has none of this machine's folders, unless under ``shared``."""
        for flag, value in [] if self.is_installed else named.values_of(self.given):
            path = Path(value)
            if path in self.project.files.values() and not path.is_relative_to(shared):
                raise BadInput(
                    f"{flag} {value} is a path on this machine. The script starts in its own "
                    f"folder, so give {os.path.relpath(value, self.entry.parent)}.".strip()
                )

    @contextmanager
    def imported(self, module: str) -> Iterator[Any]:
        """One of the trainer's modules. Its refusals, inside, get the trainer's name in front."""
        with catalog.Program(self.entry.parent).importable():
            try:
                found = importlib.import_module(module)
            except Exception as error:  # an edited copy can raise anything
                raise BadInput(
                    f"cannot import {self.entry.parent / module}.py: {error!r}"
                ) from None
            try:
                yield found
            except BadInput as error:
                raise BadInput(f"{self.name}: {error}") from None

    def arguments(self, default: Sequence[str] = (), also_set: Sequence[str] = ()) -> list[str]:
        """The flags after ``--``, or else ``default``. Refuses a trainer's that the recipe sets."""
        for word in self.given if self.is_trainer else ():
            if (flag := word.partition("=")[0]) in ("--out", "--nproc", *also_set):
                raise BadInput(f"the recipe sets the trainer's {flag}. Leave it out after --.")
        return list(self.given or default)

    def config(self, arguments: Sequence[str], world_size: int) -> Config | None:
        """The flags as the trainer will read them on ``world_size`` ranks. None for a script.

        Raises :class:`BadInput` now for what it would refuse there, after the wait in the queue.
        """
        if not self.is_trainer:
            return None
        settings: Settings[Any]
        # A copy starts in its own folder, so the paths in its flags are from there.
        folder = Path() if self.is_installed else self.entry.parent
        with self.imported("settings") as settings, chdir(folder):
            return settings.validate(settings.parse(arguments), world_size)

    def requirements(self, config: Config | None) -> str:
        """What the job needs installed: its ``requirements.txt``, and what its flags ask for."""
        own = self.project.requirements
        lines = [*(requirements.lines_of(own) if own else []), *(config.packages if config else [])]
        return "".join(f"{line}\n" for line in lines)

    def has_preset(self, name: str) -> bool:
        if not self.is_trainer:
            return False
        with self.imported("settings") as settings:
            return name in settings.PRESETS


def files_under(folder: Path) -> dict[str, Path]:
    """By their paths from ``folder``, without Python's compiled ones."""
    found = {path.relative_to(folder): path for path in folder.rglob("*") if not path.is_dir()}
    return {name.as_posix(): p for name, p in found.items() if "__pycache__" not in name.parts}


def fingerprint(files: Mapping[str, Path]) -> str:
    """A hash of their names and contents."""
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _defines(file: Path, function: str) -> bool:
    body = _parse(file).body if file.is_file() else []
    return any(isinstance(node, ast.FunctionDef) and node.name == function for node in body)


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), file.name)
    except (OSError, SyntaxError, ValueError) as error:
        raise BadInput(f"{file} cannot run: {error}") from None


def installed_trainer(name: str) -> Workload:
    return Workload(_trainers_entry(catalog.find(name).main), is_trainer=True, is_installed=True)


def find_trainer(name: str) -> Workload:
    """The trainer in that folder, if there is one, or else ours of that name."""
    path = Path(name).expanduser()
    entry = path if path.name == "main.py" else path / "main.py"
    if entry.is_file():
        return Workload(_trainers_entry(entry.resolve()), is_trainer=True)
    if path.name != name or name == "..":  # a misspelt path must not turn into ours
        raise BadInput(f"--trainer {name} is not a folder with a main.py.")
    return installed_trainer(name)


def _trainers_entry(entry: Path) -> Path:
    _parse(entry)
    if not catalog.Program(entry.parent).is_trainer:
        raise BadInput(
            f"{entry.parent.name} is not a trainer or a copy of one. For any other torchrun "
            f"script, give --script {entry}"
        )
    # The recipes import a trainer to check and rehearse it. Without a main, that would train.
    if not (_defines(entry, "main") and _defines(entry.with_name("settings.py"), "validate")):
        raise BadInput(
            f"{entry.parent} lacks a trainer's form: a function main in main.py, and validate in "
            f"settings.py. To run it as any other torchrun script, give --script {entry}"
        )
    return entry


def find_script(file: Path) -> Workload:
    if not file.is_file():
        raise BadInput(f"--script {file} is not a file.")
    _parse(file)
    return Workload(file.resolve(), is_trainer=False)


def named_workload(flags: argparse.Namespace) -> Workload:
    """What the flags of :func:`job_flags` name."""
    if flags.script and flags.trainer:
        raise BadInput("give --trainer or --script, and not both.")
    if not (flags.script or flags.trainer) and catalog.Program(Path()).is_trainer:
        raise BadInput(
            "this folder holds a copy of a trainer. Say which code the job runs: --trainer . for "
            f"the copy, or --trainer {flags.default_trainer} for ours."
        )
    trainer = flags.trainer or flags.default_trainer
    found = find_script(flags.script) if flags.script else find_trainer(trainer)
    workload = replace(found, given=flags.arguments, include=flags.include)
    if workload.is_installed and flags.include:
        raise BadInput(
            f"--include is for code of your own. Run `everyrank copy {workload.name} DIR`, put "
            "the file in that folder, and give --trainer DIR."
        )
    if both := sorted(dict(flags.env).keys() & flags.secret):
        raise BadInput(f"give {both[0]} to --env or to --secret, and not to both.")
    if workload.is_trainer and workload.project.entry != "main.py":
        raise BadInput(f"a trainer's files must be in its own folder, {workload.entry.parent}.")
    return workload

"""Which of a project's files a job gets, and which of those that it names stay behind."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from everyrank.errors import BadInput
from everyrank.recipes import kinds, named
from everyrank.recipes.modules import Modules
from everyrank.recipes.selection import Selection

REQUIREMENTS = "requirements.txt"


@dataclass(frozen=True)
class LeftBehind:
    """A file or folder that the code or its flags name, and that is not shipped."""

    path: Path
    #: Its path among the shipped files, where the job would look for it.
    name: str
    reason: str
    #: The job cannot do without it. Any other may be a default that the flags override.
    is_needed: bool


@dataclass(frozen=True)
class Project:
    """The files to ship, by their paths from the lowest folder that holds them all."""

    #: That folder.
    base: Path
    entry: str
    files: dict[str, Path]
    left_behind: list[LeftBehind]
    #: For ``PYTHONPATH``: the other folders that it imports from, as paths from the entry's.
    import_path: list[str]
    #: The top-level names that it imports and that are neither its own nor Python's.
    other_imports: list[str]
    requirements: Path | None

    @property
    def data(self) -> list[str]:
        """The names of the data sets that may be put among the shipped files by hand."""
        return [item.name for item in self.left_behind if item.reason == kinds.DATA]

    @property
    def to_copy(self) -> list[LeftBehind]:
        """Those that the job needs, and the data sets that it may need."""
        return [item for item in self.left_behind if item.is_needed or item.reason == kinds.DATA]


def gather(entry: Path, root: Path, arguments: Sequence[str], include: Sequence[str]) -> Project:
    """Raises :class:`BadInput` if the script, started in its own folder, plainly could not run."""
    modules = Modules(Selection(entry, root))
    try:
        modules.add(entry, is_main=True)
        modules.follow()
        for pattern in include:
            named.add_included(modules, pattern)
        given = {word.partition("=")[0] for word in arguments}
        defaults = [item for source in modules.sources.values() for item in source.defaults.items()]
        for spellings, value in defaults:
            if given.isdisjoint(spellings):
                named.add_value(modules, spellings[-1], value, is_given=False)
        for flag, value in named.values_of(arguments):
            named.add_value(modules, flag, value, is_given=True)
        if requirements := modules.selection.find(REQUIREMENTS):
            modules.add(requirements)
        modules.follow()
        named.add_named_by_code(modules)
    except OSError as error:
        raise BadInput(f"cannot read the files of {entry.name}: {error}") from None
    return _project(modules)


def _project(modules: Modules) -> Project:
    selection = modules.selection
    behind = _worth_listing(selection)
    parents = [path.parent for path in (*selection.files, *behind)]
    base = Path(os.path.commonpath([*parents, *modules.import_path]))
    # The root's requirements.txt counts only if the script uses files outside its own folder.
    folders = [selection.folder] if base == selection.folder else [selection.folder, selection.root]
    requirements = (folder / REQUIREMENTS for folder in folders)

    def name(path: Path) -> str:
        return path.relative_to(base).as_posix()

    return Project(
        base=base,
        entry=name(selection.entry),
        files={name(file): file for file in (selection.entry, *sorted(selection.files))},
        left_behind=[
            LeftBehind(path, name(path), selection.reasons[path], path in selection.needed)
            for path in behind
        ],
        import_path=[selection.relative(folder) for folder in modules.import_path],
        other_imports=sorted(modules.other_imports),
        requirements=next(filter(Path.is_file, requirements), None),
    )


def _worth_listing(selection: Selection) -> list[Path]:
    """A folder stands for the files in it. A package that a string happens to name is left out."""
    paths = {
        path
        for path, reason in selection.reasons.items()
        if path not in selection.files
        and not (reason == kinds.UNNAMED and selection.holds_shipped_files(path))
    }
    return sorted(p for p in paths if p in selection.needed or paths.isdisjoint(p.parents))

"""Following a script's imports through its project."""

import os
import re
import sys
from pathlib import Path

from everyrank.errors import BadInput
from everyrank.recipes import syntax
from everyrank.recipes.selection import Selection, normalized

ROOT_MARKS = ("pyproject.toml", "setup.py", ".git")


def project_root(folder: Path) -> Path:
    """The nearest folder with one of ``ROOT_MARKS``, or else the one above ``folder``'s package."""
    for candidate in (folder, *folder.parents):
        if Path.home().is_relative_to(candidate):
            break
        if any((candidate / mark).exists() for mark in ROOT_MARKS):
            return candidate
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return folder


class Modules:
    """Adds to a selection the modules that its code imports, and their packages' own files."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        #: The script's folder, and those that the code adds to ``sys.path``.
        self.search_path = [selection.folder]
        #: Where ``python -m`` and ``pip install -e`` find the project's packages.
        self.installed_path = [selection.root, selection.root / "src"]
        #: The folders of ``installed_path`` that something is imported from.
        self.import_path: list[Path] = []
        self.sources: dict[Path, syntax.Source] = {}
        self.packages: set[Path] = set()
        #: The top-level names that are neither the project's nor Python's.
        self.other_imports: set[str] = set()
        self._waiting: list[Path] = []

    @property
    def computes_imports(self) -> bool:
        return any(source.computed_imports for source in self.sources.values())

    def add(self, file: Path, is_main: bool = False) -> None:
        self.selection.add(file)
        if file.suffix == ".py" and file not in self.sources:
            self.sources[file] = syntax.read(file, is_main)
            self._waiting.append(file)

    def add_by_name(self, name: str) -> bool:
        """Returns whether the project has a module of that dotted name."""
        top = name.partition(".")[0]
        if top == "everyrank":  # each platform has its own way to install it
            return False
        installed = [] if top in sys.stdlib_module_names else self.installed_path
        for folder in self.search_path + installed:
            if self._add_from(folder, name):
                if folder not in self.search_path + self.import_path:
                    self.import_path.append(folder)
                return True
        return False

    def follow(self) -> None:
        """Add all that the files so far lead to."""
        while self._waiting:
            self._follow_file(self._waiting.pop(0))
            if not self._waiting and self.computes_imports:
                self._add_what_may_be_imported()

    def _add_what_may_be_imported(self) -> None:
        """A computed name may be that of any module of a package, or any string in its file."""
        for file in sorted(self.selection.files):
            self.add(file)
        for source in list(self.sources.values()):
            for text in sorted(source.mentions) if source.computed_imports else ():
                if all(map(str.isidentifier, text.split("."))) and not text.endswith(".py"):
                    self.add_by_name(text)

    def _follow_file(self, file: Path) -> None:
        source, selection = self.sources[file], self.selection
        for text in source.search_path:
            self._add_to_search_path(normalized(selection.folder / text))
        for use in source.imports:
            self._add_import(use, file)
        for pattern in source.computed_imports:
            self._add_matching(pattern)
        # Code that it runs without importing it: exec(open("configurator.py").read()), or a
        # subprocess whose path it builds from __file__.
        run = [use.name for use in source.reads] + sorted(filter(os.path.isabs, source.mentions))
        for text in run:
            code = selection.find(text) if text.endswith(".py") else None
            if code and code.is_file() and not selection.is_hidden(code):
                self.add(code, is_main=True)

    def _add_matching(self, pattern: str) -> None:
        """For ``import_module(f"models.{name}")``. A bare ``*`` would match the whole project."""
        if not re.fullmatch(r"\*?\w+\*?(\.\*?\w*\*?)*", pattern) or "**" in pattern:
            return
        for folder in self.search_path + self.installed_path:
            for path in sorted(folder.glob(pattern.replace(".", "/") + ".py")):
                self.add_by_name(".".join(path.relative_to(folder).with_suffix("").parts))

    def _add_to_search_path(self, folder: Path) -> None:
        """A folder just above or beside the script's is its project's, whatever the root was."""
        if not os.path.isdir(folder):
            return
        if not folder.is_relative_to(self.selection.root):
            wider = Path(os.path.commonpath([folder, self.selection.root]))
            if wider not in self.selection.folder.parents[:2] or Path.home().is_relative_to(wider):
                return
            self.selection.root = wider
        self.search_path.append(folder)

    def _add_import(self, use: syntax.Use, importer: Path) -> None:
        name = use.name.lstrip(".")
        level = len(use.name) - len(name)
        if level == 0:
            top = name.partition(".")[0]
            if not self.add_by_name(name) and top not in sys.stdlib_module_names:
                self.other_imports.add(top)
        elif importer == self.selection.entry and use.is_certain:
            raise BadInput(
                f"{importer.name} has the relative import {use.name}, which fails in a file that "
                "torchrun starts. Import it by its package's name."
            )
        elif level <= len(importer.relative_to(self.selection.root).parts):
            self._add_from(importer.parents[level - 1], name)

    def _add_from(self, folder: Path, name: str) -> bool:
        files = _files_of(name, folder)
        for file in files:
            self.add(file)
            # The script's own package is the whole project, of which only the imports go.
            if file.name == "__init__.py" and not self.selection.folder.is_relative_to(file.parent):
                self._add_package(file.parent)
        return bool(files)

    def _add_package(self, folder: Path) -> None:
        if any(map(folder.is_relative_to, self.packages)):
            return
        self.packages.add(folder)
        for file, reason in self.selection.contents(folder, is_a_package=True):
            if reason:
                self.selection.leave_behind(file, reason)
            else:
                self.selection.add(file)


def _files_of(dotted_name: str, folder: Path) -> list[Path]:
    """What importing that name from ``folder`` runs: each package's ``__init__.py``, and a module.

    The name may end in something that the module defines.
    """
    found = []
    for part in dotted_name.split("."):
        if not part.isidentifier():
            break
        if (folder / part / "__init__.py").is_file():
            found.append(folder / part / "__init__.py")
        elif (folder / f"{part}.py").is_file():
            return [*found, folder / f"{part}.py"]
        elif compiled := [*folder.glob(f"{part}.so"), *folder.glob(f"{part}.*.so")]:
            return [*found, *compiled]
        folder /= part
    return found

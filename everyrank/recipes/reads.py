"""The files that a script's own code opens or names."""

import os
import shlex
from pathlib import Path

from everyrank.errors import BadInput
from everyrank.recipes import kinds, syntax
from everyrank.recipes.modules import Modules
from everyrank.recipes.selection import Selection


def ship_or_refuse(modules: Modules) -> None:
    """Ship those that are a package's own, refuse a job that would lack one, and list the rest."""
    selection, top_folders = modules.selection, modules.search_path + modules.installed_path
    written = {path for source in modules.sources.values() for path in source.writes}
    for module, source in modules.sources.items():
        for text in sorted(source.mentions - written):
            own = None if module.parent in top_folders else selection.find(text, module.parent)
            if own and _is_package_data(selection, own, module.parent):
                selection.add(own)
            elif path := own or selection.find(text):
                in_a_package = any(map(path.is_relative_to, modules.packages))  # listed already
                if not in_a_package:
                    selection.leave_behind(path, selection.why_it_stays(path))
    for module, source in modules.sources.items():
        for name in source.root_marks:
            if (mark := selection.find(name, selection.root)) and mark not in selection.files:
                selection.leave_behind(mark, selection.why_it_stays(mark), is_needed=True)
        for use in source.reads:
            if not use.is_optional and use.name not in written:
                _require(selection, use, module)


def _is_package_data(selection: Selection, path: Path, package: Path) -> bool:
    if not (path.is_file() and path.is_relative_to(package)):
        return False
    reason = kinds.why_it_stays(path, selection.root, in_a_package=True)
    return path.suffix != ".py" and reason in (None, kinds.UNSURE)


def _require(selection: Selection, use: syntax.Use, reader: Path) -> None:
    path = selection.find(use.name)
    if path in selection.files:
        return
    if path:
        reason = selection.why_it_stays(path)
        if reason == kinds.UNNAMED and path.is_file():
            raise BadInput(
                f"{reader.name} reads {selection.relative(path)}, which would stay behind. To ship "
                f"it, add: --include {shlex.quote(selection.relative(path))}"
            )
        selection.leave_behind(path, reason, is_needed=True)
    elif kinds.is_a_config(use.name) and not os.path.isabs(use.name):
        is_at_the_root = selection.find(use.name, selection.root)
        if is_at_the_root or (reader == selection.entry and use.is_certain):
            raise BadInput(
                f"{reader.name} reads {use.name} from the current folder. The job starts in the "
                f"script's own, and the project has no {selection.folder / use.name}."
            )

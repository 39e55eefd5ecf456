"""The files that ``--include``, a script's flags, its configs and its own code name."""

import glob
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from everyrank.errors import BadInput
from everyrank.recipes import kinds, syntax
from everyrank.recipes.modules import ROOT_MARKS, Modules
from everyrank.recipes.selection import Selection, normalized

_OUTPUT_WORDS = {"o", "out", "output", "outputs", "save", "log", "logs", "results"}
_OUTPUT_FOLDER = re.compile(r"(out|save|log|ckpt|checkpoints?|work|run|exp)[-_.]?(dir|folder)")
_CONFIG_FLAG = re.compile(r"--(config|cfg)([-_](file|path))?")
_COMMENT = re.compile(r"(^|\s)#.*", re.MULTILINE)
#: In a config: a word with a dot or a slash, and its key if it has one.
_PATH = re.compile(r"""(?<![\w./-])(?:([\w-]+)["']?\s*[:=]\s*\[?["']?)?([\w-]*[./][\w./-]+)""")
#: Hydra's name of a class to import.
_TARGET = re.compile(r"""_target_["']?\s*[:=]\s*["']?([\w.]+)""")
_POLICY = (
    "Hidden files, data sets and large files are never shipped. Put data on the cluster's disk, "
    "and pass a token with --secret."
)


def add_included(modules: Modules, pattern: str) -> None:
    selection = modules.selection
    for path in _matches(selection, pattern):
        if not path.is_relative_to(selection.root):
            raise _outside(selection, f"--include {pattern}")
        if selection.is_hidden(path):
            raise BadInput(f"--include {pattern} is hidden. {_POLICY}")
        if path.is_file():
            if (reason := kinds.why_it_stays(path, selection.root)) not in (None, *kinds.DOUBTS):
                raise BadInput(f"--include {pattern}: {path.name} is {reason}. {_POLICY}")
            _add_file(modules, path)
        elif not _add_contents(modules, path):
            raise BadInput(f"--include {pattern} has no file to ship. {_POLICY}")


def _add_contents(modules: Modules, folder: Path) -> bool:
    """Returns whether the folder has any file to ship."""
    contents = dict(modules.selection.contents(folder))
    for file, reason in contents.items():
        if reason:
            modules.selection.leave_behind(file, reason)
        else:
            _add_file(modules, file)
    return not all(contents.values())


def _matches(selection: Selection, pattern: str) -> list[Path]:
    """From the script's folder, or else from the current one, where a shell completes names."""
    pattern = os.path.expanduser(pattern)
    for start in (selection.folder, Path.cwd()):
        is_a_name = os.path.exists(start / pattern)
        names = [pattern] if is_a_name else glob.glob(pattern, root_dir=start, recursive=True)
        if names:
            return [normalized(start / name) for name in sorted(names)]
    raise BadInput(f"--include {pattern}: there is no such file in {selection.folder}.")


def _outside(selection: Selection, argument: str) -> BadInput:
    return BadInput(
        f"{argument} is outside the project, {selection.root}. A project ends at the nearest "
        f"folder that has one of {', '.join(ROOT_MARKS)}, or else at the script's own."
    )


def values_of(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """Each value with its flag, from ``--flag value``, ``--flag=value`` and ``key=value``."""
    found, flag = [], ""
    for word in arguments:
        name, equals, value = word.partition("=")
        if equals:
            found.append((name, value))
            flag = ""
        elif word.startswith("-"):
            flag = word
        else:
            found.append((flag, word))
    return [(flag, value) for flag, value in found if value]


def without_function(value: str) -> str:
    """``mine.py``, from ``mine.py:score``."""
    return value.rpartition(":")[0] if ".py:" in value else value


def is_for_output(flag: str) -> bool:
    words = kinds.words_of(flag)
    return bool(words & _OUTPUT_WORDS or _OUTPUT_FOLDER.search(flag)) and "config" not in words


def add_value(modules: Modules, flag: str, value: str, is_given: bool) -> None:
    """Ship what a flag's value names, unless the script writes it.

    A default and a config's value may go unused, so only one that ``is_given`` has to be there.
    """
    if is_for_output(flag):
        return
    selection = modules.selection
    text = without_function(value)
    path = selection.find(text)
    is_needed = is_given and not os.path.isabs(text)
    if path is None:
        is_a_module = modules.computes_imports and modules.add_by_name(text.partition(":")[0])
        if is_needed and not is_a_module:
            _refuse_a_missing_config(selection, flag, text)
    elif path.is_dir():
        _add_folder(modules, flag, path, is_needed)
    elif reason := kinds.why_it_stays(path, selection.root, flag):
        selection.leave_behind(path, reason, is_needed)
    else:
        _add_file(modules, path)


def _refuse_a_missing_config(selection: Selection, flag: str, text: str) -> None:
    if not kinds.is_a_config(text) or text.startswith("~") or "://" in text:
        return
    if any(file.as_posix().endswith(f"/{text}") for file in selection.files):
        return  # the script knows in which of its folders to look
    argument, script = f"{flag} {text}".strip(), selection.entry.name
    if os.path.isfile(selection.folder / text):
        raise _outside(selection, argument)
    if path := selection.find(os.path.abspath(text)):
        raise BadInput(
            f"{argument}: {script} starts in its own folder, {selection.folder}. From there, that "
            f"file is {selection.relative(path)}."
        )
    if _CONFIG_FLAG.fullmatch(flag) or (not flag and "/" in text):
        raise BadInput(
            f"{argument}: there is no such file in {selection.folder}, where {script} starts. If "
            "the script looks for it in another folder, give that folder to --include."
        )


def _add_folder(modules: Modules, flag: str, folder: Path, is_needed: bool) -> None:
    """Only a folder of configs or a tokenizer's goes: a value can match a folder by chance."""
    selection = modules.selection
    if selection.is_hidden(folder):
        selection.leave_behind(folder, kinds.HIDDEN)
    elif "config" in kinds.words_of(flag) or _has_only_settings(selection, folder, flag):
        _add_contents(modules, folder)
    elif kinds.is_named_like_data(flag) and not selection.holds_shipped_files(folder):
        selection.leave_behind(folder, kinds.DATA, is_needed)
    else:
        selection.leave_behind(folder, selection.why_it_stays(folder))


def _has_only_settings(selection: Selection, folder: Path, flag: str) -> bool:
    return not kinds.is_named_like_data(flag) and all(
        not reason and (file.suffix.lower() in kinds.SETTINGS or kinds.is_tokenizer_file(file))
        for file, reason in selection.contents(folder)
    )


def _add_file(modules: Modules, file: Path) -> None:
    """A config is flags in a file, so what it names goes too."""
    selection = modules.selection
    is_new = file not in selection.files
    modules.add(file, is_main=True)
    if not is_new or file.suffix not in kinds.SETTINGS or kinds.is_tokenizer_file(file):
        return
    text = _COMMENT.sub("", file.read_text(encoding="utf-8", errors="replace"))
    for target in _TARGET.findall(text):
        modules.add_by_name(target)
    for key, value in _PATH.findall(text):
        if path := selection.find(value) or selection.find(value, file.parent):
            add_value(modules, key, selection.relative(path), is_given=False)


def add_named_by_code(modules: Modules) -> None:
    """Ship a package's own files, refuse a job that would lack a file, and list the rest."""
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

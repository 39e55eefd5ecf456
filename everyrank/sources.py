"""The files of this package that a program uses, found by reading its imports."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import everyrank

PACKAGE = Path(__file__).parent
#: The fork server imports this by its name, for every launch.
_IMPORTED_BY_NAME = {"everyrank.launch.server": "everyrank.launch.preload"}
#: How a job's shell script starts one of the tools.
_COMMAND = re.compile(r"-m everyrank (\w+)")


def used_by(files: Iterable[Path], skip: Iterable[str] = ()) -> set[Path]:
    """The modules that ``files`` import, directly or not, and the data that those modules name.

    An import counts wherever it stands, also in a function that is never called. The modules in
    ``skip`` are left out, with all that only they import.
    """
    found: set[Path] = set()
    seen = set(skip)
    waiting = [name for file in files for name in _imports(file)]
    while waiting:
        name = waiting.pop()
        if name in seen or not (file := _file_of(name)):
            continue
        seen.add(name)
        data = list(_data_named_in(file))
        found |= {file, *data}
        waiting += [tool for script in data for tool in _imports(script)]
        waiting.append(name.rpartition(".")[0])
        waiting.append(_IMPORTED_BY_NAME.get(name, ""))
        # The package's own imports of its public names are lazy, so each user names its own.
        waiting += _imports(file, lazy_too=name != "everyrank")
    return found


def imported_by(file: Path) -> set[str]:
    """The dotted names in a file's imports, such as ``everyrank.training``."""
    return set(_imports(file)) if file.is_file() else set()


def _file_of(module: str) -> Path | None:
    top, *parts = module.split(".")
    path = PACKAGE.joinpath(*parts)
    for file in (path / "__init__.py", path.parent / f"{path.name}.py"):
        # On macOS and Windows, the class `Run` would otherwise find the file run.py.
        if top == "everyrank" and module.islower() and file.is_file():
            return file
    return None


def _imports(file: Path, lazy_too: bool = True) -> Iterator[str]:
    """Dotted names, of which some are modules, and others are names inside a module."""
    if file.suffix == ".sbatch":
        yield from (f"everyrank.{tool}" for tool in _COMMAND.findall(file.read_text("utf-8")))
    if file.suffix != ".py":
        return
    tree = _parse(file.read_bytes())
    for node in _nodes(tree) if lazy_too else tree.body:
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=str(module), names=names):
                yield module
                yield from (_home(module, alias.name) for alias in names)
            case ast.Attribute(value=ast.Name(id="everyrank"), attr=name):
                yield _home("everyrank", name)


def _home(module: str, name: str) -> str:
    if module == "everyrank":
        name = everyrank._HOMES.get(name, name)
    return f"{module}.{name}"


def _data_named_in(file: Path) -> Iterator[Path]:
    """The files beside a module, or in a folder of data there, whose names it has as strings."""
    nodes = _nodes(_parse(file.read_bytes()))
    strings = {node.value for node in nodes if isinstance(node, ast.Constant)} - {"__pycache__"}
    for path in file.parent.iterdir():
        if path.name in strings and path.suffix != ".py" and not (path / "__init__.py").exists():
            # pip compiles a script in a folder of data, which gives that a __pycache__ too.
            yield from filter(Path.is_file, path.iterdir()) if path.is_dir() else [path]


@functools.cache
def _parse(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # running the file reports it better
        return ast.Module([], [])


@functools.cache
def _nodes(tree: ast.Module) -> list[ast.AST]:
    """Only the kinds that are read here, since a walk takes longer than all the rest."""
    kinds = (ast.Import, ast.ImportFrom, ast.Attribute, ast.Constant)
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]

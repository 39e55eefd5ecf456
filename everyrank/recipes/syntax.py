"""What one Python file imports and which paths it names, read without running it."""

import ast
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

#: Functions whose first argument is a file that they read.
_READERS = {"open", "load", "load_file", "loadtxt", "memmap", "fromfile", "from_file", "run_path"}
_READERS |= {"from_json_file", "read_csv", "read_json", "read_parquet"}
#: These change a path's spelling or its type, and not which file it is.
_SAME_PATH = {"str", "fspath", "abspath", "realpath", "normpath", "resolve", "absolute"}
_BRANCHES = (ast.If, ast.IfExp, ast.Try, ast.Match, ast.BoolOp, ast.For, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@dataclass(frozen=True)
class Use:
    """An import, or a read of a file, and how sure it is to happen."""

    #: A module's name, with the dots of a relative import, or a path.
    name: str
    #: It stands under an ``if``, a ``try`` or a loop.
    is_optional: bool
    #: It stands under none of those, and in no function.
    is_certain: bool


@dataclass
class Source:
    """Paths are from the current folder, or whole if the code builds them from ``__file__``."""

    #: ``from a import b`` is here as ``a.b``, whether or not ``b`` is a module.
    imports: list[Use] = field(default_factory=list)
    #: For each import by a computed name, what is known of the name, as in ``models.*``.
    computed_imports: list[str] = field(default_factory=list)
    #: What it adds to ``sys.path``.
    search_path: list[str] = field(default_factory=list)
    reads: list[Use] = field(default_factory=list)
    writes: set[str] = field(default_factory=set)
    #: Every string or expression that could be a path.
    mentions: set[str] = field(default_factory=set)
    #: The files by which ``rootutils`` finds the project's root, in a folder above.
    root_marks: list[str] = field(default_factory=list)
    #: The default of each of its flags, by the flag's spellings.
    defaults: dict[tuple[str, ...], str] = field(default_factory=dict)


def read(file: Path, is_main: bool) -> Source:
    """A file that this Python cannot parse names nothing."""
    try:
        return _read_tree(file, ast.parse(file.read_bytes()), is_main)
    except (SyntaxError, ValueError, RecursionError):
        return Source()


def _read_tree(file: Path, tree: ast.Module, is_main: bool) -> Source:
    found, paths = Source(), _Paths(file, tree)
    for node, is_optional, is_certain in _walk(tree, is_main, False, True):
        for name in _imported_by(node):
            found.imports.append(Use(name, is_optional, is_certain))
        if isinstance(node, ast.Constant | ast.BinOp | ast.Call) and (text := paths.of(node)):
            found.mentions.add(text)
        if isinstance(node, ast.Call):
            _note_call(node, paths, found)
            if path := paths.of(_file_argument(node)):
                if _is_for_writing(node):
                    found.writes.add(path)
                else:
                    found.reads.append(Use(path, is_optional, is_certain))
    return found


def _walk(
    node: ast.AST, is_main: bool, is_optional: bool, is_certain: bool
) -> Iterator[tuple[ast.AST, bool, bool]]:
    if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
        children: list[ast.AST] = [*(node.body if is_main else node.orelse)]
    else:
        yield node, is_optional, is_certain
        children = list(ast.iter_child_nodes(node))
        is_optional |= isinstance(node, _BRANCHES)
        is_certain &= not isinstance(node, _BRANCHES + _FUNCTIONS)
    for child in children:
        yield from _walk(child, is_main, is_optional, is_certain)


def _imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        package = "." * node.level + (f"{node.module}." if node.module else "")
        return [package + alias.name for alias in node.names]
    return []


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _note_call(call: ast.Call, paths: "_Paths", found: Source) -> None:
    name, keywords = _called(call), {word.arg: paths.of(word.value) for word in call.keywords}
    if name in ("import_module", "__import__") and call.args:
        if module := paths.of(call.args[0]):
            found.imports.append(Use(module, is_optional=True, is_certain=False))
        else:
            found.computed_imports.append(_as_a_pattern(call.args[0]))
    elif name in ("iter_modules", "walk_packages"):
        found.computed_imports.append("*")
    elif name in ("insert", "append") and call.args:
        if ast.unparse(call.func) == f"sys.path.{name}" and (folder := paths.of(call.args[-1])):
            found.search_path.append(folder)
    elif name in ("add_argument", "option") and (default := keywords.get("default")):
        if spellings := tuple(filter(None, map(paths.of, call.args))):
            found.defaults[spellings] = default
    elif name in ("setup_root", "find_root") and (mark := keywords.get("indicator")):
        found.root_marks.append(mark)
    elif config := keywords.get("config_name"):  # hydra.main
        folder = keywords.get("config_path") or "."
        file = config if config.endswith(".yaml") else f"{config}.yaml"
        # A folder of its own also holds the groups of configs that Hydra picks from.
        found.defaults["--config-path",] = file if Path(folder) == Path() else folder


def _as_a_pattern(text: ast.expr) -> str:
    match text:
        case ast.JoinedStr(values=parts):
            return "".join(map(_as_a_pattern, parts))
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _as_a_pattern(left) + _as_a_pattern(right)
        case ast.Constant(value=str(known)):
            return known
    return "*"


def _file_argument(call: ast.Call) -> ast.expr | None:
    name, first = _called(call), next(iter(call.args), None)
    if isinstance(call.func, ast.Attribute):
        is_of_a_path = name == "open" and (first is None or _is_a_mode(first))
        if is_of_a_path or name in ("read_text", "read_bytes", "write_text", "write_bytes"):
            return call.func.value
    if name == "spec_from_file_location":
        return call.args[-1] if call.args else None
    return first if name in _READERS else None


def _is_a_mode(node: ast.expr) -> bool:
    text = node.value if isinstance(node, ast.Constant) else None
    return isinstance(text, str) and text != "" and set(text) <= set("rwaxbt+")


def _is_for_writing(call: ast.Call) -> bool:
    given = [*call.args, *(word.value for word in call.keywords if word.arg == "mode")]
    modes = "".join(ast.literal_eval(node) for node in given if _is_a_mode(node))
    return _called(call).startswith("write_") or bool(set(modes) & set("wax"))


class _Paths:
    """Works out the paths that a file builds from constants and ``__file__``."""

    def __init__(self, file: Path, tree: ast.Module) -> None:
        nodes = list(ast.walk(tree))
        bound = Counter(node.arg for node in nodes if isinstance(node, ast.arg))
        bound.update(n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
        #: The variables that are assigned once.
        self.values: dict[str, ast.expr] = {"__file__": ast.Constant(str(file))}
        for node in nodes:
            match node:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if bound[name] == 1:
                    self.values[name] = value

    def of(self, node: ast.expr | None) -> str | None:
        match node:
            case ast.Constant(value=str(text)):
                return text if len(text) < 1000 and text.isprintable() else None
            case ast.Name(id=name) if name in self.values:
                value = self.values.pop(name)  # its value may use the name itself
                result = self.of(value)
                self.values[name] = value
                return result
            case ast.BinOp(left=left, op=ast.Div(), right=right):
                return self._joined([left, right], os.sep)
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                return self._joined([left, right], "")
            case ast.JoinedStr(values=parts):
                return self._joined(parts, "")
            case ast.FormattedValue(value=value):
                return self.of(value)
            case ast.Attribute(value=value, attr="parent"):
                return self._above(value, 1)
            case ast.Subscript(ast.Attribute(value, "parents"), ast.Constant(int(index))):
                return self._above(value, index + 1)
            case ast.Call():
                return self._result(node)
        return None

    def _result(self, call: ast.Call) -> str | None:
        name, owner = _called(call), getattr(call.func, "value", None)
        if name in ("getcwd", "cwd"):
            return "."
        if name == "joinpath":
            return self._joined([owner, *call.args], os.sep)
        if name == "Path" or (name == "join" and not isinstance(owner, ast.Constant)):
            return self._joined([*call.args], os.sep) if call.args else "."
        if name in _SAME_PATH:
            return self.of(call.args[0] if call.args else owner)
        if name == "dirname" and call.args:
            return self._above(call.args[0], 1)
        if name == "with_name" and call.args:
            folder, file = self._above(owner, 1), self.of(call.args[0])
            return os.path.join(folder, file) if folder and file else None
        return None

    def _joined(self, nodes: list[ast.expr | None] | list[ast.expr], separator: str) -> str | None:
        parts = [part for part in map(self.of, nodes) if part is not None]
        if not parts or len(parts) < len(nodes):
            return None
        return os.path.join(*parts) if separator else "".join(parts)

    def _above(self, node: ast.expr | None, levels: int) -> str | None:
        path = self.of(node)
        return os.path.normpath(os.path.join(path, *[".."] * levels)) if path else None

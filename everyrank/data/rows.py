"""The one reader of rows: it finds the columns, skips the few empty rows, and keeps count."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

from everyrank.common.wording import counted, listed, plural
from everyrank.data import formats
from everyrank.data.columns import Columns, ColumnsByRole, Missing
from everyrank.errors import BadInput

Item = TypeVar("Item")
_TOTAL = re.compile(r"\s*((grand |sub-? ?)?totals?|sum|summe|gesamt|totaux)\s*:?\s*", re.I)
_NO_LETTERS = re.compile(r"[\W\d]*")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_ROWS_TO_PROBE = 20
_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
#: What NumPy prints otherwise than Python: no comma between items, and ``array(…, dtype=…)``.
_NUMPY = re.compile(
    rf"""(?P<item>{_STRING}|\}})(?P<gap>\s+(?=["'{{]))?|array(?=\()|,\s*dtype=[^)]*|(?P<nan>nan)""",
    re.DOTALL,
)
_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1\s*:""")


@dataclass(frozen=True)
class Options:
    """The flags that say how to read ``--data``."""

    val_data: Path | None = None
    columns: str = ""
    #: The fraction of a file's rows that may be skipped. One row always may.
    max_skipped: float = 0.01


DEFAULTS = Options()


class Skip(Exception):
    """A row that cannot be used. Its text completes "a row that", as in "is empty".

    :param remedy: what a refusal advises, beside ``--max-skipped``.
    :param strict: the row is sound and would be lost, so even one is refused until the user
        raises ``--max-skipped``.
    """

    def __init__(self, why: str, remedy: str = "Check --columns", strict: bool = False) -> None:
        super().__init__(why)
        self.remedy, self.strict = remedy, strict


@dataclass(frozen=True)
class Cells:
    """One row's values, by role."""

    row: formats.Row
    layout: ColumnsByRole
    path: Path

    @property
    def place(self) -> str:
        return f"{self.path.name}, {self.row.place}"

    def values(self, role: str) -> list[tuple[str, Any]]:
        """Each of the role's columns that is not null, with its value."""
        found = ((name, self.row.fields[name]) for name in self.layout.get(role, ()))
        return [(name, value) for name, value in found if value is not None]

    def text(self, role: str, between: str = "\n") -> str:
        """The role's columns, joined."""
        texts = [as_text(name, value) for name, value in self.values(role)]
        return texts[0] if len(texts) == 1 else between.join(filter(None, map(str.strip, texts)))


def as_text(column: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        kinds = {list: "a list", dict: "an object", bool: "true or false"}
        raise BadInput(f"has {kinds.get(type(value), 'binary data')} in {column}, and not text.")
    if _LONE_SURROGATE.search(text := str(value)):
        raise BadInput(f"has half of a Unicode character in {column}, as a lone \\ud… escape.")
    return text


def nested(value: Any) -> Any:
    """A list of texts or objects that was written into one cell of a table."""
    if not (isinstance(value, str) and re.match(r"""\s*\[\s*(\{\s*)?["']""", value)):
        return value
    if (found := parsed(value)) is value and _LIKE_MESSAGES.match(value):
        raise BadInput("has a list of messages that is cut short, or is neither JSON nor Python.")
    return found


def parsed(text: str) -> Any:
    """What it spells as JSON, or as Python or NumPy prints it. Otherwise the text itself."""

    def as_python(match: re.Match[str]) -> str:
        if match["item"]:
            return match["item"] + ("," if match["gap"] else "")
        return "None" if match["nan"] else ""

    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(_NUMPY.sub(as_python, text.strip()))
    return text


class Reader(Generic[Item]):
    """Turns the rows of files into items, one at a time.

    :param choose: gives the columns their roles, or raises ``Missing``.
    :param build: makes one row's item, or raises :class:`Skip`.

    Either may raise ``BadInput`` with a message that goes on from "FILE, line N".
    """

    def __init__(
        self,
        choose: Callable[[Columns], ColumnsByRole],
        build: Callable[[Cells], Item],
        asked: Mapping[str, str],
        max_skipped: float = DEFAULTS.max_skipped,
    ) -> None:
        self._choose, self._build, self._asked = choose, build, asked
        self._max_skipped = max_skipped
        # Rows with keys of their own must not fill the memory.
        self._layout = lru_cache(maxsize=1000)(self._find_layout)
        self._used: dict[tuple[str, ...], ColumnsByRole] = {}
        self._skipped: Counter[str] = Counter()
        self._first_skipped: dict[str, str] = {}

    def _find_layout(self, names: tuple[str, ...]) -> ColumnsByRole | BadInput:
        try:
            return self._choose(Columns(names, self._asked))
        except BadInput as error:
            return error.with_traceback(None)

    def _fits(self, names: Sequence[str]) -> bool:
        return not isinstance(self._layout(tuple(names)), Missing)

    def _rows(self, path: Path) -> Iterator[formats.Row]:
        """An object's own keys are columns too, as in ``reward_model.ground_truth``."""
        for row in formats.read(path, self._fits):
            for name, value in list(row.fields.items()):
                if isinstance(value, dict):
                    row.fields.update({f"{name}.{key}": inner for key, inner in value.items()})
            yield row

    def usable(self, path: Path) -> bool:
        """Whether any of the first rows has the columns. A damaged file is not passed over."""
        try:
            with closing(self._rows(path)) as rows:  # type: ignore[type-var]
                return any(self._fits(tuple(row.fields)) for row in islice(rows, _ROWS_TO_PROBE))
        except BadInput:
            return formats.suffix(path) not in (".json", ".csv", ".tsv")  # these may be anything

    def read(self, path: Path) -> Iterator[Item]:
        kept, skipped, first, remedy, missing = 0, 0, "", "", None
        for row in self._rows(path):
            layout = self._layout(names := tuple(row.fields))
            try:
                if _is_a_total(row):
                    self._note("is a total", path, row)
                    continue
                if isinstance(layout, Missing) and (kept or skipped < _ROWS_TO_PROBE):
                    missing = missing or (names and BadInput(f"{path}, {row.place} {layout}"))
                    raise Skip("is empty")
                if isinstance(layout, BadInput):
                    raise BadInput(str(layout))
                item = self._build(Cells(row, layout, path))
            except Skip as skip:
                if skip.strict and self._max_skipped <= DEFAULTS.max_skipped:
                    raise BadInput(
                        f"{path}, {row.place} {skip}. {skip.remedy}, or leave such rows out with "
                        "--max-skipped 0.05."
                    ) from None
                self._note(str(skip), path, row)
                skipped, first = skipped + 1, first or f"{row.place}, {skip}"
                remedy = remedy or skip.remedy
                continue
            except BadInput as error:
                if missing and isinstance(layout, Missing):
                    raise missing from None
                raise BadInput(f"{path}, {row.place} {error}") from None
            if len(self._used) < 100:
                self._used[names] = layout
            kept += 1
            yield item
        if missing and not kept:
            raise missing
        if skipped > 1 and skipped > self._max_skipped * (kept + skipped):
            raise BadInput(
                f"{path}: {skipped:,} of its {kept + skipped:,} rows cannot be used, which is more "
                f"than {self._max_skipped * 100:g}%. The first, {first}. {remedy}, or allow "
                f"it with --max-skipped {-(-100 * skipped // (kept + skipped)) / 100:g}."
            )

    def _note(self, why: str, path: Path, row: formats.Row) -> None:
        self._skipped[why] += 1
        self._first_skipped.setdefault(why, f"{path.name}, {row.place}")

    def columns(self) -> list[str]:
        """The layouts of the rows so far, in words."""
        layouts = (
            ", ".join(f"{role}={'+'.join(names)}" for role, names in layout.items() if names)
            for layout in self._used.values()
        )
        return list(dict.fromkeys(layouts))[:3]

    def unused_columns(self) -> list[str]:
        used = {name for layout in self._used.values() for ns in layout.values() for name in ns}
        unused = {
            name: None
            for names in self._used
            for name in names
            if name
            and not any(name == u or u.startswith(f"{name}.") for u in used)
            and not ("." in name and name.partition(".")[0] in names)
        }
        return [f"the {plural(len(unused), 'column')} {listed(unused, 12)}"] if unused else []

    def skipped(self) -> list[str]:
        return [
            f"{counted(count, 'row')}: {self._first_skipped[why]} {why}"
            + (f", like {count - 1:,} more" if count > 1 else "")
            for why, count in self._skipped.items()
        ]


def _is_a_total(row: formats.Row) -> bool:
    """A spreadsheet's last row: the word, and then numbers alone."""
    cells = (value for value in row.fields.values() if value is not None and value != "")
    first = next(cells, None)
    if len(row.fields) < 2 or not (isinstance(first, str) and _TOTAL.fullmatch(first)):
        return False
    return all(isinstance(cell, str) and _NO_LETTERS.fullmatch(cell) for cell in cells)

"""One file as a stream of rows, whatever its format. Nothing here knows what the columns mean.

PyArrow unpacks gzip and zstd, and reads Parquet and Arrow. Its import takes 0.1 s and 53 MiB, where
that of ``datasets`` 5.2 takes 3.8 s and 142 MiB, and under torchrun every rank pays it. Python's
own parsers read JSON and CSV: PyArrow's give no line numbers, and want one type for a whole column,
which answers do not have.
"""

import csv
import io
import json
import math
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from everyrank.errors import BadInput

#: The most characters in one row.
MAX_ROW = 2**24
SUFFIXES = {".arrow", ".csv", ".json", ".jsonl", ".ndjson", ".parquet", ".tsv"}
_PACKED = {".gz", ".gzip", ".zst", ".zstd"}
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_COLUMNAR = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_OTHER_KINDS = {
    rb"PK\x03\x04.*(xl/|\[Content_Types\]|opendocument)|\xd0\xcf\x11\xe0": (
        "a workbook or an office document. Save it as CSV or as text"
    ),
    rb"PK\x03\x04.*data\.pkl|\x93NUMPY": (
        "an array of numbers, such as token ids. Give the text that they were made from"
    ),
    rb"PK\x03\x04": "a zip archive. Unpack it, and give the folder",
    rb".{257}ustar[\0 ]": "a tar archive. Unpack it, and give the folder",
    rb"\xfd7zXZ|BZh\d1AY|7z\xbc\xaf|Rar!\x1a": "an archive other than gzip or zstd. Unpack it",
    rb"%PDF-": "a PDF. Extract its text",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"SQLite format 3": "a SQLite database. Export its table as CSV",
    rb"version https://git-lfs": "a Git LFS pointer, and not the data. Run git lfs pull",
    rb"\xff\xfe|\xfe\xff": "not UTF-8 text, but UTF-16. Save it as UTF-8",
}
_CONTROL_BYTES = bytes([*range(9), *range(14, 27), *range(28, 32)])
_HEADER_WITHIN = 20

#: Whether a row with these columns is one that the caller can use.
Fits = Callable[[Sequence[str]], bool]


class Number(str):
    """A number in a typed format, as it was written."""


@dataclass(frozen=True)
class Row:
    #: Such as ``line 3``.
    place: str
    fields: dict[str, Any]
    #: The delimiter, if the file is CSV or TSV.
    separator: str = ""


def unpacked_name(path: Path) -> Path:
    """``a.jsonl`` for ``a.jsonl.gz``."""
    return path.with_suffix("") if path.suffix.lower() in _PACKED else path


def suffix(path: Path) -> str:
    return unpacked_name(path).suffix.lower()


@contextmanager
def _open(path: Path) -> Iterator[io.BufferedReader]:
    """The file's bytes, unpacked. Errors in reading them get the file's name."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        for magic, codec in _CODECS.items():
            if file.peek(4).startswith(magic):
                import pyarrow

                unpacked = stack.enter_context(pyarrow.CompressedInputStream(file, codec))
                file = io.BufferedReader(unpacked)
        try:
            yield file
        except UnicodeDecodeError:
            raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except OSError as error:  # which PyArrow's codecs raise too
            raise BadInput(f"{path} is damaged or cut short: {error}") from None


def head(path: Path) -> bytes:
    """The first bytes, unpacked. A file that is neither text nor rows is refused by its kind."""
    with _open(path) as file:
        start = file.read(4096)
    for pattern, kind in _OTHER_KINDS.items():
        if re.match(pattern, start, re.DOTALL):
            raise BadInput(f"{path} is {kind}.")
    controls = len(start) - len(start.translate(None, _CONTROL_BYTES))
    if controls > len(start) / 20 and not is_columnar(start):
        raise BadInput(
            f"{path} is not UTF-8 text, but binary data such as token ids. "
            "Give the text that it was made from."
        )
    return start


def is_columnar(start: bytes) -> bool:
    return start.startswith(_COLUMNAR) and b"\0" in start


def is_json(start: bytes) -> bool:
    return bool(re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', start))


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with _open(path) as file:
        yield io.TextIOWrapper(file, encoding="utf-8-sig")


def read(path: Path, fits: Fits) -> Iterator[Row]:
    """The file's rows. ``fits`` finds a header under a title, and a list inside an object."""
    start = head(path)
    if is_columnar(start) or suffix(path) in (".arrow", ".parquet"):
        yield from _columnar_rows(path, start)
        return
    with open_text(path) as text:
        if is_json(start) or suffix(path) in (".json", ".jsonl", ".ndjson"):
            yield from _json_rows(path, text, fits)
        else:
            yield from _csv_rows(path, text, fits)


def _columnar_rows(path: Path, start: bytes) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    with _open(path) as file, ExitStack() as stack:
        source: IO[bytes] = file
        if not file.seekable():  # these formats keep their index at the end
            source = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, source)
            source.seek(0)
        try:
            if start.startswith(b"ARROW1"):
                whole = pyarrow.ipc.open_file(source)
                batches = map(whole.get_batch, range(whole.num_record_batches))
            elif start.startswith(b"PAR1") or suffix(path) == ".parquet":
                table = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
                batches = table.iter_batches(256, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(source)
            parts = (batch.slice(i, 256) for batch in batches for i in range(0, len(batch), 256))
            for number, fields in enumerate(chain.from_iterable(map(_records, parts)), 1):
                yield Row(f"row {number:,}", fields)
        except pyarrow.ArrowException as error:
            raise BadInput(f"{path} is damaged or cut short: {error}") from None


def _records(batch: Any) -> Iterator[dict[str, Any]]:
    """With the values that JSON would give."""
    from pyarrow import types

    def values(column: Any) -> list[Any]:
        kind = column.type
        if types.is_temporal(kind) or types.is_float32(kind):  # 0.1, and not 0.10000000149
            column = column.cast("string")
        if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
            return [_number(value) for value in column.to_pylist()]
        return column.to_pylist()

    for cells in zip(*map(values, batch.columns), strict=True):
        yield dict(zip(batch.schema.names, cells, strict=True))


def _number(value: Any) -> Number | None:
    return None if value is None or math.isnan(float(value)) else Number(value)


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=_number)
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # `cat` leaves each file's byte-order mark


def _json_rows(path: Path, text: IO[str], fits: Fits) -> Iterator[Row]:
    for place, value in _json_values(path, text):
        if not isinstance(value, dict | None):
            raise BadInput(f'{path}, {place} is not an object such as {{"text": "…"}}.')
        lists = [v for v in (value or {}).values() if isinstance(v, list) and v]
        tables = [v for v in lists if isinstance(v[0], dict) and fits(tuple(v[0]))]
        if value and len(tables) == 1 and not fits(tuple(value)):  # {"data": [...]}
            for number, item in enumerate(tables[0], 1):
                yield Row(f"{place}, item {number:,}", item if isinstance(item, dict) else {})
        else:
            yield Row(place, value or {})


def _json_values(path: Path, text: IO[str]) -> Iterator[tuple[str, Any]]:
    """The items of a list, or values that follow each other as in JSON Lines, one at a time."""
    buffer, at, line, item, in_list = "", 0, 1, 0, False
    while True:
        gap = _BETWEEN_VALUES.match(buffer, at)
        assert gap
        line, at = line + gap[0].count("\n"), gap.end()
        if buffer.startswith("]" if in_list else "[", at):
            at, in_list = at + 1, not in_list
            continue
        place = f"line {line:,} (item {item + 1:,})" if in_list else f"line {line:,}"
        try:
            value, end = _DECODER.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            # It may only be cut off by the end of the buffer, which then doubles.
            rest, cause = buffer[at:], getattr(error, "msg", "it is nested too deeply")
            is_cut = "\n" not in buffer[getattr(error, "pos", at) :]
            if is_cut and len(rest) > MAX_ROW:
                raise _too_long(path, place) from None
            if is_cut and (more := text.read(max(2**16, len(rest)))):
                buffer, at = rest + more, 0
                continue
            if rest or in_list:
                cause = cause.removesuffix(" at") if rest else "the file ends inside the list"
                raise BadInput(f"{path}, {place} is not valid JSON: {cause}.") from None
            return
        yield place, value
        line, at, item = line + buffer.count("\n", at, end), end, item + 1


def _too_long(path: Path, place: str) -> BadInput:
    return BadInput(f"{path}, {place} is longer than the limit of {MAX_ROW:,} characters.")


def _csv_rows(path: Path, text: IO[str], fits: Fits) -> Iterator[Row]:
    def checked_lines() -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW + 1), ""), 1):
            if len(line) > MAX_ROW:
                raise _too_long(path, f"line {number:,}")
            yield line

    csv.field_size_limit(max(MAX_ROW, csv.field_size_limit()))
    lines = checked_lines()
    first = list(islice(lines, _HEADER_WITHIN))
    above, separator, header = _header(first, "\t,;|" if suffix(path) == ".tsv" else ",;\t|", fits)
    named = [name.casefold() for name in header if name]
    for name in {name for name in named if named.count(name) > 1}:
        if not fits([other for other in header if other.casefold() != name]) and fits(header):
            raise BadInput(f"{path}, line {above} has two columns called {name}.")
    spaced = bool(first) and f"{separator} " in first[above - 1]
    reader = csv.reader(
        chain(first[above:], lines), delimiter=separator, strict=True, skipinitialspace=spaced
    )
    place = f"line {above + 1:,}"
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])) and fits(header):
                raise BadInput(
                    f"{path}, {place} has more cells than the header. "
                    f"Put quotes around text that holds {separator!r}."
                )
            if any(map(str.strip, cells)) and _names(cells) != header:  # or pages repeat it
                fields = dict(zip(header, cells + [""] * len(header), strict=False))
                yield Row(place, fields, separator)
            place = f"line {above + reader.line_num + 1:,}"
    except csv.Error as error:
        raise BadInput(f"{path}, {place} is not valid CSV: {error}.") from None


def _header(lines: list[str], separators: str, fits: Fits) -> tuple[int, str, list[str]]:
    """The header's line number, the separator and the names: the widest line that fits.

    If none does, the first line with several cells, for the caller's message.
    """
    candidates = [
        (number, separator, names)
        for number, line in enumerate(lines, 1)
        for separator in separators
        if any(names := _names(next(csv.reader([line], delimiter=separator), [])))
    ]
    if fitting := [candidate for candidate in candidates if fits(candidate[2])]:
        return max(fitting, key=lambda candidate: sum(map(bool, candidate[2])))
    wide = [candidate for candidate in candidates if sum(map(bool, candidate[2])) > 1]
    return (wide or candidates or [(0, ",", [])])[0]


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip().strip('"\ufeff') for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names

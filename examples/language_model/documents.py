"""Your files as a stream of documents: plain text, or rows of text and conversations."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from everyrank import BadInput
from everyrank.data import columns, examples, formats, rows, splits, text

_PIECE = 2**15
_UP_TO_A_SPACE = re.compile(rf".{{1,{_PIECE}}}\S{{0,1000}}", re.DOTALL)
_TOKEN_IDS = re.compile(rb"[\s\[\],]*(\d{1,6}[\s\[\],]+){100,}\d*")


class Documents:
    """With no ``read_as``, each file's ending says whether it is ``text`` or ``rows``."""

    def __init__(self, options: rows.Options, read_as: str | None) -> None:
        self.options, self.read_as = options, read_as
        asked = columns.parse(options.columns, examples.ROLES)
        self.reader = examples.reader(asked, options.max_skipped)
        self.names_columns = bool(asked)
        #: How many have been read.
        self.count = 0

    def find(self, path: Path | None) -> splits.Splits:
        """The files of ``path``, or some of Python's own source."""
        if path is None:
            return splits.Splits(text.sample_files()[::4], [], [])
        suffixes = text.SUFFIXES | formats.SUFFIXES
        return splits.find(path, self.options.val_data, suffixes, self._usable)

    def _usable(self, path: Path) -> bool:
        return not self.is_rows(path) or self.reader.usable(path)

    def is_rows(self, path: Path) -> bool:
        if self.read_as:
            return self.read_as == "rows"
        return formats.suffix(path) in formats.SUFFIXES

    def refuse_doubtful_text(self, paths: Sequence[Path]) -> None:
        """If the largest file is text only by its name. A folder of text may have odd ones."""
        path = max(paths, key=lambda path: path.stat().st_size)
        if self.read_as or self.is_rows(path):
            return
        start, as_text = formats.head(path), "--read-as text trains on it as it is"
        if _TOKEN_IDS.fullmatch(start):
            raise BadInput(f"{path} looks like token ids. Give the text, or else {as_text}.")
        lacks_rows = self.names_columns and not any(map(self.is_rows, paths))
        if formats.is_columnar(start) or formats.is_json(start) or lacks_rows:
            raise BadInput(
                f"{path} may hold rows, but is not named like JSON, CSV or Parquet. "
                f"--read-as rows reads their columns, and {as_text}."
            )

    def pieces(self, paths: Sequence[Path]) -> Iterator[tuple[bool, str]]:
        """The text in small pieces, each with whether it opens a document."""
        for path in paths:
            for opens, piece in self._row_pieces(path) if self.is_rows(path) else _pieces(path):
                self.count += opens
                yield opens, piece

    def _row_pieces(self, path: Path) -> Iterator[tuple[bool, str]]:
        for example in self.reader.read(path):
            for piece in _UP_TO_A_SPACE.finditer(example.text):
                yield piece.start() == 0, piece[0]


def _pieces(path: Path) -> Iterator[tuple[bool, str]]:
    formats.head(path)
    with formats.open_text(path) as file:
        pieces = iter(lambda: file.read(_PIECE) + file.readline(_PIECE), "")
        yield from ((i == 0, piece) for i, piece in enumerate(pieces))

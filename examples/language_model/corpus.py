"""Your text as one file of tokens, written once in small pieces and then mapped into memory."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from everyrank import BadInput, training
from everyrank.common.wording import counted
from everyrank.data import columns, examples, formats, splits, text
from everyrank.data.rows import Reader
from everyrank.data.summary import EXAMPLES, Summary, file_names
from settings import Config
from tokens import Tokenizer

MAX_BYTES = 2**40
_ALL = slice(None)
_PIECE = 2**15
_UP_TO_A_SPACE = re.compile(rf".{{1,{_PIECE}}}\S{{0,1000}}", re.DOTALL)
_TOKEN_IDS = re.compile(rb"[\s\[\],]*(\d{1,6}[\s\[\],]+){100,}\d*")


@dataclass(frozen=True)
class Corpus:
    path: Path
    fingerprint: str
    dtype: np.dtype
    context: int
    #: How many tokens there are, and where the held-out ones begin.
    size: int
    cut: int
    summary: Summary

    def _windows(self, starts: np.ndarray) -> torch.Tensor:
        tokens = _mapped(self.path, self.dtype)
        positions = starts[:, None] + np.arange(self.context + 1)  # the targets are one further on
        windows = tokens.take(positions, mode="clip").astype(np.int64)
        windows[positions >= len(tokens)] = training.IGNORED
        return torch.from_numpy(windows)

    def batch(self, step: int, size: int, seed: int, rows: slice = _ALL) -> torch.Tensor:
        """``rows`` of a step's global batch of ``size`` windows. An epoch has each window once."""
        num_windows = (self.cut - 1) // self.context
        order = training.shuffled(num_windows, seed, (step - 1) * size, step * size)
        return self._windows(order[rows] * self.context)

    def held_out(
        self, size: int, max_tokens: float = math.inf, rows: slice = _ALL
    ) -> Iterator[torch.Tensor]:
        """Batches of ``size`` windows, the last padded. Each held-out token is a target once."""
        stop = int(min(self.size, self.cut + max_tokens)) - 1
        for start in range(self.cut - 1, stop, size * self.context):
            yield self._windows(start + np.arange(size)[rows] * self.context)


@functools.cache
def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, mode="r"))


def prepare(config: Config, tokenizer: Tokenizer, path: Path | None) -> Corpus:
    """Tokenise ``path``, or Python's own source, unless ``--cache`` has it already."""
    reader = examples.reader(columns.parse(config.columns, examples.ROLES), config.max_skipped)

    def usable(file: Path) -> bool:
        return not _is_rows(config, file) or reader.usable(file)

    if path is None:
        found = splits.Splits(text.sample_files()[::4], [], [])
    else:
        found = splits.find(path, config.val_data, text.SUFFIXES | formats.SUFFIXES, usable)
    paths = [*found.train, *found.held_out]
    size = sum(file.stat().st_size for file in paths)
    if size > MAX_BYTES:
        raise BadInput(f"--data has {size / 2**30:,.0f} GiB of text. The limit is 1 TiB.")
    _refuse_doubtful_text(config, found.train)
    dtype = np.min_scalar_type(tokenizer.size - 1)
    notes: dict[str, Any] = {}
    tokens = _tokens(config, reader, found, tokenizer, notes)
    chunks = (ids.astype(dtype).tobytes() for ids in tokens)
    reading = (config.columns, config.max_skipped, config.read_as, len(found.train))
    key = (tokenizer.definition, tokenizer.separator, reading)
    assert config.cache
    cached = training.cached(config.cache, paths, key, size, chunks, lambda: notes)

    total = cached.path.stat().st_size // dtype.itemsize
    cut, fingerprint = total * 9 // 10, cached.fingerprint
    if found.held_out:
        cut = cached.notes["training_tokens"]
        fingerprint += f"-{cut}"
        if total <= cut + len(tokenizer.separator):
            raise BadInput(f"{found.held_out[0]} has no text to hold out.")
    available = cut if found.held_out else total
    if available < (needed := 2 * config.context + 10):
        raise BadInput(f"--data has {available:,} tokens, and this --context needs {needed:,}.")

    summary, roots = Summary(), (path, config.val_data)
    files = f"{counted(cached.notes['documents'], 'document')} of {file_names(found.train, roots)}"
    summary.add("training", f"{cut:,} tokens, from {files}")
    held_out = file_names(found.held_out, roots) or "the last 10% of that text"
    summary.add("held out", f"{total - cut:,} tokens, from {held_out}")
    summary.add("unused", file_names(found.unused, roots, most=6))
    for heading, facts in cached.notes["summary"]["facts"].items():
        summary.add(heading, *facts)
    summary.add("end token", tokenizer.ending)
    summary.examples = cached.notes["summary"]["examples"]
    return Corpus(cached.path, fingerprint, dtype, config.context, total, cut, summary)


def _is_rows(config: Config, path: Path) -> bool:
    return config.read_as == "rows" if config.read_as else formats.suffix(path) in formats.SUFFIXES


def _refuse_doubtful_text(config: Config, paths: Sequence[Path]) -> None:
    """If the largest file is text only by its name. A folder of text may have odd ones."""
    path = max(paths, key=lambda path: path.stat().st_size)
    if config.read_as or _is_rows(config, path):
        return
    start, as_text = formats.head(path), "--read-as text trains on it as it is"
    if _TOKEN_IDS.fullmatch(start):
        raise BadInput(f"{path} looks like token ids. Give the text, or else {as_text}.")
    lacks_rows = config.columns and not any(_is_rows(config, file) for file in paths)
    if formats.is_columnar(start) or formats.is_json(start) or lacks_rows:
        raise BadInput(
            f"{path} may hold rows, but is not named like JSON, CSV or Parquet. "
            f"--read-as rows reads their columns, and {as_text}."
        )


def _pieces(config: Config, reader: Reader[Any], paths: list[Path]) -> Iterator[tuple[bool, str]]:
    """The text in small pieces, each with whether it opens a document."""
    for path in paths:
        if _is_rows(config, path):
            for example in reader.read(path):
                for piece in _UP_TO_A_SPACE.finditer(example.text):
                    yield piece.start() == 0, piece[0]
        else:
            formats.head(path)
            with formats.open_text(path) as file:
                pieces = iter(lambda: file.read(_PIECE) + file.readline(_PIECE), "")
                yield from ((i == 0, piece) for i, piece in enumerate(pieces))


def _tokens(
    config: Config,
    reader: Reader[Any],
    found: splits.Splits,
    tokenizer: Tokenizer,
    notes: dict[str, Any],
) -> Iterator[np.ndarray]:
    """The training tokens, then the held-out ones. ``notes`` gets what there is to say of them."""
    summary, separator = Summary(), np.array(tokenizer.separator)
    count = num_documents = 0
    for starts_document, ids in _encoded(_pieces(config, reader, found.train), tokenizer):
        num_documents += starts_document
        if starts_document and count:
            count += len(separator)
            yield separator
        if starts_document and len(summary.examples) < EXAMPLES:
            summary.examples.append(_example(ids, tokenizer))
        count += len(ids)
        yield ids
    notes.update(training_tokens=count, documents=num_documents)
    for starts_document, ids in _encoded(_pieces(config, reader, found.held_out), tokenizer):
        yield from [separator, ids] if starts_document else [ids]
    summary.add("columns", *reader.columns())
    summary.add("unused", *reader.unused_columns())
    summary.add("skipped", *reader.skipped())
    notes.update(summary=asdict(summary))


def _example(ids: np.ndarray, tokenizer: Tokenizer) -> str:
    if len(ids) > 500:
        return tokenizer.decode(ids[:500].tolist(), special=True) + " …"
    return tokenizer.decode([*ids.tolist(), *tokenizer.separator], special=True)


def _encoded(
    pieces: Iterator[tuple[bool, str]], tokenizer: Tokenizer
) -> Iterator[tuple[bool, np.ndarray]]:
    while batch := list(islice(pieces, 32)):
        starts_document, texts = zip(*batch, strict=True)
        yield from zip(starts_document, tokenizer.encode(list(texts)), strict=True)

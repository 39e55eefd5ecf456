"""Your examples as one file of tokens, written once and then mapped into memory.

The file holds 32-bit tokens, with ``~token`` for one that has no label. After them come, in 64
bits, the places where the examples start, and the numbers of the training and held-out examples.
"""

import functools
import hashlib
import json
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from io import StringIO
from pathlib import Path
from typing import IO, Any

import numpy as np

from everyrank import BadInput, training
from everyrank.common.wording import counted
from everyrank.data import columns, examples, formats, holdout, rows, splits, text
from everyrank.data.summary import EXAMPLES, Summary, file_names
from everyrank.huggingface.encoding import Encoder, Example, count_labels
from settings import Config

MAX_BYTES = 2**36
#: The largest fraction of the examples whose first answer ``--context`` may cut off.
MOST_UNFINISHED = 0.25
_PIECE = 2**16


@dataclass(frozen=True)
class Corpus:
    path: Path
    fingerprint: str
    #: The examples in the file. Some may be neither trained on nor held out.
    count: int
    training_size: int
    held_out_size: int
    #: The tokens that end an answer.
    ends: list[int]
    summary: Summary

    def _arrays(self) -> list[np.ndarray]:
        return _mapped(self.path, (self.count + 1, self.training_size, self.held_out_size))

    def _read(self, indices: Iterable[int]) -> list[Example]:
        stream, starts, _, _ = self._arrays()
        found = (stream[starts[i] : starts[i + 1]].astype(np.int64) for i in indices)
        return [Example(np.where(codes < 0, ~codes, codes), codes >= 0) for codes in found]

    def batch(self, step: int, size: int, seed: int) -> list[Example]:
        """A step's global batch. An epoch has each training example once."""
        _, _, numbers, _ = self._arrays()
        order = training.shuffled(self.training_size, seed, (step - 1) * size, step * size)
        return self._read(numbers[order])

    def ends_epoch(self, step: int, size: int) -> bool:
        return step * size // self.training_size > (step - 1) * size // self.training_size

    def held_out(self, size: int, limit: int | None = None) -> Iterator[list[Example]]:
        _, _, _, numbers = self._arrays()
        numbers = holdout.thinned(numbers, limit or len(numbers))
        for start in range(0, len(numbers), size):
            yield self._read(numbers[start : start + size])


@functools.cache
def _mapped(path: Path, lengths: tuple[int, ...]) -> list[np.ndarray]:
    """The tokens, and the lists of those ``lengths`` that follow them."""
    raw, tail = np.asarray(np.memmap(path, mode="r")), 8 * sum(lengths)
    lists = np.split(raw[-tail:].view(np.int64), np.cumsum(lengths[:-1]))
    return [raw[:-tail].view(np.int32), *lists]


@dataclass(frozen=True)
class _Keyed:
    """An example, with the keys by which :mod:`holdout` knows its question and its row."""

    example: Example
    question: int
    row: int


class _Tokeniser:
    """Reads files into examples of at most ``--context`` tokens, and keeps count."""

    def __init__(self, config: Config, encoder: Encoder, vocabulary: int) -> None:
        self.context, self.encoder, self.vocabulary = config.context, encoder, vocabulary
        asked = columns.parse(config.columns, [*examples.ROLES, *examples.CHAT_ROLES])
        self.reader = examples.reader(asked, config.max_skipped, self._of_row, for_chat=True)
        self.truncated = self.split = self.by_turn = self.labels = 0
        #: The lengths of the examples in which the context ends before the first answer does.
        self.unfinished = array("q")
        self.notes: dict[str, Any] = {}

    def usable(self, path: Path) -> bool:
        return formats.suffix(path) not in formats.SUFFIXES or self.reader.usable(path)

    def _of_file(self, path: Path) -> Iterator[_Keyed]:
        if formats.suffix(path) in formats.SUFFIXES:
            for found in self.reader.read(path):
                yield from found
            return
        if formats.is_columnar(start := formats.head(path)) or formats.is_json(start):
            raise BadInput(f"{path} may hold rows. If so, name it like JSON, CSV or Parquet.")
        with formats.open_text(path) as file:
            yield from self._windows(_pieces(file))

    def _of_row(self, row: examples.Example) -> Iterable[_Keyed]:
        if len(row.turns) == 1 and not row.is_chat:
            document = row.turns[0].content
            is_huge = len(document) > 16 * _PIECE
            return self._windows(_pieces(StringIO(document)) if is_huge else [document])
        encoded, context = self.encoder.row(row, self.context), self.context
        within = [one for one in encoded if one.labelled[:context].any()]
        if not within:
            why = f"has no answer within --context, its first {context:,} tokens"
            raise rows.Skip(why, f"It fits in --context {_rounded_up(encoded[0].length)}")
        self.truncated += any(one.length > context for one in encoded)
        self.by_turn += len(encoded) > 1
        asked = [
            " ".join(t.content[:_PIECE].lower().split()) for t in row.turns if t.role == "user"
        ]
        question = holdout.key_of(json.dumps(asked).encode())
        whole, found = holdout.key_of(encoded[-1].tokens.tobytes()), []
        for one in within:
            if one.labelled[np.argmax(one.labelled) : context + 1].all() and one.length > context:
                self.unfinished.append(one.length)
            end = np.flatnonzero(one.labelled[:context])[-1] + 1  # what follows teaches nothing
            found.append(_Keyed(Example(one.tokens[:end], one.labelled[:end]), question, whole))
        return found

    def _windows(self, pieces: Iterable[str]) -> Iterator[_Keyed]:
        """A document, in as many examples as it takes. Each token is a target once."""

        def window(ids: list[int]) -> _Keyed:
            key = holdout.key_of((tokens := np.array(ids)).tobytes())
            return _Keyed(Example(tokens, np.arange(len(ids)) > 0), key, key)

        waiting: list[int] = []
        made = 0
        for tokens in self.encoder.document(pieces):
            waiting += tokens
            starts = range(0, len(waiting) - self.context + 1, self.context - 1)
            yield from (window(waiting[start : start + self.context]) for start in starts)
            made, waiting = made + len(starts), waiting[len(starts) * (self.context - 1) :]
        if len(waiting) > 1:
            made += 1
            yield window(waiting)
        self.split += made > 1

    def chunks(self, found: splits.Splits) -> Iterator[bytes]:
        starts, questions, whole_rows = array("q", [0]), array("q"), array("q")
        summary, digest = Summary(), hashlib.sha256()
        for paths in (found.train, found.held_out):
            cut = len(starts) - 1
            for keyed in (keyed for path in paths for keyed in self._of_file(path)):
                codes = self._codes(keyed.example, summary)
                starts.append(starts[-1] + len(keyed.example.tokens))
                questions.append(keyed.question)
                whole_rows.append(keyed.row)
                digest.update(codes)
                yield codes
        count = len(questions)
        self._require_whole_answers(count)
        split = holdout.by_question(np.array(questions), np.array(whole_rows), cut)
        yield from (starts.tobytes(), split.training.tobytes(), split.held_out.tobytes())

        digest.update(starts.tobytes())
        fingerprint = f"{digest.hexdigest()[:16]}-{cut}"
        if not np.array_equal(split.training, holdout.by_place(count, cut).training):
            fingerprint += f"-{hashlib.sha256(split.training.tobytes()).hexdigest()[:8]}"
        self._summarise(summary, starts[-1], count - len(split.training) - len(split.held_out))
        self.notes = {
            "fingerprint": fingerprint,
            "count": count,
            "cut": cut,
            "sizes": [len(split.training), len(split.held_out)],
            "ends": sorted({self.encoder.tokenizer.eos_token_id, *self.encoder.ends}),
            "summary": asdict(summary),
        }

    def _codes(self, example: Example, summary: Summary) -> bytes:
        if (largest := example.tokens.max()) >= self.vocabulary:
            raise BadInput(
                f"the tokenizer makes the token {largest}, and the model has only "
                f"{self.vocabulary:,}. They do not belong together."
            )
        if len(summary.examples) < EXAMPLES:
            summary.examples.append(self.encoder.show(example.tokens, example.labelled))
        self.labels += count_labels([example])
        codes = np.where(example.labelled, example.tokens, ~example.tokens)
        return codes.astype(np.int32).tobytes()

    def _require_whole_answers(self, count: int) -> None:
        lengths = np.sort(self.unfinished)
        if len(lengths) > max(1, MOST_UNFINISHED * count):
            usual = lengths[len(lengths) * 95 // 100]
            enough = _rounded_up(lengths[-1] if lengths[-1] <= 2 * usual else usual)
            raise BadInput(
                f"--context {self.context:,} cuts off the answer in {len(lengths):,} of the "
                f"{count:,} examples, so the model would not learn to stop. With --context "
                f"{enough}, {count - (lengths > enough).sum():,} of them have a whole answer."
            )

    def _summarise(self, summary: Summary, tokens: int, left_out: int) -> None:
        summary.add("columns", *self.reader.columns())
        summary.add("unused", *self.reader.unused_columns())
        summary.add("skipped", *self.reader.skipped())
        limit = f"--context {self.context:,}"
        if left_out:
            summary.add("skipped", f"{counted(left_out, 'example')} with a held-out question")
        if self.truncated:
            summary.add("too long", f"{counted(self.truncated, 'example')} cut short at {limit}")
        if self.split:
            summary.add(
                "too long", f"{counted(self.split, 'document')} split into parts of {limit}"
            )
        if self.by_turn:
            chats = counted(self.by_turn, "conversation")
            summary.add(
                "template", f"it shortens earlier answers, so {chats} became several examples"
            )
        summary.add("loss", f"on {self.labels:,} of {tokens:,} tokens, shown in [[brackets]]")


def _pieces(file: IO[str]) -> Iterator[str]:
    return iter(lambda: file.read(_PIECE) + file.readline(_PIECE), "")


def _rounded_up(length: int) -> int:
    return math.ceil(length / 64) * 64


def prepare(config: Config, encoder: Encoder, vocabulary: int, path: Path) -> Corpus:
    """Tokenise ``path``, unless ``--cache`` has it already."""
    tokeniser = _Tokeniser(config, encoder, vocabulary)
    found = splits.find(path, config.val_data, text.SUFFIXES | formats.SUFFIXES, tokeniser.usable)
    paths: Sequence[Path] = [*found.train, *found.held_out]
    if (size := sum(file.stat().st_size for file in paths)) > MAX_BYTES:
        raise BadInput(f"--data has {size / 2**30:,.0f} GiB. The limit is 64 GiB.")
    reading = (config.columns, config.max_skipped, config.context, vocabulary, len(found.train))
    assert config.cache
    chunks, key = tokeniser.chunks(found), (encoder.definition, reading)
    cached = training.cached(config.cache, paths, key, size, chunks, lambda: tokeniser.notes)

    notes, summary = cached.notes, Summary(**cached.notes["summary"])
    count, cut, (trained, held_out) = notes["count"], notes["cut"], notes["sizes"]
    if found.held_out and cut == count:
        raise BadInput(f"{found.held_out[0]} has no example to hold out.")
    if not cut or count < 2:
        skipped = "".join(f" Skipped: {fact}." for fact in summary.facts["skipped"])
        raise BadInput(f"--data has {counted(cut, 'example')}, and one is held out.{skipped}")
    if not trained:
        raise BadInput(
            "every example of --data repeats a held-out one, so none is left to train on."
        )
    roots = (path, config.val_data)
    summary.add("training", f"{counted(trained, 'example')} of {file_names(found.train, roots)}")
    source = file_names(found.held_out, roots) or "the same data, evenly spaced"
    summary.add("held out", f"{counted(held_out, 'example')} of {source}")
    summary.add("unused", file_names(found.unused, roots, most=6))
    if encoder.template.calls_by_name:
        summary.add("template", "it writes a tool call as a name, with no arguments")
    if encoder.is_plain:
        summary.add("template", "the model has none, so turns are joined as plain text")
    return Corpus(
        cached.path, notes["fingerprint"], count, trained, held_out, notes["ends"], summary
    )

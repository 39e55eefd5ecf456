"""Which examples of a fine-tune are held out, so that no question is on both sides."""

import hashlib
from dataclasses import dataclass

import numpy as np

#: With no held-out file, a tenth of the questions are held out, up to this many examples.
MOST_HELD_OUT = 1000


@dataclass(frozen=True)
class Split:
    """The numbers of the examples on each side."""

    training: np.ndarray
    held_out: np.ndarray


def key_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def by_place(count: int, cut: int) -> Split:
    """Examples from ``cut`` on are from held-out files. With none, every tenth is held out."""
    everything = np.arange(count)
    held_out = everything[cut:] if cut < count else _evenly_spaced(everything)
    return Split(np.setdiff1d(everything, held_out, assume_unique=True), held_out)


def by_question(questions: np.ndarray, rows: np.ndarray, cut: int) -> Split:
    """:func:`by_place`, unless that would train on a held-out question.

    Each example has a key for its question, and one for its whole row. A question that many rows
    share, such as "Write a poem", is an instruction. It does not make two rows the same.
    """
    count, split = len(questions), by_place(len(questions), cut)
    distinct_rows = np.unique(rows, return_index=True)[1]
    asked, times = np.unique(questions[distinct_rows], return_counts=True)
    many = min(max(16, len(distinct_rows) / 10), len(distinct_rows) / 2)
    keys = np.where(np.isin(questions, asked[times > many]), rows, questions)

    held_out = split.held_out
    if cut == count and np.isin(keys[split.training], keys[held_out]).any():
        first_of_each = np.sort(np.unique(keys, return_index=True)[1])
        held_out = np.flatnonzero(np.isin(keys, keys[_evenly_spaced(first_of_each)]))
    training = np.flatnonzero(~np.isin(keys[:cut], keys[held_out]))
    return Split(training, held_out if cut < count else thinned(held_out, MOST_HELD_OUT))


def _evenly_spaced(numbers: np.ndarray) -> np.ndarray:
    size = max(1, min(len(numbers) // 10, MOST_HELD_OUT))
    stride = max(1, len(numbers) // size)
    return numbers[stride - 1 :: stride][:size]


def thinned(numbers: np.ndarray, limit: int) -> np.ndarray:
    """At most ``limit`` of them, evenly spaced."""
    return numbers[np.arange(limit) * len(numbers) // limit] if len(numbers) > limit else numbers

"""The language model's peak memory, and its time to read rows, at ten times the data."""

import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.csv
import pyarrow.parquet

from benchmarks.measure import Result, trainer_command, watched
from everyrank.data import text
from everyrank.runtime.checks import Check

# Evaluation reads all of the held-out tenth, so only a tiny model gets through it in minutes.
_SIZES = ("--hidden-size", 4, "--intermediate-size", 4, "--layers", 1, "--context", 16)
TINY = (*_SIZES, "--heads", 1, "--kv-heads", 1)


def peak(corpus: Path, out: Path, *more: object) -> int:
    flags = ("--preset", "cpu", "--device", "cpu", "--steps", 20, "--micro-batch", 128, *TINY)
    more += ("--cache", out.with_name("cache"))
    return watched(*trainer_command("language_model", out, "--data", corpus, *flags, *more))[0]


def measure(scratch: Path) -> Iterator[Result]:
    lines = b"".join(path.read_bytes() for path in text.sample_files())
    megabyte = lines.decode().encode("ascii", "replace")[: 10**6]
    for name in ("rows.jsonl", "rows.json.gz", "rows.csv.zst", "rows.parquet"):
        yield from rows(scratch / name, megabyte.decode())
    yield from plain_text(scratch, megabyte)


def write_rows(path: Path, megabyte: str, copies: int) -> None:
    """2,000 rows for each copy. Their numbers keep Parquet from storing a text only once."""
    texts = [megabyte[start : start + 500] for start in range(0, len(megabyte), 500)]
    table = pyarrow.table({"text": [f"{n} {text}" for n, text in enumerate(texts * copies)]})
    with pyarrow.output_stream(path) as file:  # it compresses as the name says
        if ".parquet" in path.suffixes:
            pyarrow.parquet.write_table(table, file)
        elif ".csv" in path.suffixes:
            pyarrow.csv.write_csv(table, file)
        elif ".json" in path.suffixes:
            file.write(json.dumps(table.to_pylist()).encode())
        else:
            file.write("\n".join(map(json.dumps, table.to_pylist())).encode())


def rows(path: Path, megabyte: str) -> Iterator[Result]:
    """A dry run reads and tokenises every row, and starts no rank to hide that in."""
    seconds, peaks = [], []
    for copies in (50, 500):
        write_rows(path, megabyte, copies)
        began = time.monotonic()
        peaks.append(peak(path, path.with_name("out"), "--dry-run"))
        seconds.append(time.monotonic() - began)
    path.unlink()
    shutil.rmtree(path.with_name("cache"))
    what = f"on a million rows of {path.name}, over that on 100,000"
    check = Check(f"time {what}", seconds[1] / seconds[0], "<=", 11)
    yield Result(check, f"{seconds[1]:.1f} s against {seconds[0]:.1f} s")
    yield _memory(f"peak memory {what}", peaks)


def _memory(name: str, peaks: list[int]) -> Result:
    detail = f"{peaks[1] / 2**20:,.0f} MiB against {peaks[0] / 2**20:,.0f} MiB"
    return Result(Check(name, peaks[1] / peaks[0], "<=", 1.2), detail)


def plain_text(scratch: Path, megabyte: bytes) -> Iterator[Result]:
    peaks = []
    for size in (100, 1000):
        with (scratch / "corpus.txt").open("wb") as file:
            file.writelines([megabyte] * size)
        peaks.append(peak(scratch / "corpus.txt", scratch / str(size)))
    yield _memory("peak memory on 1 GB of text, over that on 100 MB", peaks)

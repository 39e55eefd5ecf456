"""Finding what a job left behind, and telling logs, dumps and traces apart."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from everyrank.errors import BadInput

Kind = Literal["log", "dump", "trace"]
#: In a folder, these hold code, settings and data, which may quote any error.
_NOT_LOGS = re.compile(
    r"\.(py|ipynb|sh|sbatch|slurm|md|rst|html|svg|toml|ya?ml|json|jsonl|csv|tsv|c|cpp|cu|h|js)$"
)
#: torchrun's folder for each restart, and that of our Slurm script for each requeue.
_ATTEMPT = re.compile(r"(?:attempt_|start-)(\d+)")


@contextmanager
def opened(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, mode, **options) as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _kind(path: Path) -> Kind | None:
    with opened(path, "rb") as file:
        head = file.read(4096)
    if head.startswith(b"\x80"):  # a pickle
        return "dump" if re.search(rb"pg_config|entries", head) else None
    if re.match(rb"(\xef\xbb\xbf)?\s*\{", head):
        if re.search(rb'"(traceEvents|schemaVersion|distributedInfo)"', head):
            return "trace"
        if re.search(rb'"pg_(config|status)"|"collective_seq_id"', head):
            return "dump"
    # A log on a network disk may have a hole of zeros. UTF-16 has one after each letter.
    has_a_hole = path.suffix in (".log", ".out", ".err") and not re.search(rb"(\w\0){4}", head)
    return "log" if has_a_hole or b"\0" not in head else None


def _walk(folder: Path, notes: list[str]) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        attempts = {name: int(m[1]) for name in folders if (m := _ATTEMPT.fullmatch(name))}
        earlier = sorted(attempts, key=attempts.__getitem__)[:-1]
        note = "The job was started several times, and only its last folder of logs was read."
        if earlier and note not in notes:
            notes.append(note)
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in earlier)
        paths = (Path(parent, name) for name in sorted(names) if name[0] != ".")
        yield from filter(Path.is_file, paths)


def find(paths: Sequence[Path], notes: list[str]) -> list[tuple[Path, Kind]]:
    """Each file that can be read, with its kind. ``notes`` gets what was left out."""
    kinds: dict[Path, tuple[Path, Kind]] = {}  # by the real path, so that none is read twice
    others = []
    for given in paths:
        if os.path.isdir(given):
            for path in _walk(given, notes):
                try:
                    kind = _kind(path)
                except BadInput as error:
                    notes.append(f"Left out: {error}.")
                    continue
                if kind and not (kind == "log" and _NOT_LOGS.search(path.name.removesuffix(".gz"))):
                    kinds.setdefault(path.resolve(), (path, kind))
        # A pipe can be read only once.
        elif kind := "log" if os.path.exists(given) and not given.is_file() else _kind(given):
            kinds.setdefault(given.resolve(), (given, kind))
        else:
            others.append(f"{given} is not a UTF-8 log, a flight recorder dump or a trace.")
    if not kinds:
        nothing = f"there is no log, flight recorder dump or trace in {paths[0]}."
        raise BadInput(others[0] if others else nothing)
    if all(path.is_file() and not path.stat().st_size for path in kinds):
        raise BadInput(f"there is only empty output in {paths[0]}. Give the job's stderr too.")
    notes.extend(f"Left out: {other}" for other in others[:3])
    return list(kinds.values())


def rank_in_name(path: Path) -> int | None:
    """The 3 of ``rank3.log``. A local rank or a node's rank is no rank of the job."""
    found = re.search(r"(?i)(local|node)?[-_]?rank[-_]?(\d+)", path.name)
    return int(found[2]) if found and not found[1] else None

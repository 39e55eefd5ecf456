"""Reading a flight recorder's dump, without running any code that it may hold."""

import json
import math
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from everyrank.diagnose import files
from everyrank.errors import BadInput

DEFAULT = "the default group"
#: Every rank passes these the same amount. To others, such as all_to_all, it need not.
_SAME_SIZE = re.compile(
    r"all_reduce|broadcast|reduce|_all_gather_base|_reduce_scatter_base|all_gather_single"
)
_LIBRARY = re.compile(r"(site|dist)-packages|^<")


@dataclass(frozen=True)
class Call:
    name: str
    #: The number of elements and the dtypes, where the ranks must agree on them.
    payload: str
    #: The innermost line outside any installed package.
    caller: str
    #: Whether it is known to have ended well. gloo does not record that.
    completed: bool
    pending: bool
    seconds: float

    def __str__(self) -> str:
        return self.name + (f" of {self.payload}" if self.payload else "") + self.caller


@dataclass(frozen=True)
class Group:
    name: str
    #: Empty if the dump does not say.
    members: tuple[int, ...]


@dataclass(frozen=True)
class Dump:
    path: Path
    rank: int
    #: Each group's collectives, by their numbers.
    calls: dict[Group, dict[int, Call]]
    #: Whether it goes back to the job's start. The recorder overwrites its oldest entries.
    is_whole: bool
    #: Whether a send or a receive was unfinished.
    waits_for_a_peer: bool
    #: The group and the number of each unfinished collective.
    pending: list[tuple[Group, int]]


class _DataOnly(pickle.Unpickler):
    """A pickle can call only what it can name, and a dump needs nothing but plain values."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would load {module}.{name}, and a dump holds only data")


def _is_pending(entry: dict[str, Any]) -> bool:
    return entry["state"] != "completed" and not entry.get("retired")


def _is_between_peers(entry: dict[str, Any]) -> bool:
    return bool(entry.get("is_p2p")) or entry["profiling_name"].endswith(":coalesced")


def _call(entry: dict[str, Any]) -> Call:
    name, payload = entry["profiling_name"].rpartition(":")[2], ""
    if _SAME_SIZE.fullmatch(name):
        count = sum(math.prod(map(int, shape)) for shape in entry["input_sizes"])
        payload = " ".join([str(count), *sorted(set(entry.get("input_dtypes", ())))])
    frames = (f for f in entry.get("frames", ()) if not _LIBRARY.search(f["filename"]))
    caller = next((f", from {Path(f['filename']).name}:{f['line']}" for f in frames), "")
    seconds = int(entry["time_created_ns"]) / 1e9
    return Call(name, payload, caller, entry["state"] == "completed", _is_pending(entry), seconds)


def _group(name: str, description: str, config: dict[str, Any]) -> Group:
    is_default = description == "default_pg"
    # gloo lists a group's ranks under no name, so with several groups they are any one's.
    listed = str(config.get(name, {}).get("ranks", ""))
    members = tuple(int(rank) for rank in re.findall(r"\d+", listed))
    return Group(DEFAULT if is_default else f"group {name}", members)


def _parse(path: Path, rank: int, content: dict[str, Any]) -> Dump:
    entries = content.get("entries", [])
    is_whole = bool(entries) and entries[0]["record_id"] == 0
    calls: dict[Group, dict[int, Call]] = {}
    on_gloo = set()
    for entry in entries:
        if not _is_between_peers(entry):
            name, description = entry["process_group"]
            group = _group(name, description, content.get("pg_config", {}))
            calls.setdefault(group, {}).setdefault(int(entry["collective_seq_id"]), _call(entry))
            on_gloo.update([group] if entry["profiling_name"].startswith("gloo:") else [])
    # gloo's numbers count a rank's sends and receives too, which it does not record.
    for group in on_gloo:
        if is_whole:
            calls[group] = dict(enumerate(calls[group].values(), 1))
        elif max(calls[group]) - min(calls[group]) >= len(calls[group]):
            del calls[group]
    waits = any(map(_is_pending, filter(_is_between_peers, entries)))
    pending = [(group, n) for group, made in calls.items() for n in made if made[n].pending]
    return Dump(path, rank, calls, is_whole, waits, pending)


def read(path: Path) -> Dump:
    if not (number := re.search(r"(\d+)(\.[a-z]+)*$", path.name)):
        raise BadInput(f"{path}: a dump's name must end with its rank, as rank_3 does.")
    with files.opened(path, "rb") as file:
        is_json = file.read(1) != b"\x80"
        file.seek(0)
        try:
            content = json.load(file) if is_json else _DataOnly(file).load()
            return _parse(path, int(number[1]), content)
        except Exception as error:  # a broken pickle can raise nearly anything
            raise BadInput(f"{path} is not a whole flight recorder dump: {error!r}") from None

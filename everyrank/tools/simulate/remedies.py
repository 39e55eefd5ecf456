"""What makes a script fit that has run out of memory. Each remedy is tried, and none is guessed."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from everyrank import plan
from everyrank.errors import BadInput
from everyrank.simulator.hollow.recording import Recording
from everyrank.tools.simulate import verdicts
from everyrank.tools.simulate.ranks import Script

#: A flag for the samples on a GPU at once, in the spellings that scripts have, the likeliest first.
_BATCH_FLAGS = (
    r"micro.?batch|per.?(device|gpu).?(train.?)?batch|(local|device).?batch",
    "batch|^-b$",
)
_NOT_A_BATCH = re.compile("eval|val|test|global|total|num|log|accum")
_MOST_TRIES = 3
_EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@dataclass(frozen=True)
class Remedy:
    change: str
    #: The verdict with that change.
    verdict: str
    peak_reserved_bytes: int


def try_them(script: Script, full: Recording, progress: Callable[[str], None]) -> list[Remedy]:
    """Of each kind, the mildest that fits, or else the last that was tried."""
    kinds = [_smaller_batches(script)]
    if full.memory.peak_reserved - full.memory.peak_allocated > 0.03 * full.memory.peak_reserved:
        setting = " ".join(f"{name}={value}" for name, value in _EXPANDABLE.items())
        kinds.append(iter([(setting, replace(script, variables=_EXPANDABLE))]))
    parts = full.memory.by_purpose
    state = parts["weights"] + parts["gradients"] + parts["optimizer state"]
    is_sharded = any(call.caller == "fsdp" for call in full.calls)
    if is_sharded and state > 0.1 * full.memory.peak_allocated:  # more GPUs shrink nothing else
        kinds.append(_more_gpus(script))
    found = []
    for changes in kinds:
        tried = []
        for change, changed in changes:
            progress(f"Trying {change}.")
            with suppress(BadInput):
                outcome = verdicts.judge(replace(changed, output=None).run(), changed.cluster)
                tried.append(
                    Remedy(change, outcome.verdict, outcome.recording.memory.peak_reserved)
                )
                if outcome.verdict != "out of memory":
                    break
        found += tried[-1:]
    return found


def find_batch(flags: Sequence[str]) -> tuple[str, int, int] | None:
    """The flag, its value, and the position of the word that holds the value."""
    for pattern in _BATCH_FLAGS:
        for position, word in reversed(list(enumerate(flags))):
            name, equals, value = word.partition("=")
            if not equals:
                position, value = position + 1, "".join(flags[position + 1 : position + 2])
            is_batch = re.search(pattern, name.lower()) and not _NOT_A_BATCH.search(name.lower())
            if is_batch and value.isdecimal() and (equals or name.startswith("-")):
                return name + (equals or " "), int(value), position
    return None


def _smaller_batches(script: Script) -> Iterator[tuple[str, Script]]:
    path, *flags = script.argv
    if not (found := find_batch(flags)):
        return
    name, size, position = found
    halves = [size >> times for times in range(1, size.bit_length())]
    for smaller in halves if len(halves) <= _MOST_TRIES else [*halves[: _MOST_TRIES - 1], 1]:
        flags[position] = f"{name}{smaller}" if name.endswith("=") else str(smaller)
        yield f"{name}{smaller}", replace(script, argv=[path, *flags])


def _more_gpus(script: Script) -> Iterator[tuple[str, Script]]:
    old = script.cluster
    for gpus in (2 * old.gpus, 4 * old.gpus):
        per_node = old.gpus_per_node if old.gpus >= 8 or old.gpus > old.gpus_per_node else None
        cluster = plan.cluster(old.gpu, gpus, per_node, old.memory, old.network)
        yield f"--gpus {gpus}", replace(script, cluster=cluster)

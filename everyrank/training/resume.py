"""Finding the checkpoint to resume from, before any rank trains."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from everyrank.errors import BadInput
from everyrank.launch import environ, exchange
from everyrank.runtime.run import Run
from everyrank.training import changed_flags, trackers
from everyrank.training.checkpoints import (
    EXPORT,
    FORMAT,
    INDEX,
    SUMS,
    Checkpoints,
    checkpoint_files,
    delete_from_store,
    read_state,
    saved_steps,
    sum_line,
)
from everyrank.training.config import Config
from everyrank.training.folder import decide_once, not_merged
from everyrank.training.history import LOG


def open_checkpoints(
    run: Run,
    config: Config,
    identity: Mapping[str, Any],
    *,
    export: Iterable[str] = (),
    notes: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Checkpoints:
    """Look in ``--out`` for the newest whole checkpoint. Call it before the launch.

    :param identity: as JSON values, all that a resumed run must have in common with it. The nodes
        of this run must agree on it too.
    :param export: the files that the export has beside the weights. If one would replace a file
        that the trainer did not write, the run is refused now, and not after its last step.
    :param notes: JSON values to keep in each checkpoint, for :func:`saved_notes`.
    :param settings: by a flag's name, a hash of the file that it names. Like any flag outside the
        identity, it may change while steps are left.
    """
    root, synced = run.out / "checkpoints", config.synced_out
    wanted = json.loads(json.dumps({"program": run.program, **identity}))
    exchange.require_agreement(wanted, run.timeout)
    flags = changed_flags.settings_of(config) | dict(settings or {})
    once = partial(decide_once, run, synced)
    once(lambda: _listing(root))  # nothing is deleted until every node has seen the same files
    steps = once(lambda: saved_steps(root))
    step = next((s for s in reversed(steps) if is_whole(root / f"step-{s}", run, synced)), 0)
    if step:
        once(lambda: _require_match(root / f"step-{step}", wanted))
        once(lambda: changed_flags.require_effect(root / f"step-{step}", config, flags, run.flags))
    else:
        once(lambda: _require_nothing_to_lose(root, steps, config))
    _reserve_files(run, config, steps, export)
    once(lambda: _set_aside(root, [later for later in steps if later > step], synced))

    about = {"identity": wanted, "settings": flags, "notes": notes or {}}
    kept = once(lambda: _own_checkpoints(root, wanted, synced))
    checkpoints = Checkpoints(root, run.files, about, config.keep, step, synced, dict(kept))
    while (best := checkpoints.best) not in (None, step):
        if is_whole(root / f"step-{best}", run, synced):
            break
        once(partial(_set_aside, root, [best], synced))
        del checkpoints.kept[best]
    if step:
        print(f"Resuming from the checkpoint of step {step}", flush=True)
    return checkpoints


def saved_notes(run: Run) -> dict[str, Any]:
    """The ``notes`` of the run that ``--out`` holds, if it holds one."""
    root = run.out / "checkpoints"
    states = (read_state(root / f"step-{step}") for step in reversed(saved_steps(root)))
    return next((state["notes"] for state in states if "notes" in state), {})


def reserve_export(run: Run, names: Iterable[str]) -> None:
    """Refuse now if the weights, or one of these files, would replace someone else's."""
    shards = (path.name for path in run.out.glob("model-*-of-*.safetensors"))
    run.on_rank_0(lambda: run.files.reserve([EXPORT, INDEX, *shards, *names], "export"))


def _reserve_files(run: Run, config: Config, steps: list[int], export: Iterable[str]) -> None:
    folders = [f"checkpoints/step-{step}" for step in steps]
    names = [LOG, *(name for tracker in config.trackers for name in trackers.FILES[tracker])]
    programs = (read_state(run.out / f).get("identity", {}).get("program") for f in folders)
    ran_here = run.program in programs
    if ran_here:  # a checkpoint shows whose log this is, when the record of the files is lost
        run.files.adopt(["run.json", *names])
    run.declare(names)
    reserve_export(run, export)
    run.on_rank_0(lambda: None if ran_here or run.files.recorded() else run.files.reserve(folders))


def _own_checkpoints(root: Path, wanted: dict[str, Any], synced: bool) -> list[list[Any]]:
    """Each one's step and held-out loss. In a store, one may lack its ``state.json``."""
    found = []
    for step in saved_steps(root):
        state = read_state(root / f"step-{step}")
        if not _differences(state["identity"], wanted) if state else synced:
            found.append([step, state.get("val_loss")])
    return found


def _listing(root: Path) -> str:
    names = sorted(str(path.relative_to(root)) for path in root.glob("step-*/shard-*"))
    return hashlib.sha256(repr(names).encode()).hexdigest()


def is_whole(folder: Path, run: Run, synced: bool = False) -> bool:
    """Under torchrun, the ranks that see one copy of the folder each hash some of its files."""
    index, ranks = environ.rank(), environ.world_size()
    if synced:
        index, ranks = environ.local_rank(), environ.local_world_size()
    copy = environ.rank() - index  # by the first rank that sees it
    verdict, refusal = exchange.attempt(lambda: _hashes_match(folder, index, ranks), "--out")
    copies: dict[int, bool] = {}
    for first, whole, error in exchange.all_gather(
        [copy, verdict, refusal], run.timeout, slow=True
    ):
        if error:
            exchange.refuse(error, run.timeout)
        copies[first] = copies.get(first, True) and whole
    if odd := [first for first, whole in copies.items() if whole != copies[0]]:
        exchange.refuse(not_merged(odd[0]), run.timeout)
    return copies[0]


def _hashes_match(folder: Path, index: int, ranks: int) -> bool:
    files = checkpoint_files(folder)
    try:
        lines = (folder / SUMS).read_bytes().splitlines(keepends=True)
        with ThreadPoolExecutor(8) as pool:
            found = [line.encode() for line in pool.map(sum_line, files[index::ranks])]
    except FileNotFoundError:
        return False
    return len(lines) == len(files) and found == lines[index::ranks]


def _require_nothing_to_lose(root: Path, steps: list[int], config: Config) -> None:
    """Before a start from step 1."""
    if steps and not config.synced_out:
        raise BadInput(f"every checkpoint in {root} is damaged. Move it away to start again.")
    # While a synced run's first checkpoint is still there, it is normal that none has arrived.
    if steps and steps[0] > config.checkpoint_every:
        raise BadInput(
            f"no checkpoint in {root} arrived whole before the older ones were deleted. "
            "Empty it to start again, with a larger --keep or --checkpoint-every."
        )
    if model := next(root.parent.glob("model*.safetensors"), None):
        raise BadInput(
            f"{root.parent} holds a finished model, {model.name}, and no checkpoint to resume "
            "from. A new run would overwrite it: move it away, or change --out."
        )


def _set_aside(root: Path, damaged: list[int], synced: bool) -> None:
    for step in damaged:
        if synced:  # a store would keep the files under their old name too
            delete_from_store(root / f"step-{step}")
            print(f"The checkpoint of step {step} did not arrive whole, and is deleted")
        else:
            endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
            names = (root / f"damaged-{step}{ending}" for ending in endings)
            aside = (root / f"step-{step}").rename(next(n for n in names if not n.exists()))
            print(f"The checkpoint of step {step} is damaged. It is now {aside}")


def _differences(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    names = ["program"] if saved["program"] != wanted["program"] else list(saved)
    return [name for name in names if saved[name] != wanted.get(name)]


def require_known_format(folder: Path) -> dict[str, Any]:
    """A whole checkpoint's ``state.json``."""
    state = read_state(folder)
    if state.get("format", FORMAT + 1) > FORMAT:
        found = state.get("format", "unknown")
        raise BadInput(f"{folder} has format {found}. Upgrade everyrank to read it.")
    return state


def _require_match(folder: Path, wanted: dict[str, Any]) -> None:
    saved = require_known_format(folder)["identity"]
    if names := _differences(saved, wanted):
        differences = "; ".join(
            f"{name} was {str(saved[name])[:200]} and is now {str(wanted.get(name))[:200]}"
            for name in names
        )
        raise BadInput(
            f"cannot resume {folder}: {differences}. "
            f"Give the same flags and data, or another --out."
        )

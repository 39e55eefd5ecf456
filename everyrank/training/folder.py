"""Making ``--out`` this run's alone, and deciding things about it once for all ranks."""

import json
import os
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from everyrank.errors import BadInput
from everyrank.launch import environ, exchange
from everyrank.runtime.run import Run
from everyrank.training.config import Config


def is_writer(synced: bool) -> bool:
    """One rank writes to each copy of ``--out``. With ``--synced-out``, each node has its own."""
    return environ.rank() == 0 or (synced and environ.local_rank() == 0)


def decide_once(run: Run, synced: bool, decide: Callable[[], Any]) -> Any:
    """Under torchrun every rank runs the top level. Rank 0 decides, and all get its answer.

    With ``--synced-out``, one rank of each node decides, and their answers must agree.
    """
    mine = exchange.attempt(decide, "--out") if is_writer(synced) else None
    answers = exchange.all_gather(mine, run.timeout, slow=True)
    answer, refusal = answers[0]
    for rank, theirs in enumerate(answers):
        if theirs and theirs != answers[0] and not refusal:
            refusal = theirs[1] or not_merged(rank)
    if refusal:
        exchange.refuse(refusal, run.timeout)
    return answer


def not_merged(rank: int) -> str:
    return (
        f"rank {rank}'s --out holds other checkpoints than rank 0's. With --synced-out, copy "
        "every node's files to every node before the start."
    )


def claim(run: Run, config: Config) -> None:
    """Lock ``--out`` until the run ends. The system drops the lock if the process is killed."""
    _refuse_bad_places(run.out, config)
    synced, owner = config.synced_out, run.out / ".everyrank-owner"

    def lock() -> str:
        import fcntl  # Windows lacks it, and must get as far as the message about WSL

        run.out.mkdir(parents=True, exist_ok=True)
        file = run.held.enter_context((run.out / ".lock").open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            hint = " If the nodes share it, leave out --synced-out." if synced else ""
            raise BadInput(
                f"another run is using {run.out}{_holder(owner)}. Stop it, or change --out.{hint}"
            ) from None
        token = "" if synced else secrets.token_hex(8)
        if environ.rank() == 0:  # in a synced folder, no file may have two writers
            mine = {"host": socket.gethostname(), "process": os.getpid(), "token": token}
            owner.write_text(json.dumps(mine), encoding="utf-8")
            run.held.callback(owner.unlink, missing_ok=True)
        return token

    token = decide_once(run, synced, lock)
    if not synced:
        sees = exchange.all_gather(owner.exists() and token in owner.read_text(), run.timeout)
        if not all(sees):
            message = f"rank {sees.index(False)} does not see rank 0's --out."
            exchange.refuse(f"{message} Use a disk that all nodes share.", run.timeout)


def _holder(owner: Path) -> str:
    with suppress(OSError, ValueError, LookupError, TypeError):
        found = json.loads(owner.read_bytes())
        return f": process {found['process']} on {found['host']}"
    return ""


def _refuse_bad_places(out: Path, config: Config) -> None:
    cache = config.cache
    assert cache
    for flag, place in (("--out", out), ("--cache", cache)):
        for name, data in (("--data", config.data), ("--val-data", config.val_data)):
            if data and place.resolve().is_relative_to(data.resolve()):
                raise BadInput(f"{flag} {place} is inside {name}, and would be read as data.")
    if cache.resolve().is_relative_to(out.resolve()):
        raise BadInput(
            f"{cache} would put your training data into the folder of the model, which people "
            "publish. Give a --cache outside --out."
        )
    if config.synced_out and config.prove:
        raise BadInput("--synced-out needs --no-prove: only rank 0's node has the export.")

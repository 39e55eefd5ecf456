"""Exchanging small values between torchrun's ranks through its store, with no process group.

Under our own launcher the top level runs once, so each of these is then about one process alone.
"""

import functools
import itertools
import json
import os
import secrets
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from everyrank.errors import BadInput, RankFailure
from everyrank.launch import environ, store

#: How much longer than the timeout ranks wait for one that prepares data or hashes files.
SLOW_WORK = timedelta(hours=12)
_turns = itertools.count()
Result = TypeVar("Result")


@functools.cache
def job_store(timeout: timedelta) -> dist.Store:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if environ.rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        shared = store.host(address, timeout, port)
    else:
        shared = dist.TCPStore(address, port, is_master=False, timeout=timeout)
    name = name_this_start(shared, environ.rank(), environ.running_ranks(), timeout)
    return dist.PrefixStore(name, shared)


def name_this_start(shared: dist.Store, rank: int, ranks: list[int], timeout: timedelta) -> str:
    """A new prefix that all ranks agree on, whatever earlier starts have left in the store.

    torchrun keeps its store over restarts, and nodes count the restarts differently. So each rank
    asks under a key that only it can know, and rank 0 answers until every rank has heard.
    """
    mine = f"everyrank/{secrets.token_hex(8)}"
    if rank != 0:
        shared.set(f"everyrank/asks/{rank}", mine)
        name = shared.get(mine).decode()
        shared.set(f"{name}/heard/{rank}", "")
        return name
    deadline = time.monotonic() + timeout.total_seconds()
    waiting = ranks[1:]
    while waiting := [r for r in waiting if not shared.check([f"{mine}/heard/{r}"])]:
        if time.monotonic() > deadline:
            raise RankFailure(f"rank {waiting[0]} did not start within the timeout.", waiting)
        for key in (f"everyrank/asks/{r}" for r in waiting):
            if shared.check([key]):
                shared.set(shared.get(key).decode(), mine)
        time.sleep(0.01)
    return mine


def all_gather(value: Any, timeout: timedelta, slow: bool = False) -> list[Any]:
    """Every rank's JSON value, in rank order. Give ``slow`` after work that can take hours."""
    if not environ.launched():
        return [value]
    shared, turn = job_store(timeout), next(_turns)
    keys = {other: f"{turn}/{other}" for other in environ.running_ranks()}
    shared.set(keys[environ.rank()], json.dumps(value))
    shared.wait(list(keys.values()), timeout + SLOW_WORK if slow else timeout)
    values = {other: json.loads(shared.get(key)) for other, key in keys.items()}
    last = values[max(values)]  # it stands for the ranks that a simulation leaves out
    return [values.get(other, last) for other in range(environ.world_size())]


def attempt(action: Callable[[], Result], flag: str) -> tuple[Result | None, str | None]:
    """Its result, or else why it failed, as text to exchange. ``flag`` names the files it uses."""
    try:
        return action(), None
    except BadInput as error:
        return None, str(error)
    except OSError as error:
        return None, f"{flag}: {error}"


def refuse(message: str, timeout: timedelta) -> NoReturn:
    """Every rank calls it, after an exchange that showed them all the same fault."""
    all_gather("read", timeout)  # rank 0 may be serving the store that others still read
    raise BadInput(message)


def require_agreement(facts: Mapping[str, Any], timeout: timedelta) -> None:
    """Stop every rank, with one message, if the nodes differ in their flags, devices or data."""
    first, *others = all_gather(facts, timeout)
    for other_rank, other in enumerate(others, 1):
        for key in first:
            if other.get(key) != first[key]:
                refuse(
                    f"the ranks disagree on {key}: rank 0 has {first[key]}, and rank {other_rank} "
                    f"has {other.get(key)}. Give every node the same flags, GPUs and data.",
                    timeout,
                )

"""Running under torchrun, where this process already is one of the ranks."""

import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

from everyrank.errors import RankFailure
from everyrank.launch import exchange, output, store
from everyrank.launch import rank as rank_side
from everyrank.launch.environ import rank, world_size
from everyrank.launch.rank import Returned
from everyrank.launch.server import environment

_launches = itertools.count()


def join(timeout: timedelta) -> None:
    """Make this process a rank of the job, before the program's top level goes on."""
    # A tool's ranks have torchrun's variables too, and already end with our launcher.
    if dist.is_torchelastic_launched() and not rank_side.has_our_launcher():
        _end_with_the_agent()
    if rank() != 0:  # every rank runs the top level, and one voice is enough
        sys.stdout = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    # A hand-written srun line or a Kubernetes operator often sets only the global numbers.
    hosts = exchange.all_gather(host := socket.gethostname(), timeout)
    os.environ.setdefault("LOCAL_RANK", str(hosts[: rank()].count(host)))
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(hosts.count(host)))


def _end_with_the_agent() -> None:
    """torchrun starts each rank in a session of its own, which outlives it if it is killed."""
    # The session's leader is this process, or a wrapper script between torchrun and it.
    try:
        leader = psutil.Process(os.getsid(0) if sys.platform != "win32" else None)
        agent = leader.ppid()
    except psutil.NoSuchProcess:  # it has ended, or is outside this container
        return

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while leader.ppid() == agent:
                time.sleep(0.5)
        psutil.Process().kill()

    threading.Thread(target=watch, daemon=True).start()


def launch(fn: Callable[..., Any], args: Sequence[Any], timeout: timedelta) -> list[Returned]:
    """Call ``fn(*args)`` in this rank, and return every rank's result."""
    results = _launch(fn, args, timeout)
    if results is None:  # what @record makes of it
        raise RankFailure(f"rank {rank()} called sys.exit(0) and returned no result.", [rank()])
    return results


@record  # torchrun's summary then quotes the error of the rank that failed first
def _launch(fn: Callable[..., Any], args: Sequence[Any], timeout: timedelta) -> list[Returned]:
    # A second process group on the same store would read the first one's stale addresses,
    # so each launch gets a store of its own.
    one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"  # torchrun gives even that its host name
    address = store.LOOPBACK if one_node else os.environ["MASTER_ADDR"]
    server = store.host(address, timeout) if rank() == 0 else None
    port = exchange.all_gather(server and server.port, timeout)[0]
    env = store.variables(address, port)
    if address in (store.LOOPBACK, "localhost"):
        env |= store.loopback_variables()
    results: list[Any] = [None] * world_size()
    stdout = output.Tolerant(sys.__stdout__)  # every rank prints here, unlike at the top level
    with environment(env), redirect_stdout(stdout), ExitStack() as cleanup:
        # init_process_group wraps the hook in one that would swallow our error message.
        cleanup.callback(setattr, sys, "excepthook", sys.excepthook)
        mine = rank_side.call(fn, args)
        if dist.is_initialized():
            dist.destroy_process_group()
        own = dist.PrefixStore(f"results/{port}/{next(_launches)}", exchange.job_store(timeout))
        dist.init_process_group(
            "gloo", store=own, rank=rank(), world_size=world_size(), timeout=timeout
        )
        dist.all_gather_object(results, mine)
        dist.barrier()
        dist.destroy_process_group()
    return results

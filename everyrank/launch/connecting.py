"""Closing two gaps in how torch connects the ranks of a new process group.

gloo
    A rank that has connected may end, or destroy the group, while a neighbour still connects.
    That neighbour then fails with "Connection closed by peer". So the ranks wait for each other.
NCCL
    It connects at a group's first collective, where torch's watchdog does not look yet, so a rank
    waits for ever on one that never comes. A thread of ours keeps the timeout there.

torch has a switch for each, and both change too much. ``TORCH_DIST_INIT_BARRIER`` also holds up
fake groups. ``TORCH_NCCL_USE_COMM_NONBLOCKING`` changes how every NCCL call runs, and torch turned
it off after it hung. Nothing public runs for every new group, so this wraps a private function.
"""

import functools
import inspect
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from torch.distributed import constants, distributed_c10d

#: Seconds past the timeout, in which NCCL's own watchdog can speak first and save its records.
MARGIN = 5
_TORCHS_OWN_TIMEOUTS = (constants.default_pg_timeout, constants.default_pg_nccl_timeout)
#: The modules whose calls into C++ can be the first collective of a group.
_COLLECTIVES = (
    "torch.distributed.distributed_c10d",
    "torch.distributed._functional_collectives",
    "torch.distributed.utils",
)


@contextmanager
def guarded() -> Iterator[None]:
    """Guard every process group that is made inside."""
    make_group = distributed_c10d._new_process_group_helper
    watchdog = _Watchdog()

    @functools.wraps(make_group)  # a tool may run a program of ours, which guards it again
    def make_guarded_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(make_group).bind(*args, **kwargs).arguments
        backends = dist.BackendConfig(given["backend"]).get_device_backend_map().values()
        timeout = given["timeout"]
        # A mesh leaves its groups at torch's timeout, and a program can only lower that afterwards.
        if not dist.is_initialized() or timeout not in _TORCHS_OWN_TIMEOUTS:
            watchdog.timeout = max(watchdog.timeout, timeout)
        if "nccl" in backends and given["group_size"] > 1 and not watchdog.ident:
            watchdog.start()
        group, store = make_group(*args, **kwargs)
        if "gloo" in backends and store is not None:  # None if this rank is no member
            _wait_for_all(store, cast(dist.ProcessGroup, group).size(), timeout)
        return group, store

    distributed_c10d._new_process_group_helper = make_guarded_group
    try:
        yield
    finally:
        distributed_c10d._new_process_group_helper = make_group
        watchdog.stopped.set()


def _wait_for_all(store: dist.Store, size: int, timeout: timedelta) -> None:
    """A group that is destroyed and made again has the same keys, so the count goes on."""
    generation, arrival = divmod(store.add("connected", 1) - 1, size)
    if arrival == size - 1:
        store.set(f"all connected/{generation}", "")
    store.wait([f"all connected/{generation}"], timeout)


class _Watchdog(threading.Thread):
    """Aborts the rank, as NCCL's watchdog does, when one collective outlasts ``timeout``."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.timeout = timedelta(0)
        self.stopped = threading.Event()

    def run(self) -> None:
        while not self.stopped.wait(0.5):
            limit = self.timeout.total_seconds()
            for name, seconds in _collectives_in_progress():
                if seconds > limit + MARGIN:
                    message = f"Timed out after {limit:.0f} seconds waiting for the other ranks"
                    print(f"{message} in {name}", file=sys.stderr, flush=True)
                    os.abort()


def _collectives_in_progress() -> Iterator[tuple[str, float]]:
    """Each one's name, and the seconds since it was first seen.

    That time is kept in the call's own frame. If we held the frame instead, it would keep its
    callers' variables alive after they return, and with them their tensors on the GPU.
    """
    now = time.monotonic()
    for frame in sys._current_frames().values():
        if frame.f_globals.get("__name__") == "torch._ops" and frame.f_back:
            frame = frame.f_back
        if frame.f_globals.get("__name__") in _COLLECTIVES:
            first_seen = frame.f_locals.setdefault(f"first seen at {frame.f_lasti}", now)
            yield frame.f_code.co_name, now - first_seen

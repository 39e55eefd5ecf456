"""The watchdog that keeps the timeout while NCCL connects. tests/cuda has it abort a rank."""

import threading
import time
import weakref
from datetime import timedelta

import torch

from everyrank.launch import connecting

# To the watchdog this is one of torch's collectives, which waits in native code.
_MODULE = {"__name__": "torch.distributed.distributed_c10d"}
exec("def all_reduce(lock): lock.acquire()", _MODULE)
all_reduce = _MODULE["all_reduce"]


def held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


def test_it_keeps_no_tensor_alive_after_a_slow_collective():
    def step():
        activations, lock = torch.ones(3), held_lock()
        threading.Timer(1.5, lock.release).start()
        all_reduce(lock)
        return weakref.ref(activations)

    watchdog = connecting._Watchdog()
    watchdog.timeout = timedelta(hours=1)
    watchdog.start()
    try:
        activations = step()
        time.sleep(0.1)  # a look at the frames may be under way
        assert activations() is None
    finally:
        watchdog.stopped.set()


def test_a_call_is_timed_from_when_it_is_first_seen_and_the_next_one_afresh():
    for _ in range(2):
        lock = held_lock()
        thread = threading.Thread(target=all_reduce, args=(lock,))
        thread.start()
        while not (seen := list(connecting._collectives_in_progress())):
            time.sleep(0.01)
        assert seen == [("all_reduce", 0)]
        time.sleep(0.1)
        assert [seconds >= 0.1 for _, seconds in connecting._collectives_in_progress()] == [True]
        lock.release()
        thread.join()

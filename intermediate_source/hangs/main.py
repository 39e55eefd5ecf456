"""
When training hangs: find the rank and the line
===============================================

The log stops, the GPUs look busy, and ten minutes later the job dies of an NCCL timeout. Most
often, the ranks are waiting in a :doc:`collective </intermediate/collectives/main>` that one of
them never called, or called differently: a deadlock. The ranks that waited raise the error, so the
error points at the wrong ranks and at a line that is correct. This page makes eight such faults
happen, and traces each to its rank and line. The method is the same every time: make every rank say
where it is, and look for the odd one out.

Is your job hanging right now? Don't kill it yet: follow :doc:`/guides/nccl-timeout`. If it has
never got past its start on several nodes, run :doc:`everyrank doctor </guides/doctor>`.

.. diagram:: hangs

   Three ranks finish all-reduces 7 and 8. Ranks 0 and 1 wait in the ninth and report a timeout.
   Rank 2, the cause, is somewhere else and reports nothing.

The short version
-----------------

Add these lines before you need them. Make ``timeout`` a ``timedelta`` that is a little longer than
your slowest save or evaluation. A hang then ends in an error, and each rank on the node that failed
prints the line at which it stood. Look for the rank whose line differs from the others'.

.. code-block:: diff

   +import faulthandler
   +import signal

   +faulthandler.enable()
   +faulthandler.register(signal.SIGTERM, chain=True)
   -dist.init_process_group(backend)
   +dist.init_process_group(backend, timeout=timeout)

Those are the first two of five tools:

=====================  ==========================================  =================================
tool                   tells you                                   when to use it
=====================  ==========================================  =================================
a timeout              that a rank waited, not for whom            always
stack dumps            the line at which each rank stands          always
the flight recorder    the first collective on which ranks differ  always
debug mode             whose shape or dtype differs, at the call   in a rerun: it slows collectives
``monitored_barrier``  which ranks did not arrive                  around code that you suspect
=====================  ==========================================  =================================

This program starts jobs of its own, so run it with ``python``, and not with ``torchrun``.

.. fold:: Imports and flags
"""

import ctypes
import faulthandler
import importlib
import linecache
import multiprocessing
import os
import pickle
import queue
import re
import secrets
import signal
import socket
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

import everyrank
from everyrank import max_difference, plots
from everyrank.data import load_images
from everyrank.diagnose import examine

# It takes three ranks to have an odd one out.
run = everyrank.start("hangs", nproc=3, world_sizes=range(3, 9), writes=["jobs"], driver=True)
data = run.load(load_images)
CULPRIT = run.world_size - 1 - run.seed % (run.world_size - 1)  # where most faults are planted
TIMEOUT = timedelta(seconds=2)  # for the jobs that are meant to hang
STEPS, BATCH = 4, 8
IMAGES = data.train_images[: STEPS * run.world_size * BATCH].flatten(1).double() / 255
LABELS = data.train_labels[: len(IMAGES)].clone()

# %%
# Make every hang leave evidence
# ------------------------------
#
# **A timeout** turns a hang into an error. The default is 10 minutes on NCCL and 30 on gloo. The
# jobs on this page wait for two seconds.
#
# **A stack dump** lists the calls that each thread is in. Python's ``faulthandler`` writes one on a
# crash or a signal, even while the rank is blocked inside C++. When one rank fails, ``torchrun``
# sends SIGTERM to the others on its node. Ask for a dump on that signal, and even a rank with no
# error tells you where it was. If you have a SIGTERM handler of your own, install it first.
#
# **The flight recorder** is PyTorch's list of a rank's last 2,000 collectives, each with its
# number, its shapes and the stack that called it. The recorder is on by default, and NCCL saves it
# at a timeout. On gloo you save it yourself, here through a private function. There is also a
# :doc:`public, experimental way </guides/nccl-timeout>`.


# Runs on every rank
def init_distributed(backend: str = "gloo", timeout: timedelta = TIMEOUT) -> None:
    dist.init_process_group(backend, timeout=timeout)


def with_evidence(program: Callable[[int], None], rank: int, folder: Path) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    try:
        program(rank)
    finally:
        c10d: Any = torch._C._distributed_c10d
        (folder / f"flight{rank}").write_bytes(c10d._dump_fr_trace())


# %%
# Run jobs that fail
# ------------------
#
# The folded code is this page's laboratory, and your own job needs none of it. ``run_job`` stands
# in for ``torchrun``: it starts the ranks, sends SIGTERM to those that outlast the first, and
# prints each rank's last error. The whole logs stay in the run's folder.
#
# Most faults are planted on the rank ``CULPRIT``, at a line marked ``# <- here``. No diagnosis
# looks at either. Only ``check_blame`` does, to check that the tools named that rank and that line.
#
# .. fold:: The laboratory: start the ranks, collect their logs and check a diagnosis


def one_rank(program: Callable[[int], None], rank: int, folder: Path) -> None:
    import resource  # not at the top, as Windows lacks it

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a planted crash needs no core file
    with (folder / f"rank{rank}.log").open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(run.world_size))
    torch.set_num_threads(1)
    with_evidence(program, rank, folder)


def supervise(
    program: Callable[[int], None], folder: Path, level: dist.DebugLevel
) -> list[int | None]:
    folder.mkdir(parents=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    importlib.import_module("torch._dynamo")  # DDP's slow import must not count as a hang
    dist.set_debug_level(level)
    ranks = [
        multiprocessing.Process(target=one_rank, args=(program, rank, folder))
        for rank in range(run.world_size)
    ]
    for process in ranks:
        process.start()
    wait([process.sentinel for process in ranks], run.timeout.total_seconds())
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))
        process.terminate()
        process.join()
    return [process.exitcode for process in ranks]


@dataclass(frozen=True)
class JobLogs:
    program: Callable[[int], None]
    folder: Path
    logs: list[str]


def run_job(
    program: Callable[[int], None], level: dist.DebugLevel = dist.DebugLevel.OFF
) -> JobLogs:
    # A new folder, or an earlier job's dump could pass for that of a rank which left none.
    folder = run.out / "jobs" / f"{program.__name__}-{secrets.token_hex(4)}"
    (statuses,) = run.launch(supervise, program, folder, level, nproc=1)
    logs = [(folder / f"rank{rank}.log").read_text("utf-8") for rank in range(run.world_size)]
    for rank, (status, log) in enumerate(zip(statuses, logs, strict=True)):
        # gloo begins its errors with a path in brackets.
        errors = re.findall(r"(?:Error|what\(\)): +(?:\[[^]]*/[^]]*\] )?(.*)", log) or ["no error"]
        end = signal.Signals(-status).name if status and status < 0 else f"status {status}"
        print(textwrap.shorten(f"rank {rank}, {end}: {errors[-1]}", 90, placeholder=" …"))
    return JobLogs(program, folder, logs)


def line_in_stack(job: JobLogs, rank: int) -> int:
    """The line of the program at which the rank stood, or 0 if its log has no stack."""
    found = re.findall(rf"line (\d+),? in {job.program.__name__}$", job.logs[rank], re.MULTILINE)
    return int(found[-1]) if found else 0


def source(job: JobLogs, line: int) -> str:
    return linecache.getline(job.program.__code__.co_filename, line).strip()


def check_blame(check: str, job: JobLogs, lines: Mapping[int, int], culprit: int = CULPRIT) -> None:
    """``lines`` has each rank that the diagnosis blames, with the number of its line."""
    for rank, line in lines.items():
        print(f"=> rank {rank}, at: {source(job, line)}")
    right = list(lines) == [culprit] and source(job, lines[culprit]).endswith("# <- here")
    run.check(check, right, equals=True)


# %%
# The jobs that train use a linear classifier under DDP. ``local_batches(rank)`` lists a rank's four
# batches, each as a tensor of sample numbers, and ``update`` takes one SGD step on a loss.
#
# .. fold:: The model, the data and one step


def new_model() -> nn.Module:
    torch.manual_seed(run.seed)
    return nn.Linear(IMAGES.shape[1], len(data.classes), dtype=torch.float64)


def local_batches(rank: int) -> list[Tensor]:
    return list(torch.arange(len(IMAGES)).split(BATCH)[rank :: run.world_size])


def loss_of(model: nn.Module, batch: Tensor) -> Tensor:
    device = next(model.parameters()).device
    return F.cross_entropy(model(IMAGES[batch].to(device)), LABELS[batch].to(device))


def update(model: nn.Module, loss: Tensor) -> None:
    model.zero_grad()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()


# %%
# A stuck rank: stack dumps
# -------------------------
#
# One rank waits for a batch that never comes, as it would on a dead loader or a stalled network
# disk. Read the errors under the code first. The ranks that fail are the healthy ones, and they
# fail in ``backward()``, where nothing is wrong. The culprit has no error at all.
#
# But every log now has a stack, from a traceback or from the dump. Group the ranks by the line at
# which they stand, and suspect the small group. That works for a thousand ranks as it does for 3.


# Runs on every rank
def stuck_rank(rank: int) -> None:
    init_distributed()
    ddp = DistributedDataParallel(new_model())
    batches: queue.Queue[Tensor] = queue.Queue()
    for batch in local_batches(rank)[: 2 if rank == CULPRIT else STEPS]:
        batches.put(batch)
    for _ in range(STEPS):
        batch = batches.get()  # <- here
        update(ddp, loss_of(ddp, batch))


# Runs once
def odd_ones_out(views: Mapping[int, Hashable]) -> list[int]:
    counts = Counter(views.values())
    return [rank for rank, view in views.items() if counts[view] < max(counts.values())]


def by_stack_dumps(job: JobLogs) -> dict[int, int]:
    lines = {rank: line_in_stack(job, rank) for rank in range(len(job.logs))}
    for rank, line in lines.items():
        print(f"rank {rank} is at: {source(job, line)}")
    return {rank: lines[rank] for rank in odd_ones_out(lines)}


stuck = run_job(stuck_rank)
check_blame("stuck rank: stack dumps name rank and line", stuck, by_stack_dumps(stuck))

# %%
# A skipped collective: the flight recorder
# -----------------------------------------
#
# A collective under ``if rank == 0`` is one that all other ranks skip. You rarely write it so
# plainly, because collectives hide in other calls. DDP's forward pass broadcasts buffers, such as
# BatchNorm's statistics. FSDP's forward pass gathers weights. ``full_tensor()``, a sharded save and
# many metrics libraries communicate too. Here rank 0 evaluates, while the others wait at a barrier.


# Runs on every rank
def skipped_collective(rank: int) -> None:
    init_distributed()
    norm = nn.BatchNorm1d(len(data.classes), dtype=torch.float64)
    ddp = DistributedDataParallel(nn.Sequential(new_model(), norm))
    for batch in local_batches(rank):
        update(ddp, loss_of(ddp, batch))
    if rank == 0:
        with torch.no_grad():
            ddp.eval()(IMAGES)  # <- here
    dist.barrier()


# %%
# Collectives have no names. Each process group counts its calls, and pairs one rank's ninth call
# with every other rank's ninth. That count is the **sequence number**. If the ninth call is a
# broadcast on rank 0 and a barrier on ranks 1 and 2, then rank 0 is the odd one out, and its
# recording has the line that made the call. Always look for the *first* number at which the ranks
# differ, because all that follows is only a consequence.
#
# .. fold:: Line up the recordings by sequence number


class Call(NamedTuple):
    name: str
    shapes: str
    line: int


def recording(job: JobLogs, rank: int) -> dict[int, Call]:
    calls = {}
    for entry in pickle.loads((job.folder / f"flight{rank}").read_bytes())["entries"]:
        ours = (f["line"] for f in entry.get("frames", ()) if f["name"] == job.program.__name__)
        name = entry["profiling_name"].partition(":")[2]
        calls[entry["collective_seq_id"]] = Call(name, str(entry["input_sizes"]), next(ours, 0))
    return calls


def by_flight_recorder(job: JobLogs) -> dict[int, int]:
    """For a job with one process group. Each further group has sequence numbers of its own."""
    ranks = [recording(job, rank) for rank in range(len(job.logs))]
    # The oldest entries get overwritten, so start where every recording has begun.
    for number in range(max(map(min, ranks)), max(map(max, ranks)) + 1):
        calls = [mine.get(number, Call("nothing", "", 0)) for mine in ranks]
        if odd := odd_ones_out({rank: call[:2] for rank, call in enumerate(calls)}):
            for rank, call in enumerate(calls):
                print(f"collective {number} of rank {rank}: {call.name} {call.shapes}")
            # A rank that made no such call has no entry for it, so its stack must say.
            return {r: calls[r].line if number in ranks[r] else line_in_stack(job, r) for r in odd}
    return {}


skipped = run_job(skipped_collective)
blamed = by_flight_recorder(skipped)
check_blame("skipped: the recorder names rank and line", skipped, blamed, culprit=0)

# %%
# To fix it, evaluate on all ranks. Or call ``ddp.module``, the model inside the wrapper, whose
# forward pass has no collective. Under FSDP, all ranks must take part.
#
# The wrong order
# ---------------
#
# Every rank calls both collectives, but one rank takes a branch that has them the other way round.
# A loop over a ``set`` of names has the same effect, since each process orders a set of strings in
# its own way. Sort the names.


# Runs on every rank
def wrong_order(rank: int) -> None:
    init_distributed()
    loss, stop = torch.ones(1), torch.zeros(1)
    for step in range(STEPS):
        if rank == CULPRIT and step == 2:
            dist.broadcast(stop, src=0)  # <- here
            dist.all_reduce(loss)
        else:
            dist.all_reduce(loss)
            dist.broadcast(stop, src=0)


# Runs once
swapped = run_job(wrong_order)
check_blame("order: the recorder names rank and line", swapped, by_flight_recorder(swapped))

# %%
# Here is the end of both jobs' recordings, with the odd call in bold. In the first job, rank 0 has
# gone on to queue a second broadcast, so its *last* collective is not the one to blame.
#
# .. fold:: Plot the recordings

figure, panels = plots.subplots(2, height=2 + 0.8 * run.world_size)
titles = ("A skipped collective", "The wrong order")
for axes, title, job in zip(panels, titles, (skipped, swapped), strict=True):
    recordings = [recording(job, rank) for rank in range(run.world_size)]
    numbers = sorted(set().union(*recordings))[-5:]
    for number in numbers:
        names = {rank: mine[number].name for rank, mine in enumerate(recordings) if number in mine}
        for rank, name in names.items():
            odd = rank in odd_ones_out(names)
            color = plots.rank_color(rank)
            axes.barh(rank, 0.94, left=number - 0.47, color=(color, 0.55 if odd else 0.14))
            axes.text(number, rank, name, ha="center", va="center", weight=700 if odd else 400)
    axes.set_yticks(range(run.world_size), [f"rank {rank}" for rank in range(run.world_size)])
    axes.set(title=title, xticks=numbers, xmargin=0.01)
    axes.invert_yaxis()
panels[-1].set(xlabel="sequence number of the collective")
run.show(figure, "recorder", "Each rank's last collectives. They agree until one rank's differs.")

# %%
# The wrong shape or dtype: debug mode
# ------------------------------------
#
# A backend moves bytes, and trusts that all ranks passed the same shape and dtype. Either can
# depend on the data. ``bincount`` returns two counts on a rank that has seen classes 0 and 1, and
# three on a rank that has also seen class 2. And the sum of an empty list of losses is the
# *integer* 0. The result depends on the sizes: a hang, a crash, or
# :doc:`wrong numbers and no error </intermediate/collectives/main>`.


# Runs on every rank
def wrong_shape(rank: int) -> None:
    init_distributed()
    labels = torch.tensor([0, 1, 1] if rank == CULPRIT else [0, 1, 2])
    dist.all_reduce(labels.bincount())  # <- here


def wrong_dtype(rank: int) -> None:
    init_distributed()
    losses = [] if rank == CULPRIT else [0.5, 0.25]
    dist.all_reduce(torch.tensor(sum(losses)))  # <- here


# Runs once
for program in (wrong_shape, wrong_dtype):
    print(program.__name__)
    run_job(program)

# %%
# These errors are no guide: the culprit may finish without one, while another rank crashes. So run
# both jobs again in **debug mode**, in which PyTorch compares the ranks' calls before each
# collective, and raises an error at the very line. Turn it on with
# ``TORCH_DISTRIBUTED_DEBUG=DETAIL`` before torch is imported, or with ``dist.set_debug_level``
# before ``init_process_group``. Each rank's error describes its own call and one that differs, so
# you still need the majority to tell which of the two is wrong.
#
# .. fold:: Run both jobs in debug mode, and read each rank's call from its error


def by_debug_mode(job: JobLogs) -> dict[int, int]:
    pattern = r"Rank (\d+) is running collective: \w+\((.*?), TensorDeviceTypes"
    calls = {int(rank): call for rank, call in sorted(re.findall(pattern, "".join(job.logs)))}
    for rank, call in calls.items():
        print(f"rank {rank} calls {call}")
    return {rank: line_in_stack(job, rank) for rank in odd_ones_out(calls)}


for fault, program in {"shape": wrong_shape, "dtype": wrong_dtype}.items():
    rerun = run_job(program, dist.DebugLevel.DETAIL)
    check_blame(f"{fault}: debug mode names rank and line", rerun, by_debug_mode(rerun))

# %%
# To fix them, state the size with ``minlength=3`` and the type with ``dtype=torch.float32``. One
# trap: in torch 2.14.1, debug mode on gloo crashes DDP's constructor. For such a job, read the
# flight recorder instead, whose entries have ``input_sizes`` and ``input_dtypes``.
#
# Uneven inputs: ``monitored_barrier``
# ------------------------------------
#
# A job that hangs at the end of an epoch usually has a rank with fewer batches, which has left the
# loop. A rank that skips a bad batch or a NaN loss with ``continue`` also leaves early, and does
# more harm: until the epoch ends, its gradients are averaged with those of another step.
#
# In ``monitored_barrier``, every rank reports to rank 0, and rank 0's error lists the ranks that
# did not. It needs a gloo group, which you can open beside NCCL's. Give that group a longer timeout
# than the barrier, so that the other ranks wait for rank 0's verdict.


# Runs on every rank
def new_monitored_barrier() -> Callable[[], None]:
    group: Any = dist.new_group(backend="gloo", timeout=5 * TIMEOUT)
    return lambda: dist.monitored_barrier(group, TIMEOUT, wait_all_ranks=True)


def uneven_batches(rank: int) -> list[Tensor]:
    return local_batches(rank)[: STEPS - 1 if rank == CULPRIT else STEPS]


def uneven_inputs(rank: int) -> None:
    init_distributed()
    ddp, monitored_barrier = DistributedDataParallel(new_model()), new_monitored_barrier()
    for batch in uneven_batches(rank):
        monitored_barrier()
        update(ddp, loss_of(ddp, batch))
    dist.barrier()  # <- here


# %%
# Rank 0 names the absent rank, and the absent rank's stack shows where it went: past the loop.
#
# .. fold:: Run the job, and read the absent ranks from rank 0's error


def by_monitored_barrier(job: JobLogs) -> dict[int, int]:
    absent = re.search(r"Ranks ([\d, ]+) failed to pass monitoredBarrier", job.logs[0])
    ranks = map(int, absent[1].split(",")) if absent else ()
    return {rank: line_in_stack(job, rank) for rank in ranks}


uneven = run_job(uneven_inputs)
blamed = by_monitored_barrier(uneven)
check_blame("uneven: the barrier names the rank, its stack the line", uneven, blamed)

# %%
# A dead rank
# -----------
#
# In this job, one rank calls a ``faulty_decoder`` that reads address 0. Such a crash in native code
# raises no Python exception: the rank is just gone, and the others complain. The monitored barrier
# names the dead rank, and ``faulthandler`` has written its last line. ``torchrun`` would list the
# rank and its signal under ``Root Cause``.
#
# Two deaths leave less behind. SIGKILL, which the kernel sends when memory runs out, allows no
# dump: look in ``dmesg``. And a node that loses power closes no connection, so the others wait out
# the whole timeout. Look for the logs that end first.
#
# .. fold:: Crash one rank, and find it


def faulty_decoder() -> None:
    time.sleep(0.5)  # the other ranks reach the barrier meanwhile
    ctypes.string_at(0)


def dead_rank(rank: int) -> None:
    init_distributed()
    ddp, monitored_barrier = DistributedDataParallel(new_model()), new_monitored_barrier()
    for step, batch in enumerate(local_batches(rank)):
        if rank == CULPRIT and step == 2:
            faulty_decoder()  # <- here
        monitored_barrier()
        update(ddp, loss_of(ddp, batch))


dead = run_job(dead_rank)
check_blame("dead rank: the barrier names it, its stack the line", dead, by_monitored_barrier(dead))

# %%
# The wrong address
# -----------------
#
# A job that hangs before its first step is waiting at the **store**, the small server at
# ``MASTER_ADDR`` and ``MASTER_PORT`` through which ranks find each other. A rank with the wrong
# address does not fail at once. The store may just be late, so the rank retries until the timeout.
#
# All ranks stand at the same line, but their logs differ. The culprit could not *connect*, and says
# to which address. The others did connect, and waited for a key that ends with the missing rank.
#
# .. fold:: Give one rank the wrong port, and find it


def wrong_address(rank: int) -> None:
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # a port of our own, on which nothing listens
        if rank == CULPRIT:
            os.environ["MASTER_PORT"] = str(closed.getsockname()[1])
        dist.init_process_group("gloo", timeout=TIMEOUT)  # <- here


def by_timeouts(job: JobLogs) -> dict[int, int]:
    lines = {}
    for rank, log in enumerate(job.logs):
        if message := re.search(r"The client socket .* while trying to connect to .*", log):
            print(f"rank {rank} logged: {message[0]}")
            lines[rank] = line_in_stack(job, rank)
    return lines


lost = run_job(wrong_address)
check_blame("address: the timeout names rank and line", lost, by_timeouts(lost))

# %%
# The proof
# ---------
#
# A hang is not cured until the result is right too, so repair the job with uneven inputs. Inside
# PyTorch's ``Join``, a rank that has run out of batches answers the others' all-reduces with zeros.
# Every batch then counts with the same weight: if two of three ranks have a last batch, that step's
# gradient is the sum of the two, divided by 3.
#
# ``Join`` knows only of DDP's own collectives, so the monitored barrier has to go. And a rank that
# has run out takes no optimizer steps. Plain SGD does not mind, but that rank's Adam state or
# learning rate would fall behind, with no error. :doc:`Data and loss across ranks
# </intermediate/distributed_data/main>` has a way without these limits.


# Runs on every rank
def repaired() -> tuple[dict[str, Tensor], list[Tensor]]:
    if run.device_type == "cuda":
        torch.cuda.set_device(run.device)
    init_distributed(run.backend, run.timeout)
    ddp, used = DistributedDataParallel(new_model().to(run.device)), []
    with Join([ddp]):
        for batch in uneven_batches(dist.get_rank()):
            update(ddp, loss_of(ddp, batch))
            used.append(batch)
    dist.destroy_process_group()
    return ddp.module.cpu().state_dict(), used


# %%
# The ranks must use every sample once, and end with the weights of one process that trains on the
# same batches.
#
# .. fold:: Train one process, and compare


def samples(ranks: Iterable[list[Tensor]]) -> list[int]:
    return sorted(torch.cat([batch for batches in ranks for batch in batches]).tolist())


weights, used = zip(*run.launch(repaired), strict=True)
given, reference = [uneven_batches(rank) for rank in range(run.world_size)], new_model()
for step in range(STEPS):
    losses = [loss_of(reference, batches[step]) for batches in given if step < len(batches)]
    update(reference, torch.stack(losses).sum() / run.world_size)

run.check("repaired: every sample is used once", samples(used) == samples(given), equals=True)
gap = max_difference(weights, [reference.state_dict()] * run.world_size)
run.check("repaired: weights match one process", gap, at_most=1e-12)
run.check("the weights moved", max_difference(weights[0], new_model().state_dict()), at_least=1e-4)

# %%
# All of it in one command
# ------------------------
#
# You need not write these comparisons for your own job. :doc:`everyrank diagnose
# </guides/diagnose>` makes them, on any folder of logs and flight recorder dumps:
#
# .. code-block:: bash
#
#    everyrank diagnose /shared/job1 slurm-4711.out
#
# Here it gets the folders of five of this page's jobs, and nothing else. Its whole report follows
# for the skipped collective.
#
# .. fold:: Call it from Python, and check the ranks that it names

jobs = (stuck, skipped, swapped, uneven, dead)
named = {job.program.__name__: examine(job.folder) for job in jobs}
for name, found in named.items():
    print(f"{name}: ranks {found.ranks}. {found.cause.partition(':')[0]}")
print("\n" + named["skipped_collective"].as_text().replace(f"{skipped.folder}{os.sep}", ""))
culprits = [[0] if job is skipped else [CULPRIT] for job in jobs]
right = [found.ranks for found in named.values()] == culprits
run.check("everyrank diagnose names the same ranks", right, equals=True)
run.finish()

# %%
# An NCCL timeout, step by step
# -----------------------------
#
# The faults above always run on the CPU, over gloo. With ``--device cuda``, only the repaired job
# moves to the GPUs. The method holds on NCCL, but a hang looks different there, because Python only
# queues a collective and runs on. :doc:`/guides/nccl-timeout` has the settings, the five steps,
# and the errors of NCCL and of a job's start.
#
# What goes wrong
# ---------------
#
# ``Timed out waiting 1800000ms for recv operation to complete``
#    gloo's timeout. This rank only waited, unless it alone is in that collective.
#
# ``Ranks 1 failed to pass monitoredBarrier``
#    Those ranks are stuck, dead or elsewhere in the program. Read their stacks.
#
# ``successfully reached monitoredBarrier, but received errors``
#    Read the log of rank 0, which has the list. If it has none, rank 0 is the absent one.
#
# ``Detected mismatch between collectives on ranks``
#    Debug mode has found a wrong order, shape or dtype. The traceback has the line.
#
# ``Fatal Python error: Segmentation fault``
#    Native code crashed, and the stack that follows says where. If that is ``_ddp_init_helper``,
#    on gloo, turn off ``TORCH_DISTRIBUTED_DEBUG=DETAIL``.
#
# Training hangs at the end of an epoch
#    Uneven inputs, or a ``continue`` on one rank.
#
# Training hangs at the first evaluation, log line or save
#    A collective under ``if rank == 0``, perhaps inside the model's forward pass.
#
# Training hangs at a different step each time
#    A stuck loader, or failing hardware. If it is always the same node, take that node out.
#
# Check yourself
# --------------
#
# In ``wrong_order``, replace both broadcasts with all-reduces of ``stop``. One rank still swaps its
# two calls. Does the job hang, and which tool names the rank?
#
# .. dropdown:: Answer
#
#    Nothing hangs and no tool objects, not even debug mode. Each call is now an all-reduce of one
#    float, so the calls pair up, and one rank's ``stop`` is added to the others' ``loss``. The job
#    ends with wrong numbers and no error.
#
# In ``skipped_collective``, replace the BatchNorm with ``nn.Identity()``. Rank 0 still calls the
# wrapper alone. Does the job hang?
#
# .. dropdown:: Answer
#
#    No. The model now has no buffers, so DDP's forward pass has nothing to broadcast. That is how
#    such a line can work for months, and hang on the day that the model gets a buffer.
#
# To practise on a faulty job, with your fix graded, try :ref:`puzzle 1 <puzzle-early-hang>` and
# :ref:`puzzle 6 <puzzle-late-hang>`.
#
# Read next
# ---------
#
# :doc:`Slow steps </intermediate/slow_steps/main>` is about ranks that do arrive, but late.
# :doc:`Fault tolerance </advanced/fault_tolerance/main>` restarts a job that has lost a rank.
# `The Llama 3 Herd of Models <https://arxiv.org/abs/2407.21783>`__ (Grattafiori et al., 2024) tells
# how the flight recorder found the hangs of a job on thousands of GPUs.

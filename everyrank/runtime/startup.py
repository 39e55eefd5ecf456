"""Starting a program: from its flags to a :class:`Run`, with a number of ranks and a device."""

import argparse
import os
import secrets
import sys
from collections.abc import Callable, Collection, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from everyrank import flags as common_flags
from everyrank.common.wording import counted
from everyrank.errors import BadInput
from everyrank.launch import cuda_builds, devices, environ, exchange, local, server, torchrun
from everyrank.runtime import cells, excepthook
from everyrank.runtime.run import Run


def start(
    program: str,
    *,
    nproc: int = 2,
    world_sizes: Sequence[int] = range(1, 65),
    steps: int | None = None,
    max_steps: int = 100_000,
    data: str | None = None,
    timeout: float = 60,
    flags: argparse.ArgumentParser | None = None,
    writes: Sequence[str] = (),
    cpu_ranks: int = 0,
    gpu_per_rank: bool = False,
    cpu_only: bool = False,
    driver: bool = False,
    windows: bool = False,
    argv: Sequence[str] | None = None,
) -> Run:
    """Read the flags, choose the device and say what was chosen. Call it once, at the top.

    :param program: the name of the program's folder.
    :param nproc: the default number of ranks.
    :param world_sizes: the numbers of ranks that the technique can use. Others are refused.
    :param steps: the default of ``--steps``, for a program that trains.
    :param max_steps: the largest ``--steps``.
    :param data: the help text of ``--data``, for a program that reads data.
    :param timeout: the default of ``--timeout``, in seconds.
    :param flags: the program's own flags, in a parser made with ``add_help=False``.
    :param writes: the files and folders that the program writes in ``--out``. It is refused if
        one of them is there, and is not its own. Logs, figures and ``run.json`` need no mention.
    :param cpu_ranks: how many of the last ranks, such as servers, never use a GPU.
    :param gpu_per_rank: the program needs NCCL, which wants a GPU for each rank. Device meshes do,
        and so do send and receive.
    :param cpu_only: no rank ever uses a GPU, so ``--device cuda`` is refused.
    :param driver: the program starts several jobs of its own, so it refuses ``torchrun``.
    :param windows: the program runs on Windows. The others point to WSL.
    :param argv: flags to use in place of the command line, as in a notebook.
    """
    hook = excepthook.install()
    args = common_flags.parse(
        command_line() if argv is None else argv,
        program=program,
        nproc=nproc,
        timeout=timeout,
        steps=steps,
        max_steps=max_steps,
        data=data,
        own=flags,
    )
    hook.run = new_run(
        program,
        args,
        nproc=nproc,
        world_sizes=world_sizes,
        default_steps=steps or 0,
        default_training=args.steps == (steps or 0) and args.data is None,
        cpu_ranks=cpu_ranks,
        gpu_per_rank=gpu_per_rank,
        cpu_only=cpu_only,
        driver=driver,
        windows=windows,
    )
    hook.run.declare(writes)
    return hook.run


def command_line() -> list[str]:
    """A notebook's kernel has flags of its own, which are not the program's."""
    return [] if cells.notebook_shell() else sys.argv[1:]


def new_run(
    program: str,
    args: argparse.Namespace,
    *,
    nproc: int,
    world_sizes: Sequence[int],
    default_steps: int,
    default_training: bool,
    cpu_ranks: int = 0,
    gpu_per_rank: bool = False,
    cpu_only: bool = False,
    fills_gpus: Callable[[int], bool] | None = None,
    driver: bool = False,
    windows: bool = False,
    path_flags: Collection[str] = ("data", "out"),
) -> Run:
    """:func:`start`, for flags that have been parsed.

    :param fills_gpus: whether the program can use that many ranks. With no ``--nproc``, it then
        takes the most GPUs that it can use, with a rank on each. With no GPU, it takes ``nproc``.
    :param path_flags: the flags that may differ between nodes.
    """
    if sys.platform == "win32" and not windows:
        raise BadInput(f"{program} needs parts of PyTorch that Windows lacks. Run it in WSL.")
    environ.refuse_half_a_launch(os.environ)
    timeout, idle = timedelta(seconds=args.timeout), ""
    name = f"{program}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    out = args.out or Path("runs", name).absolute()
    if environ.launched():
        if driver:
            environ.refuse_to_be_a_rank(program)
        torchrun.join(timeout)
        _require_the_same_flags(program, args, path_flags, timeout)
        first_ranks_out = Path(exchange.all_gather(str(out), timeout)[0])
        out = args.out or first_ranks_out
    elif fills_gpus and args.nproc is None and args.device != "cpu":
        nproc, idle = _most_gpus(fills_gpus, nproc)
    world_size, ranks_here = _count_ranks(program, args.nproc, nproc, world_sizes)
    gpu_ranks = 0 if cpu_only else min(ranks_here, world_size - cpu_ranks)
    placement = devices.choose(program, args.device, gpu_ranks, gpu_per_rank, args.share_gpus)
    run = Run(
        program=program,
        world_size=world_size,
        device_type=placement.device_type,
        backend=placement.backend,
        timeout=timeout,
        seed=args.seed,
        steps=args.steps,
        out=out,
        default_training=default_training,
        flags=args,
        shared_gpu=placement.shared_gpu,
        default_steps=default_steps,
    )
    if environ.launched():
        os.environ.update(server.NO_GPUS if run.device_type == "cpu" else {})
        os.environ.update(run.rank_variables(environ.rank()))
    else:
        local.prepare(run.device_type)
    print(
        f"{program}: {counted(world_size, 'rank')} on {run.device_type} "
        f"over {run.backend} ({idle or placement.reason})",
        flush=True,
    )
    if placement.remedy:
        print(placement.remedy, flush=True)
    return run


def _require_the_same_flags(
    program: str, args: argparse.Namespace, path_flags: Collection[str], timeout: timedelta
) -> None:
    """Nodes may mount one disk at different paths, and start different numbers of ranks."""
    facts = {"the program": program}
    for name, value in vars(args).items():
        if name != "nproc" and name not in path_flags and not isinstance(value, Path):
            facts[f"--{name.replace('_', '-')}"] = str(value)
    exchange.require_agreement(facts, timeout)


def _most_gpus(can_use: Callable[[int], bool], otherwise: int) -> tuple[int, str]:
    """The number of ranks, and why some GPUs stay idle if any do."""
    gpus, obstacle = cuda_builds.usable_gpus()
    ranks = next(filter(can_use, range(gpus, 0, -1)), None)
    if ranks is None:
        return otherwise, ""
    if ranks < gpus:
        return ranks, f"the batch and the mesh leave {gpus - ranks} of the {gpus} GPUs idle"
    return ranks, obstacle.cause if obstacle else ""


def _count_ranks(
    program: str, asked: int | None, default: int, usable: Sequence[int]
) -> tuple[int, int]:
    """The number of ranks in all, and on this machine."""
    if not environ.launched():
        total = here = default if asked is None else asked
    else:
        total, here = environ.world_size(), environ.local_world_size()
        if asked not in (None, here) and environ.by_torchrun():
            raise BadInput(f"--nproc is {asked}, but torchrun started {here} here. Leave it out.")
        if asked not in (None, here):
            raise BadInput(
                f"--nproc is {asked}, but {environ.rank_variables()} make this process one rank. "
                "Leave it out. Or, if those count machines, as in pods, start it with: torchrun "
                "--nnodes $WORLD_SIZE --node-rank $RANK --master-addr $MASTER_ADDR "
                f"--master-port $MASTER_PORT --nproc-per-node {asked}"
            )
    if total not in usable:
        sizes = ", ".join(map(str, usable))
        if len(usable) > 3 and len(usable) == usable[-1] - usable[0] + 1:
            sizes = f"{usable[0]} to {usable[-1]}"
        source = " (WORLD_SIZE)" if environ.launched() and not environ.by_torchrun() else ""
        raise BadInput(
            f"{program} cannot use {total} as its number of ranks{source}. It can use {sizes}."
        )
    return total, here

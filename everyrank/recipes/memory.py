"""Whether a trainer's job fits its GPUs, by the trainer's own estimate."""

from collections.abc import Sequence

from everyrank.errors import BadInput
from everyrank.gpus import GPUS
from everyrank.plan.tables import ASSUMPTIONS
from everyrank.recipes.workload import Workload

GIB = 2**30


def usable_bytes(gigabytes: float) -> float:
    """The rest is left for CUDA, NCCL and the gaps between tensors."""
    return gigabytes * 1e9 * ASSUMPTIONS["usable_memory"]


def require_fit(
    workload: Workload,
    arguments: Sequence[str],
    world_size: int,
    gpu: str | None,
    gigabytes: float | None = None,
) -> None:
    """Refuse a job that is too large for each of its GPUs, and otherwise say what was checked.

    ``gpu`` is a name in the planner's table, or any name if ``gigabytes`` gives its memory.
    """
    needed = None
    if config := workload.config(arguments, world_size):
        with workload.imported("settings") as settings:
            needed = settings.gpu_bytes(config, world_size)
    if needed is None:
        print("Whether the job fits its GPUs is not checked: there is no estimate for this model.")
        return
    estimate = f"needs about {needed / GIB:.1f} GiB on each GPU"
    if gpu is None:
        print(f"The job {estimate}. To have that checked, name the cluster's with --gpu.")
        return
    room = usable_bytes(gigabytes or GPUS[gpu]["memory"])
    verdict = f"{estimate}, and one {gpu} has room for {room / GIB:.1f}"
    if needed > room:
        raise BadInput(
            f"this job {verdict}. Lower the micro-batch or the model's size, or use more or "
            "larger GPUs. `everyrank plan` finds a language model's layouts that fit."
        )
    print(f"The job {verdict}.")

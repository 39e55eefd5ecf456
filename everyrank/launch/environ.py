"""What a launcher's or a scheduler's variables say of this process. It imports no torch."""

import os
from collections.abc import Mapping
from contextlib import suppress

import psutil

from everyrank.errors import BadInput

_OF_A_RANK = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
#: How many copies of this command each starter has made. A batch script has none of these.
_COPIES = {"SLURM_STEP_NUM_TASKS": "srun", "OMPI_COMM_WORLD_SIZE": "mpirun", "PMI_SIZE": "mpirun"}


def launched() -> bool:
    """Whether torchrun, or something that sets the same variables, made this process a rank.

    A job of one pod exports them too, for whatever runs in it. No launcher has picked a GPU there,
    with ``LOCAL_RANK``, and there is no other rank to meet. So the program starts its own.
    """
    if not all(os.environ.get(name) for name in _OF_A_RANK):
        return False
    return os.environ["WORLD_SIZE"].strip() != "1" or "LOCAL_RANK" in os.environ


def by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def refuse_to_be_a_rank(what: str) -> None:
    """For a program or a tool that starts ranks of its own."""
    if launched() and by_torchrun():
        raise BadInput(f"{what} starts its own jobs: run it by itself, not with torchrun.")
    if launched():
        raise BadInput(
            f"{what} starts its own jobs, and {rank_variables()} make this process a rank of "
            "another. Run it once, with `env -u RANK -u WORLD_SIZE` before the command."
        )


def rank_variables() -> str:
    """For a message, where something other than torchrun has set them."""
    return f"RANK={rank()} and WORLD_SIZE={world_size()}"


def rank() -> int:
    return int(os.environ["RANK"]) if launched() else 0


def world_size() -> int:
    return int(os.environ["WORLD_SIZE"]) if launched() else 1


def running_ranks() -> list[int]:
    """All of them, unless ``everyrank simulate`` lets a few stand for the rest."""
    if simulated := os.environ.get("EVERYRANK_SIMULATED_RANKS"):
        return [int(number) for number in simulated.split(",")]
    return list(range(world_size()))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if launched() else 0


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size())) if launched() else 1


def in_interactive_shell(env: Mapping[str, str]) -> bool:
    """The shell of ``srun -n 4 --pty bash`` has the variables of 4 tasks, and is one process."""
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID") != "0":
        return False
    # An srun that is typed in such a shell hands the variable on, but not the terminal.
    with suppress(KeyError, ValueError, psutil.Error):
        return psutil.Process(int(env["SLURM_TASK_PID"])).terminal() is not None
    return True


def refuse_half_a_launch(env: Mapping[str, str]) -> None:
    """Refuse to be one of several copies, each of which would run a whole job of its own."""
    missing = [name for name in _OF_A_RANK if not env.get(name)]
    if not missing:
        rank, size = env["RANK"].strip(), env["WORLD_SIZE"].strip()
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise BadInput(f"RANK is {rank!r} and WORLD_SIZE is {size!r}, which cannot both hold.")
        if int(size) > 1:
            return
    elif env.get("RANK") and env.get("WORLD_SIZE", "") not in ("", "1"):
        raise BadInput(
            f"RANK={env['RANK']} and WORLD_SIZE={env['WORLD_SIZE']} are set, but not "
            f"{' or '.join(missing)}. Start the ranks with torchrun, or unset those two."
        )
    if in_interactive_shell(env):
        return
    for name, starter in _COPIES.items():
        if (copies := env.get(name, "")).isdecimal() and int(copies) > 1:
            raise BadInput(
                f"{starter} started {copies} copies of this command ({name}={copies}), and each "
                "would run a job of its own. For one job, start one torchrun on each node, with "
                f"--nnodes. For separate jobs, put `env -u {name}` before the command."
            )

"""What the cluster recipes share: the code that a job runs, shipping it, and a rehearsal here."""

from everyrank.recipes.flags import cluster_path, gpu_name, image_name, job_flags
from everyrank.recipes.memory import require_fit, usable_bytes
from everyrank.recipes.note import Step
from everyrank.recipes.rehearsal import compare_rehearsals, show_losses
from everyrank.recipes.shipping import PROGRAM, ship
from everyrank.recipes.simulation import simulate
from everyrank.recipes.workload import (
    Workload,
    find_script,
    find_trainer,
    installed_trainer,
    named_workload,
)

__all__ = [
    "PROGRAM",
    "Step",
    "Workload",
    "cluster_path",
    "compare_rehearsals",
    "find_script",
    "find_trainer",
    "gpu_name",
    "image_name",
    "installed_trainer",
    "job_flags",
    "named_workload",
    "require_fit",
    "ship",
    "show_losses",
    "simulate",
    "usable_bytes",
]

"""What the cluster recipes share: the code that a job runs, shipping it, and a rehearsal here."""

from everyrank.recipes.flags import (
    cluster_path,
    gpu_name,
    image_name,
    job_flags,
    job_name,
    one_line,
)
from everyrank.recipes.memory import require_fit, usable_bytes
from everyrank.recipes.note import Step
from everyrank.recipes.rehearsal import Rehearsal, compare_rehearsals, rehearse_trainer, show_losses
from everyrank.recipes.shipping import PROGRAM, ship
from everyrank.recipes.workload import (
    Workload,
    find_script,
    find_trainer,
    input_paths,
    installed_trainer,
    named_workload,
)

__all__ = [
    "PROGRAM",
    "Rehearsal",
    "Step",
    "Workload",
    "cluster_path",
    "compare_rehearsals",
    "find_script",
    "find_trainer",
    "gpu_name",
    "image_name",
    "input_paths",
    "installed_trainer",
    "job_flags",
    "job_name",
    "named_workload",
    "one_line",
    "rehearse_trainer",
    "require_fit",
    "ship",
    "show_losses",
    "usable_bytes",
]

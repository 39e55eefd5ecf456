"""``everyrank plan``: which layouts fit on your GPUs, from arithmetic. That needs no torch."""

from everyrank.plan.cli import main
from everyrank.plan.footprint import Memory, memory
from everyrank.plan.report import plan
from everyrank.plan.shapes import Cluster, Job, Layout, Model, cluster, preset
from everyrank.plan.sources import find_job
from everyrank.plan.timing import seconds, traffic

__all__ = [
    "Cluster",
    "Job",
    "Layout",
    "Memory",
    "Model",
    "cluster",
    "find_job",
    "main",
    "memory",
    "plan",
    "preset",
    "seconds",
    "traffic",
]

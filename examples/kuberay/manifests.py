"""Filling in the manifests of this folder, as data and never as text."""

import argparse
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import entrypoint
from everyrank import BadInput, recipes
from everyrank.flags import number
from everyrank.recipes.flags import matching
from everyrank.recipes.kubernetes import GPU, load

HERE = Path(__file__).parent
#: What a worker pod gets with each of its GPUs. It leaves room on a node with 8 and 32.
CPUS_PER_GPU, GIB_PER_GPU = 6, 24
#: The GPUs of the node pools that the page makes.
DEFAULT_GPUS = {"gke": "L4", "eks": "A10G"}
#: What the Dockerfile copies, and where to.
IN_THE_IMAGE = ("train.py", "entrypoint.py", "locks.py", "volume.py")
WORKDIR = PurePosixPath("/home/ray")


def parser() -> argparse.ArgumentParser:
    flags = recipes.job_flags(entrypoint.DEFAULT_TRAINER)
    add, count = flags.add_argument, number(int, 1, 4096)
    add("--platform", type=str.lower, choices=["gke", "eks", "kind"], default="gke")
    add("--image", type=recipes.image_name, metavar="NAME", help="built from the Dockerfile")
    add("--workers", type=count, default=2, metavar="N", help="ranks in all (default: 2)")
    add("--gpus-per-node", type=number(int, 1, 16), metavar="N", help="default: 1")
    add("--gpu", type=recipes.gpu_name, metavar="NAME", help="default: L4 on GKE, A10G on EKS")
    add("--max-nodes", type=count, default=4, metavar="N", help="the pool's limit (default: 4)")
    add("--mount", type=recipes.cluster_path, default="/shared", help="the volume's, in the pods")
    add("--efs", type=matching(r"fs-[0-9a-f]{8,40}", "fs-0123abcd"), metavar="ID", help="on EKS")
    add("--wait", type=number(int, 1, 86_400), default=1200, metavar="S", help="for pods to start")
    add("--hours", type=number(int, 1, 8760), default=24, metavar="N", help="the job's time limit")
    return flags


def rayjob(
    flags: argparse.Namespace, workload: recipes.Workload, arguments: Sequence[str]
) -> dict[str, Any]:
    """The RayJob for these flags, which runs ``workload`` with ``arguments``."""
    on_gpus = flags.platform != "kind"
    if flags.gpus_per_node and not on_gpus:
        raise BadInput("--platform kind has no GPUs. Leave out --gpus-per-node.")
    if WORKDIR.is_relative_to(flags.mount):
        raise BadInput(f"--mount must be a folder of its own. This one would hide {WORKDIR}.")
    if ":" in flags.mount:
        raise BadInput("--mount can have no colon in its path.")
    (job,) = load(HERE / "rayjob.yaml")
    words = ["--workers", str(flags.workers), "--device", "cuda" if on_gpus else "cpu"]
    words += ["--wait", str(flags.wait), "--out", f"{flags.mount}/{flags.name}"]
    words += [*entrypoint.workload_flags(workload), "--", *arguments]
    job["metadata"]["name"] = flags.name
    job["spec"] |= {
        "entrypoint": entrypoint.join(words),
        "preRunningDeadlineSeconds": flags.wait,
        "activeDeadlineSeconds": flags.hours * 3600,
    }
    cluster = job["spec"]["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    workers["maxReplicas"] = flags.max_nodes
    workers["template"]["spec"]["containers"][0]["env"] = _variables(flags)
    for group in (head, workers):
        container = group["template"]["spec"]["containers"][0]
        if not on_gpus:
            container["image"] = "everyrank-ray:cpu"
            # One CPU, so one rank in each worker pod.
            container["resources"]["limits"] = {
                "cpu": 1,
                "memory": "4Gi" if group is head else "2Gi",
            }
            group["template"]["spec"].pop("tolerations", None)
        container["image"] = flags.image or container["image"]
        container["volumeMounts"][0]["mountPath"] = flags.mount
        if group is workers and (gpus := flags.gpus_per_node):
            limits = {"cpu": gpus * CPUS_PER_GPU, "memory": f"{gpus * GIB_PER_GPU}Gi", GPU: gpus}
            container["resources"]["limits"] = limits
    return job


def secret_name(flags: argparse.Namespace) -> str:
    return f"{flags.name}-secrets"


def _variables(flags: argparse.Namespace) -> list[dict[str, Any]]:
    work = f"{flags.mount}/{flags.name}.work"
    values = {
        "HF_HOME": f"{work}/huggingface",
        "XDG_CACHE_HOME": f"{work}/cache",
        "TORCH_FR_DUMP_TEMP_FILE": f"{work}/logs/rank_",
        **dict(flags.env),
    }
    # In a value, Kubernetes expands $(NAME), and reads $$ as $.
    found = {name: {"value": value.replace("$", "$$")} for name, value in values.items()}
    secrets = {
        name: {"valueFrom": {"secretKeyRef": {"name": secret_name(flags), "key": name}}}
        for name in flags.secret
    }
    return [{"name": name, **source} for name, source in (found | secrets).items()]


def storage(flags: argparse.Namespace) -> list[Any]:
    """The shared volume, and a pod through which to copy files."""
    if bool(flags.efs) != (flags.platform == "eks"):
        raise BadInput("--platform eks needs --efs, the file system's id, and no other takes it.")
    objects = load(HERE / f"storage-{flags.platform}.yaml") + load(HERE / "files.yaml")
    if flags.efs:
        objects[0]["spec"]["csi"]["volumeHandle"] = flags.efs
    return objects


def image_files(requirements: str) -> dict[str, str | Path]:
    """What ``docker build`` needs, beside your code."""
    files: dict[str, str | Path] = {name: HERE / name for name in ("Dockerfile", *IN_THE_IMAGE)}
    return files | {"image-requirements.txt": requirements}

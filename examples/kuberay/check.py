"""Find what a Kubernetes dry run lets through in a RayJob: ``python check.py rayjob.yaml``."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import entrypoint
from everyrank import BadInput, recipes
from everyrank.recipes.kubernetes import GPU, claim_at, load

MODES = ("K8sJobMode", "HTTPMode", "SidecarMode")


def refuse_mistakes(rayjob: dict[str, Any], code: recipes.Workload | Path) -> None:
    """Raise :class:`BadInput`, with a line for each reason why this job would fail or hang.

    ``code`` is what the job runs, or else the folder from which its image is built.
    """
    try:
        found = list(_mistakes(rayjob["spec"], code))
    except KeyError as error:
        found = [f"the RayJob lacks the field {error}."]
    except (TypeError, AttributeError, IndexError, ValueError) as error:
        found = [f"a field of the RayJob is empty or of the wrong type: {error}."]
    if found:
        raise BadInput("\n".join(found))


def _mistakes(spec: dict[str, Any], code: recipes.Workload | Path) -> Iterator[str]:
    if (mode := spec.get("submissionMode", MODES[0])) not in MODES:
        yield f"submissionMode is {mode!r}. It must be one of {', '.join(MODES)}."
    job = entrypoint.read(spec["entrypoint"])
    workload = entrypoint.workload_of(job, code) if isinstance(code, Path) else code
    inputs = workload.inputs(workload.config(job.arguments, job.workers))
    cluster = spec["rayClusterSpec"]
    head, groups = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    if cluster.get("authOptions", {}).get("mode") != "token":
        yield "Ray 2.61 does not start without a token. Add authOptions: {mode: token}."
    max_ranks = 0
    for group in groups:
        name, low, high = group["groupName"], group.get("minReplicas", 0), group["maxReplicas"]
        if not (isinstance(low, int) and isinstance(high, int)):
            raise BadInput(f"group {name}'s replica counts must be whole numbers, without quotes.")
        if low > high:
            yield f"group {name} has minReplicas {low}, above its maxReplicas {high}."
        pods = high
        if not cluster.get("enableInTreeAutoscaling"):
            pods = min(max(group.get("replicas", 0), low), high)
        max_ranks += pods * _ranks_per_pod(group, job.device)
        pod = group["template"]["spec"]
        tolerated = [toleration.get("key") for toleration in pod.get("tolerations", [])]
        if job.device == "cuda" and GPU not in tolerated and None not in tolerated:
            yield f"group {name} does not tolerate {GPU}, the taint of the GPU nodes."
        if not (claim := _claim_at(head, job.out)) or _claim_at(group, job.out) != claim:
            yield f"the head and group {name} must mount one volume claim that holds {job.out}."
        for flag, path in inputs.items():
            if not _claim_at(group, path):
                yield f"{flag} {path} is on no volume of group {name}."
    if job.workers > max_ranks:
        unit = "GPUs" if job.device == "cuda" else "CPUs"
        yield (
            f"the job needs {job.workers} {unit}, and its worker pods can never have more than "
            f"{max_ranks}. Lower --workers, or allow more pods (--max-nodes, or maxReplicas)."
        )
    if "--data" in inputs and job.out.is_relative_to(inputs["--data"]):
        yield f"{job.out} is inside --data. Put the data in a folder of its own."


def _ranks_per_pod(group: dict[str, Any], device: str) -> int:
    """KubeRay tells Ray that a pod has what its first container's limits say."""
    resource = GPU if device == "cuda" else "cpu"
    amount = group["template"]["spec"]["containers"][0]["resources"]["limits"].get(resource, 0)
    if not re.fullmatch(r"[1-9]\d*", str(amount)):
        raise BadInput(
            f"group {group['groupName']} has {amount} as its limit of {resource}. "
            "It needs a whole number above 0: one for each rank in the pod."
        )
    return int(amount)


def _claim_at(group: dict[str, Any], path: Path) -> tuple[str, PurePosixPath] | None:
    pod = group["template"]["spec"]
    return claim_at(path, pod, pod["containers"][0])


def check_file(path: Path) -> None:
    jobs = [o for o in load(path) if isinstance(o, dict) and o.get("kind") == "RayJob"]
    if not jobs:
        raise BadInput(f"{path} has no object with `kind: RayJob`.")
    for job in jobs:
        refuse_mistakes(job, path.absolute().parent)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    try:
        check_file(parser.parse_args().manifest)
    except BadInput as error:
        parser.exit(2, f"error: {error}\n")
    print("No mistake found. Now try: kubectl apply --dry-run=server")

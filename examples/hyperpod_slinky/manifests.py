"""Filling in the values and the storage, and holding the values against the chart."""

import argparse
import difflib
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from everyrank import BadInput
from everyrank.recipes.kubernetes import GPU, dump, load

FOLDER = Path(__file__).parent
NAMES = ("values.yaml", "storage.yaml", "Dockerfile", "image-requirements.txt")
_SCHEME = "service.beta.kubernetes.io/aws-load-balancer-scheme"
#: The chart passes what is under these keys on to Kubernetes or Slurm, whatever it lists itself.
_OPEN = {"podSpec", "spec", "configMap", "resources", "securityContext"}


def fill(flags: argparse.Namespace, requirements: str) -> dict[str, str]:
    """The text of each file in ``NAMES``."""
    files = {name: load(FOLDER / name) for name in ("values.yaml", "storage.yaml")}
    try:
        values, lustre = files["values.yaml"][0], files["storage.yaml"][0]["parameters"]
        nodes, login = values["nodesets"]["gpu"], values["loginsets"]["main"]
        nodes["replicas"] = flags.nodes
        nodes["slurmd"]["image"] = flags.image or nodes["slurmd"]["image"]
        for container in (nodes["slurmd"], login["login"]):
            for mount in container["volumeMounts"]:
                if mount["name"] == "fsx":
                    mount["mountPath"] = flags.shared
        if flags.ssh_key:
            login["rootSshAuthorizedKeys"] = flags.ssh_key
        if flags.allow:
            login["service"]["metadata"]["annotations"][_SCHEME] = "internet-facing"
            login["service"]["spec"]["loadBalancerSourceRanges"] = flags.allow
        lustre["subnetId"] = flags.subnet or lustre["subnetId"]
        lustre["securityGroupIds"] = flags.security_group or lustre["securityGroupIds"]
    except (LookupError, TypeError) as error:
        raise BadInput(f"values.yaml or storage.yaml in {FOLDER} lacks a key: {error}") from None
    texts = {name: dump(objects) for name, objects in files.items()}
    dockerfile = (FOLDER / "Dockerfile").read_text(encoding="utf-8-sig")
    return {**texts, "Dockerfile": dockerfile, "image-requirements.txt": requirements}


def gpus_of_a_pod(nodes: dict[str, Any]) -> int:
    """What Kubernetes gives it. A part of a GPU, such as 500m, is none."""
    limit = str(nodes["slurmd"].get("resources", {}).get("limits", {}).get(GPU))
    return int(limit) if limit.isdigit() else 0


def unknown_keys(values: dict[str, Any], chart: dict[str, Any]) -> list[str]:
    """The keys that the chart's own values.yaml does not have. Helm ignores them in silence."""
    models = {"nodesets": chart["nodesetDefaults"], "loginsets": chart["loginsetDefaults"]}
    models["partitions"] = chart["partitions"]["all"]
    named = {key: dict.fromkeys(values.get(key, ()), model) for key, model in models.items()}
    return list(_unknown(values, chart | named, ""))


def _unknown(ours: Any, theirs: Any, path: str) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict) and theirs:
        for key in ours.keys() - _OPEN:
            if key in theirs:
                yield from _unknown(ours[key], theirs[key], f"{path}{key}.")
            else:
                close = difflib.get_close_matches(str(key), theirs, 1)
                yield f"{path}{key}" + (f" (it has {close[0]})" if close else "")


def render(chart: Path, values: str) -> str:
    """What Helm would install. It talks to no cluster."""
    known = load(chart / "values.yaml")
    if not known or "nodesetDefaults" not in known[0]:
        raise BadInput(f"--chart {chart} is not version 1.2 of Slinky's slurm chart.")
    if unknown := unknown_keys(yaml.safe_load(values), known[0]):
        raise BadInput(f"the chart does not know these values: {'; '.join(sorted(unknown))}.")
    if not (helm := shutil.which("helm")):
        raise BadInput("--chart needs the helm command. See https://helm.sh/docs/intro/install/")
    done = subprocess.run(
        [helm, "template", "slurm", chart, "--namespace", "slurm", "--values", "-"],
        input=values,
        capture_output=True,
        encoding="utf-8",
    )
    if done.returncode:
        raise BadInput(f"helm refuses the values: {done.stderr.strip().splitlines()[0]}")
    return done.stdout

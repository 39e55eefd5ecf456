"""For KubeRay and Slinky: reading and writing manifests, and finding a path's volume."""

import re
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import yaml

from everyrank.errors import BadInput

GPU = "nvidia.com/gpu"
MAX_BYTES = 2**18


def load(path: Path) -> list[Any]:
    """The objects in a YAML file."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"{path} is over {MAX_BYTES // 1024} KiB, too large for a manifest.")
        with path.open("rb") as file:
            return [found for found in yaml.safe_load_all(file) if found is not None]
    except (OSError, yaml.YAMLError) as error:
        raise BadInput(f"cannot read {path}: {' '.join(str(error).split())}") from None


class _Dumper(yaml.SafeDumper):
    """Kubernetes reads a bare y as a boolean and 1e-3 as a number. PyYAML would leave both bare."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("^[yYnN]$"), "yYnN")
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+.0-9][\w.+-]*$"), "-+.0123456789"
)


def dump(objects: list[Any]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def claim_at(
    path: PurePath, pod: dict[str, Any], container: dict[str, Any]
) -> tuple[str, PurePosixPath] | None:
    """The volume claim that holds ``path`` in a pod's container, and the path inside that claim."""
    claims = {v["name"]: v.get("persistentVolumeClaim") for v in pod.get("volumes", [])}
    for mount in sorted(container.get("volumeMounts", []), key=lambda m: -len(m["mountPath"])):
        if path.is_relative_to(mount["mountPath"]):
            inside = PurePosixPath(mount.get("subPath", ""), path.relative_to(mount["mountPath"]))
            claim = claims.get(mount["name"])
            return (claim["claimName"], inside) if claim and ".." not in inside.parts else None
    return None

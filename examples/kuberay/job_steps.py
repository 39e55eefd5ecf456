"""The steps of ``JOB.md``, from the written files to the result."""

import argparse
import shlex
from pathlib import Path, PurePosixPath
from typing import Any

import manifests
import volume
from everyrank import recipes
from everyrank.recipes import Step, note
from everyrank.training import Config

#: Where the pod `files` has the volume, whatever --mount is.
VOLUME = "/shared"


def steps(
    flags: argparse.Namespace,
    rayjob: dict[str, Any],
    workload: recipes.Workload,
    config: Config | None,
) -> list[Step]:
    head = rayjob["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]
    out = f"{VOLUME}/{flags.name}"
    program = volume.program_folder(Path(out)).as_posix()
    # This pod is root's, and Ray's user must be able to write here too.
    unpack = f"mkdir -p {program} && tar -xf - -C {program} && chmod -R a+rwX {program}"
    receive = f"kubectl exec -i files -- sh -c {shlex.quote(unpack)}"
    storage = [
        "kubectl apply -f storage.yaml",
        "kubectl wait --for condition=Ready --timeout 15m pod/files",
    ]
    found = [
        Step(
            "Make a cluster",
            "The recipe's page has the commands for a cluster, a registry and KubeRay's operator.",
        ),
        Step("Build the image", note.BUILD_THE_IMAGE, _build(flags.platform, head["image"])),
        Step("Make the volume", f"The pod `files` has it at `{VOLUME}`.", storage),
        *note.piped_copy_steps(workload.project, receive),
        *note.input_steps(workload, config, f"with `kubectl cp FOLDER files:{VOLUME}/FOLDER`"),
    ]
    if flags.secret:
        found.append(_store_secrets(flags))
    start = ["kubectl delete --ignore-not-found -f rayjob.yaml", "kubectl apply -f rayjob.yaml"]
    text = "This ends an earlier job of the same name. The new one finds its files."
    found.append(Step("Submit", text, start))
    watch = [f"kubectl get rayjob {flags.name}", f"kubectl logs --follow job/{flags.name}"]
    text = "The job is done when its status is `SUCCEEDED`. The log starts once its pods run."
    found.append(Step("Wait", text, watch))
    outputs = [
        PurePosixPath(VOLUME, path.relative_to(flags.mount))
        for path in workload.outputs
        if path.is_relative_to(flags.mount)
    ]
    in_the_pod = "kubectl exec files -- {}".format
    found.append(note.fetch_step(workload, out, program, outputs, in_the_pod))
    end = ["kubectl delete -f rayjob.yaml"]
    if flags.secret:
        end.append(f"kubectl delete secret {manifests.secret_name(flags)}")
    text = (
        "These leave the volume alone. It and the cluster are billed until you delete them: the "
        "recipe's page has commands that fetch the volume's files first."
    )
    return [*found, Step("Tear down", text, end)]


def _build(platform: str, image: str) -> list[str]:
    image = shlex.quote(image)
    if platform == "kind":
        cpu = "--build-arg KIND=cpu --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu"
        return [f"docker build {cpu} -t {image} .", f"kind load docker-image {image}"]
    return [f"docker build --platform linux/amd64 -t {image} .", f"docker push {image}"]


def _store_secrets(flags: argparse.Namespace) -> Step:
    name = manifests.secret_name(flags)
    keys = [f'--from-file={key}=<(printf %s "${{{key}:?}}")' for key in dict.fromkeys(flags.secret)]
    commands = [
        f"kubectl delete --ignore-not-found secret {name}",
        f"kubectl create secret generic {name} {' '.join(keys)}",
    ]
    text = (
        f"First export {', '.join(flags.secret)} in this shell. The workers get each value from a "
        "Kubernetes Secret, so it is in no file and on no command line."
    )
    return Step("Store the secrets", text, commands)

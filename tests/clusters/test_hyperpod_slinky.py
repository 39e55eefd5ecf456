"""What examples/hyperpod_slinky writes, on a real Kubernetes API server and a real Slurm."""

import os
import sys
from pathlib import Path

import pytest
import yaml

from everyrank import BadInput
from everyrank.recipes.slurm import read_back
from tests import harness, records
from tests.clusters import shell
from tests.clusters.kubernetes import Rejected, api_server
from tests.clusters.slurm import cluster
from tests.clusters.test_slurm import (
    ON_CPUS,
    TEXT,
    stand_in,
    submitted,
    unbroken,
    wait_until_training,
)
from tests.outside import PATH, data
from tests.recipes import scripts
from tests.recipes.test_hyperpod_slinky import KEY, write, written
from tests.recipes.test_job_folder import steps_of
from tests.recipes.test_pages import between, shell_lines
from tests.recipes.test_slurm import AWKWARD
from tests.trainers import runs

pytestmark = pytest.mark.clusters
SLINKY = "1.2.1"
SHARED = "/" + AWKWARD.replace("%", "") + " {{ .Release.Name }}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("slinky"), data("crds/slinky")) as started:
        started.kubectl("create", "namespace", "slurm")
        yield started


def write_everything(out, *flags):
    (out / "key.pub").write_text(KEY)
    write(
        out, "--ssh-key", out / "key.pub", "--allow", "203.0.113.0/24", "--shared", SHARED, *flags
    )
    return written(out)[0]


def chart_values():
    return yaml.safe_load(data("slinky-chart-values.yaml").read_bytes())


def resources(values):
    """Our values, where the chart puts them. The test with the real chart holds this against it."""

    def resource(kind, name, section, **spec):
        return {
            "apiVersion": "slinky.slurm.net/v1beta1",
            "kind": kind,
            "metadata": {"name": name, "namespace": "slurm"},
            "spec": {"template": {"spec": section["podSpec"]}, **spec},
        }

    def container(own, default):
        image = own.get("image", default["image"])
        return {**own, "image": f"{image['repository']}:{image['tag']}"}

    chart, controller = chart_values(), values["controller"]
    nodes, login = values["nodesets"]["gpu"], values["loginsets"]["main"]
    member = {"controllerRef": {"name": "slurm"}}
    return [
        resource(
            *("Controller", "slurm", controller),
            slurmKeyRef={"name": "slurm-auth-slurm", "key": "slurm.key"},
            jwtKeyRef={"name": "slurm-auth-jwt", "key": "jwt.key"},
            persistence={"enabled": True, **controller["persistence"]},
        ),
        resource("RestApi", "slurm", values["restapi"], **member),
        resource(
            *("LoginSet", "slurm-login-main", login),
            **member,
            sssdConfRef={"name": "slurm-sssd-conf", "key": "sssd.conf"},
            rootSshAuthorizedKeys=login["rootSshAuthorizedKeys"] + "\n",
            login=container(login["login"], chart["loginsetDefaults"]["login"]),
            service=login["service"],
        ),
        resource(
            *("NodeSet", "slurm-worker-gpu", nodes),
            **member,
            replicas=nodes["replicas"],
            extraConf="Gres=" + ",".join(nodes["extraConfMap"]["Gres"]),
            slurmd=container(nodes["slurmd"], chart["nodesetDefaults"]["slurmd"]),
        ),
    ]


def pods_and_services(found):
    """The CRDs let anything through in these parts, so make of them what the operator would."""
    made = []
    for resource in found:
        spec, name = resource.get("spec", {}), resource["kind"].lower()
        head = {"apiVersion": "v1", "metadata": {"name": name, "namespace": "slurm"}}
        if resource["apiVersion"].startswith("slinky"):
            container = {"name": name, "image": "x", **spec.get("slurmd", spec.get("login", {}))}
            pod = {**spec["template"]["spec"], "containers": [container]}
            if "hostname" in pod:
                pod["hostname"] += "0"  # the chart gives a prefix, for the pod's number
            made.append({**head, "kind": "Pod", "spec": pod})
        if name == "loginset":
            service = {**spec["service"]["spec"], "ports": [{"port": 22}]}
            metadata = {**head["metadata"], **spec["service"]["metadata"]}
            made.append({**head, "kind": "Service", "metadata": metadata, "spec": service})
    return made


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    return whole == part


@pytest.mark.xdist_group("slinky")
def test_the_api_server_accepts_the_resources_and_the_chart_knows_the_keys(server, tmp_path):
    values = write_everything(tmp_path)
    manifests = harness.sibling("hyperpod_slinky", "manifests")
    assert manifests.unknown_keys(values, chart_values()) == []
    ours = resources(values)
    stored = server.dry_run([*ours, *pods_and_services(ours), *written(tmp_path, "storage.yaml")])
    assert all(contains(kept, sent) for kept, sent in zip(stored, ours, strict=False))
    summary = (
        f"A real API server accepted {len(stored)} objects in a strict dry run: the values as "
        "Slinky's resources, their pods and service, and the storage. The chart knows every key."
    )
    versions = {"Kubernetes": server.version, "Slinky": SLINKY}
    place = "Kubernetes, resources"
    records.save("hyperpod_slinky", place, summary, versions=versions, validated_only=True)


@pytest.mark.xdist_group("slinky")
def test_what_the_crds_let_through_is_caught_in_the_pod(server, tmp_path):
    write_everything(tmp_path)
    for old, new, message in [
        ("nvidia.com/gpu: 1", "nvidia.com/gpu: 500m", "must be an integer"),
        ("limits:", "limitz:", "limitz"),
        ("tolerations:", "toleration:", "toleration"),
        ("loadBalancerSourceRanges:", "sourceRanges:", "sourceRanges"),
    ]:
        ours = resources(yaml.safe_load((tmp_path / "values.yaml").read_text().replace(old, new)))
        server.dry_run(ours)
        with pytest.raises(Rejected, match=message):
            server.dry_run(pods_and_services(ours))


@pytest.mark.parametrize(
    ("old", "new", "unknown"),
    [
        ("replicas:", "replica:", "nodesets.gpu.replica (it has replicas)"),
        ("image:", "imgae:", "nodesets.gpu.slurmd.imgae (it has image)"),
        ("storageClassName:", "storageClass:", "controller.persistence.storageClass"),
        ("nodesets:", "compute:", "compute"),
    ],
)
def test_a_misspelt_value_is_named(old, new, unknown):
    values = yaml.safe_load(harness.source("hyperpod_slinky", "values.yaml").replace(old, new))
    (found,) = harness.sibling("hyperpod_slinky", "manifests").unknown_keys(values, chart_values())
    assert found.startswith(unknown)


def test_the_image_has_the_charts_slurm():
    release = chart_values()["controller"]["slurmctld"]["image"]["tag"].partition("-")[0]
    assert f"/slurmd:{release}-" in harness.source("hyperpod_slinky", "Dockerfile")


@pytest.mark.full
@pytest.mark.xdist_group("slinky")
def test_the_real_chart_renders_what_the_api_server_accepts(server, tmp_path, monkeypatch):
    chart = os.environ.get("EVERYRANK_SLINKY_CHART")
    assert chart, f"Set EVERYRANK_SLINKY_CHART to helm/slurm of slurm-operator v{SLINKY}."
    assert yaml.safe_load(Path(chart, "Chart.yaml").read_bytes())["version"] == SLINKY
    monkeypatch.setenv("PATH", PATH)
    values = write_everything(tmp_path, "--chart", chart)
    rendered = [document for document in written(tmp_path, "rendered.yaml") if document]
    stored = server.dry_run([*rendered, *pods_and_services(rendered)])
    by_kind = {resource["kind"]: resource for resource in stored}
    for ours in resources(values):
        assert contains(by_kind[ours["kind"]], ours), ours["kind"]
    settings = by_kind["Controller"]["spec"]["extraConf"].splitlines()
    assert settings[:2] == ["GresTypes=gpu", "ReturnToService=2"]
    assert settings[2].startswith("PartitionName=all Nodes=ALL Default=YES")

    manifests = harness.sibling("hyperpod_slinky", "manifests")
    with pytest.raises(BadInput, match="the chart does not know these values: compute"):
        manifests.render(Path(chart), "compute: {nodesets: []}")
    summary = (
        f"Helm rendered the values through the real chart into {len(rendered)} objects, and a real "
        "API server accepted them, with their pods and service, in a strict dry run."
    )
    versions = {"Kubernetes": server.version, "Slinky": SLINKY}
    place = "Kubernetes, the real chart"
    records.save("hyperpod_slinky", place, summary, versions=versions, validated_only=True)


def slurm_with_the_values(folder):
    return cluster(folder, **written(folder / "job")[0]["controller"]["extraConfMap"])


@pytest.mark.full
def test_the_job_script_runs_on_slurm(tmp_path):
    (tmp_path / "data").write_bytes(Path(TEXT[1]).read_bytes())
    small = (*runs.SMALL["language_model"], "--vocabulary", 256, "--heads", 4, "--kv-heads", 2)
    small += ("--layers", 1, "--no-compile", "--warmup", 2, "--checkpoint-every", 4, *ON_CPUS)
    where = ("--shared", tmp_path, "--python", sys.executable)
    script = write(tmp_path / "job", *where, "--", *small, "--steps", 8)
    with slurm_with_the_values(tmp_path) as slurm:
        job = slurm.submit(script)
        assert job.result() == ("COMPLETED", 0), job.log
        versions = {"Slurm": slurm.version}
    out = tmp_path / "everyrank"
    flags = read_back(script)[-1].arguments[:-2]
    runs.assert_identical(out, unbroken("language_model", tmp_path / "unbroken", *flags))
    summary = (
        "With a small model, the job script ran FSDP on 4 nodes under Slurm. Its weights equal "
        "those of a local run, bit for bit."
    )
    run = harness.record(out)
    records.save(
        "hyperpod_slinky", "Slurm", summary, run=run, versions=versions, stand_in_nodes=True
    )


@pytest.mark.full
def test_a_script_gets_to_the_weights_that_the_page_fetches(tmp_path):
    script, fsx = scripts.like_nanogpt(tmp_path / "my code"), tmp_path / "fsx"
    where = ("--name", "mine", "--nodes", 2, "--shared", fsx, "--python", sys.executable)
    flags = ("--script", script, *where, *scripts.NANO_FLAGS, f"--out_dir={fsx}/mine")
    sbatch = write(here := tmp_path / "slinky", *flags)
    sbatch.write_text(sbatch.read_text().replace("device=cuda", "device=cpu"))  # it has no GPUs
    steps = steps_of(here)
    page = [line.replace("/fsx", str(fsx)) for line in shell_lines("hyperpod_slinky", None)]
    with cluster(tmp_path, **written(here)[0]["controller"]["extraConfMap"]) as slurm:

        def run(lines, folder, typed=""):
            return shell.run(lines, shell.ssh(slurm), folder, typed, login="root@login")

        run(between(page, 'ssh "$login" mkdir', "scp"), tmp_path)
        run(steps["Copy what the code reads"], here)
        output = run(between(page, "read -rs", "sbatch"), tmp_path, typed=scripts.TOKEN)
        job = submitted(slurm, output, fsx / "jobs/mine")
        assert job.result() == ("COMPLETED", 0), job.log
        run(between(page, 'ssh "$login" tar', "mine"), tmp_path)
        run(steps["Fetch the result"], here)
    for fetched in (tmp_path, here / "results"):
        scripts.assert_trained(script, fetched / "mine/ckpt.pt")
    assert scripts.files_with(scripts.TOKEN, here, fsx) == []
    assert scripts.files_with(scripts.PRIVATE, tmp_path / "mine", here / "results") == []


def test_a_node_of_the_same_name_takes_over_from_one_that_is_down(tmp_path):
    script = write(tmp_path / "job", *stand_in(tmp_path, "((start)) || train"))
    with slurm_with_the_values(tmp_path) as slurm:
        job = slurm.submit(script)
        wait_until_training(job, tmp_path / "everyrank")
        slurm.hosts["node3"].kill()
        # What the pod's preStop hook runs. A node that still answered would be put back at once.
        slurm.call("scontrol", "update", "nodename=node3", "state=down", "reason=terminating")
        job.wait_until(lambda: job["JobState"] == "PENDING")
        slurm.boot("node3")
        assert job.result() == ("COMPLETED", 1), job.log

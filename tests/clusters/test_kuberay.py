"""The KubeRay recipe against a real Kubernetes API server, and its entrypoint on real Ray."""

import base64
import json
import re
import shlex
import shutil
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file

from everyrank import max_difference, recipes, training
from everyrank.launch import devices
from everyrank.recipes import kubernetes
from tests import harness, records
from tests.clusters import shell
from tests.clusters.kubernetes import Rejected, api_server
from tests.clusters.ray_nodes import ray_cluster
from tests.outside import data
from tests.recipes import scripts
from tests.recipes.scripts import edited_language_model, local_weights, script_with_siblings
from tests.recipes.test_job_folder import steps_of
from tests.recipes.test_kuberay import AWKWARD, FOLDER, MISTAKES, NAME, locked, pod, rayjob, workers
from tests.recipes.test_pages import between, shell_lines
from tests.trainers import runs

pytestmark = pytest.mark.clusters
#: To a YAML parser, unless they are in quotes.
NOT_TEXT = ["1", "1e-3", "0o17", "N", "off", "null"]
shares_a_cluster = pytest.mark.xdist_group("ray")
STEPS, EVERY = 240, 40
FLAGS = shlex.split(
    f"--steps {STEPS} --checkpoint-every {EVERY} --eval-every 0 --width 8 --augment"
)


def test_kubernetes_accepts_the_manifests_and_the_mistakes_that_we_refuse(tmp_path):
    manifests = harness.sibling(NAME, "manifests")
    files = [path for path in FOLDER.glob("*.yaml") if path.name != "eksctl.yaml"]
    with api_server(tmp_path, data("crds/kuberay")) as server:
        accepted = [found for file in files for found in server.dry_run(file)]
        for platform in (
            ["gke", "--gpus-per-node", "2"],
            ["eks", "--efs", "fs-0123abcd"],
            ["kind"],
        ):
            words = ["--platform", *platform, "--name", "y", "--mount", f"/{AWKWARD}"]
            words += ["--secret", "HF_TOKEN", *(f"--env=A{i}={v}" for i, v in enumerate(NOT_TEXT))]
            flags = manifests.parser().parse_args(words)
            job = manifests.rayjob(flags, recipes.named_workload(flags), FLAGS)
            # The server checks a pod far more closely than a pod's template inside a RayJob.
            groups = {
                "head": job["spec"]["rayClusterSpec"]["headGroupSpec"],
                "worker": workers(job),
            }
            pods = [
                {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, **group["template"]}
                for name, group in groups.items()
            ]
            stored = server.dry_run(kubernetes.dump([job, *pods, *manifests.storage(flags)]))
            assert stored[0]["spec"]["entrypoint"] == job["spec"]["entrypoint"]
            assert stored[2]["spec"]["containers"][0]["volumeMounts"][0]["mountPath"] == flags.mount
            variables = stored[2]["spec"]["containers"][0]["env"]
            assert [found["value"] for found in variables if found["name"][0] == "A"] == NOT_TEXT
            accepted += stored

        mistaken = [rayjob() for _ in MISTAKES]
        for job, (edit, _) in zip(mistaken, MISTAKES.values(), strict=True):
            edit(job)
        assert len(server.dry_run(mistaken)) == len(MISTAKES)
        misspelt = harness.source(NAME, "rayjob.yaml").replace("maxReplicas", "maxReplica")
        with pytest.raises(Rejected, match="maxReplica"):
            server.dry_run(misspelt)
        versions = {"Kubernetes": server.version, "KubeRay's CRDs": "1.7.0"}
    summary = (
        f"The API server accepted {len(accepted)} objects for GKE, EKS and kind in a strict dry "
        f"run. It also accepted {len(MISTAKES)} mistakes that check.py refuses. No pod ran."
    )
    records.save(NAME, "Kubernetes", summary, versions=versions, validated_only=True)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    files = [FOLDER / name for name in harness.sibling(NAME, "manifests").IN_THE_IMAGE]
    with ray_cluster(tmp_path_factory.mktemp("ray"), files) as started:
        yield started


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    out = tmp_path_factory.mktemp("local")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "cores", lambda: 2)  # a thread for each rank, as Ray gives them
        harness.run("image_classifier", out, *FLAGS)
    return out


def entrypoint(mount, *flags, platform="kind"):
    """That of the file which the recipe writes."""
    job = rayjob("--platform", platform, "--mount", mount, *flags, arguments=FLAGS)
    return yaml.safe_load(kubernetes.dump([job]))["spec"]["entrypoint"]


def deploy(cluster, folder, *flags):
    """Write a job for the reader's code, and put it where the image has it. Returns its line."""
    harness.write_job(NAME, folder / "job", "--platform", "kind", "--mount", folder, *flags)
    # Every pod has the image at one path. Here that is the head's folder, which all nodes see.
    shutil.rmtree(cluster.head.disk / recipes.PROGRAM, ignore_errors=True)
    shutil.copytree(folder / "job" / recipes.PROGRAM, cluster.head.disk / recipes.PROGRAM)
    return yaml.safe_load((folder / "job/rayjob.yaml").read_bytes())["spec"]["entrypoint"]


def node_of_rank_0(cluster, job):
    first = job.wait_until(lambda: re.search(r"ip=([\d.]+), \S+ world_rank=0", job.output()))
    return next(node for node in cluster.workers if node.address == first[1])


def lose_rank_0(cluster, line, when):
    """The job's log. The node comes back, as KubeRay replaces a pod."""
    with cluster.submitted(line) as job:
        lost = node_of_rank_0(cluster, job)
        job.wait_until(when)
        lost.kill()
        cluster.wait_for(lost, cluster.start(lost))
        status, log = job.finish()
    assert status == 0
    return log


def without_restarts(line):
    return line.replace("train.py", "train.py --restarts 0")


def assert_same_as_local(out, local):
    ours, theirs = (list(training.read_metrics(folder)) for folder in (out, local))
    assert [row["step"] for row in ours] == list(range(1, STEPS + 1))
    assert [row["loss"] for row in ours] == [row["loss"] for row in theirs]
    weights = load_file(local / "model.safetensors")
    assert max_difference(load_file(out / "model.safetensors"), weights) == 0
    record = harness.record(out)
    assert (record["status"], record["world_size"]) == ("passed", 2)

    # What Ray itself has on file: the last checkpoint, and then the model.
    told = json.loads((out / "ray" / "checkpoint_manager_snapshot.json").read_bytes())
    checkpoint, model = told["checkpoint_results"]
    assert checkpoint["metrics"] == ours[-1]
    state = out / "ray" / checkpoint["checkpoint_dir_name"] / "state.json"
    assert json.loads(state.read_bytes())["step"] == STEPS
    assert model["metrics"]["val_accuracy"] == harness.record(local)["metrics"]["val_accuracy"]
    copy = load_file(out / "ray" / model["checkpoint_dir_name"] / "model.safetensors")
    assert max_difference(copy, weights) == 0
    return record, told["current_report_index"]


@pytest.fixture(scope="module")
def recovered(cluster, tmp_path_factory):
    """A job that loses the node of rank 0, which has the ranks' store and the folder's lock."""
    mount = tmp_path_factory.mktemp("shared") / AWKWARD
    out = mount / "everyrank"
    with cluster.submitted(entrypoint(mount)) as job:
        lost = node_of_rank_0(cluster, job)
        job.wait_until(lambda: runs.logged_steps(out) > 2 * EVERY + 2)
        lost.kill()
        done = runs.logged_steps(out)
        with (out / ".lock").open("a") as lock:
            job.wait_until(lambda: locked(lock))  # an NFS server would keep it for the dead node
            cluster.wait_for(lost, cluster.start(lost))  # as KubeRay replaces a pod
            status, log = job.finish()
    assert status == 0
    return SimpleNamespace(out=out, log=log, done=done)


@pytest.mark.full
@shares_a_cluster
def test_the_entrypoint_loses_a_node_and_still_matches_a_local_run(cluster, recovered, local):
    log = recovered.log
    assert all(f"(ip={node.address}," in log for node in cluster.workers)
    assert log.index("doctor: 2 ranks on cpu") < log.index("image_classifier: 2 ranks on cpu")
    resumed = int(log.split("Resuming from the checkpoint of step ")[1].split()[0])
    assert 2 * EVERY <= resumed <= recovered.done < STEPS
    record, reports = assert_same_as_local(recovered.out, local)
    # One for each checkpoint and one for the model. The node may take one with it.
    assert STEPS // EVERY <= reports <= STEPS // EVERY + 1
    summary = (
        f"The manifest's entrypoint trained on two worker nodes. Rank 0's was killed after step "
        f"{recovered.done} of {STEPS}, and replaced. Ray Train restarted the ranks, which resumed "
        f"from step {resumed} and ended with exactly the losses and weights of a local run."
    )
    versions = {"Ray": version("ray")}
    records.save(NAME, "Ray", summary, run=record, versions=versions, stand_in_nodes=True)


@pytest.mark.full
@shares_a_cluster
def test_a_plain_script_loses_a_node_and_still_matches_a_local_run(cluster, tmp_path):
    script, epochs = script_with_siblings(tmp_path / "my code"), 8
    checkpoint = tmp_path / "everyrank/checkpoint.pt"
    flags = ("--script", script, "--", "--out", checkpoint.parent, "--epochs", epochs)
    log = lose_rank_0(cluster, deploy(cluster, tmp_path, *flags), when=checkpoint.exists)
    resumed = int(re.search(r"resuming after (\d+) epochs", log)[1])
    assert 0 < resumed < epochs
    assert max_difference(torch.load(checkpoint)["model"], local_weights(script, epochs)) == 0
    summary = (
        "A torchrun script with its own modules, which never imports everyrank, lost rank 0's "
        f"node. It resumed after epoch {resumed}, and ended with the weights of a local run."
    )
    versions = {"Ray": version("ray")}
    records.save(NAME, "Ray, a plain script", summary, versions=versions, stand_in_nodes=True)


def variables_of_a_worker(server, name):
    """What the kubelet would make of the stored RayJob's and Secret's."""

    def stored(kind, name):
        return json.loads(server.kubectl("get", kind, name, "-o", "json"))

    found = {}
    for variable in pod(stored("rayjob", name))["containers"][0]["env"]:
        if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
            encoded = stored("secret", reference["name"])["data"][reference["key"]]
            found[variable["name"]] = base64.b64decode(encoded).decode()
        else:
            found[variable["name"]] = variable["value"].replace("$$", "$")
    return found


@pytest.mark.full
def test_a_project_like_nanogpt_gets_to_the_weights_that_the_page_fetches(tmp_path):
    script, here, volume = (
        scripts.like_nanogpt(tmp_path / "my code"),
        tmp_path / "job",
        tmp_path / "v",
    )
    where = ("--platform", "kind", "--mount", volume, "--name", "mine")
    harness.write_job(NAME, here, "--script", script, *where, *scripts.NANO_FLAGS)
    steps, page = steps_of(here), shell_lines(NAME, "kind")
    with api_server(tmp_path, data("crds/kuberay")) as server:
        kubectl = shell.kubectl(server, volume)
        shell.run(between(page, "read -rs", "kubectl apply"), kubectl, tmp_path, scripts.TOKEN)
        variables = variables_of_a_worker(server, "mine")
        titles = ("Copy what the code reads", "Store the secrets", "Submit")
        lines = [line for title in titles for line in steps[title]]
        shell.run(lines, kubectl, here, HF_TOKEN=scripts.TOKEN)
        assert variables_of_a_worker(server, "mine") == variables
        shell.run(steps["Tear down"], kubectl, here)
    with ray_cluster(tmp_path, list(here.glob("*.py")), variables) as cluster:
        shutil.copytree(here / recipes.PROGRAM, cluster.head.disk / recipes.PROGRAM)
        rayjob = yaml.safe_load((here / "rayjob.yaml").read_bytes())
        status, log = cluster.run(without_restarts(rayjob["spec"]["entrypoint"]))
    assert status == 0
    shell.run(between(page, "kubectl get rayjob mine", "tar -xf")[1:], kubectl, tmp_path)
    shell.run(steps["Fetch the result"], kubectl, here)
    for fetched in (tmp_path, here / "results"):
        seen = scripts.assert_trained(script, fetched / "mine.program/out/ckpt.pt")
        assert scripts.files_with(scripts.PRIVATE, fetched / "mine.program") == []
    assert seen["HF_HOME"] == f"{volume}/mine.work/huggingface"
    assert scripts.files_with(scripts.TOKEN, here, volume) == []
    assert scripts.TOKEN not in log


@pytest.mark.full
@shares_a_cluster
def test_a_fine_tune_whose_export_is_sharded_ends_with_all_its_files(cluster, tmp_path):
    flags = ("--trainer", "finetune", "--", "--steps", 2, "--shard-size", 1e-4, "--no-prove")
    status, log = cluster.run(without_restarts(deploy(cluster, tmp_path, *flags)))
    assert status == 0
    out, reported = tmp_path / "everyrank", Path(re.search(r"Its checkpoint: (.*)", log)[1])
    shards = list(out.glob("model-*.safetensors"))
    assert len(shards) > 1
    for file in (*shards, out / "model.safetensors.index.json", out / "config.json"):
        assert not (reported / file.name).is_symlink()
        assert (reported / file.name).read_bytes() == file.read_bytes()


@pytest.mark.full
@shares_a_cluster
def test_an_edited_language_model_loses_a_node_and_still_matches_a_local_run(
    cluster, tmp_path, monkeypatch
):
    copy, out = edited_language_model(tmp_path / "my copy"), tmp_path / "everyrank"
    flags = runs.flags_for("language_model", "--fsdp", 2, "--steps", 60, "--checkpoint-every", 10)
    line = deploy(cluster, tmp_path, "--trainer", copy, "--", *flags)
    log = lose_rank_0(cluster, line, when=lambda: runs.logged_steps(out) > 22)
    assert "Resuming from the checkpoint of step" in log
    assert runs.curve(out, "edited") == list(range(1, 61))
    monkeypatch.setattr(devices, "cores", lambda: 2)
    runs.assert_identical(out, runs.train("language_model", tmp_path / "local", *flags))
    summary = (
        "An edited copy of the language model trained with FSDP, and lost rank 0's node. It "
        "resumed, and ended with exactly the losses and weights of a local run."
    )
    run, versions = harness.record(out), {"Ray": version("ray")}
    place = "Ray, an edited trainer"
    records.save(NAME, place, summary, run=run, versions=versions, stand_in_nodes=True)


@pytest.mark.full
@shares_a_cluster
def test_a_job_that_is_submitted_again_resumes(cluster, recovered, tmp_path):
    out = shutil.copytree(recovered.out, tmp_path / "everyrank")
    status, log = cluster.run(f"{entrypoint(tmp_path)} --steps {STEPS + 5}")
    assert status == 0
    assert f"Resuming from the checkpoint of step {STEPS}" in log
    assert f'Ray\'s result: {{"step": {STEPS + 5},' in log
    assert runs.logged_steps(out) == STEPS + 5


@pytest.mark.full
@shares_a_cluster
def test_asking_for_too_much_is_an_error_and_not_an_endless_wait(cluster, tmp_path):
    status, log = cluster.run(entrypoint(tmp_path, "--workers", 3, "--wait", 1))
    assert status != 0
    assert "timed out after 1.0 seconds waiting for 3 workers" in log.split("\nerror: ")[-1]


@pytest.mark.full
@shares_a_cluster
def test_a_disk_that_the_workers_cannot_see_is_an_error(cluster):
    status, log = cluster.run(without_restarts(entrypoint(cluster.unshared)))
    assert status != 0
    assert "does not see the head's --out" in log.split("\nerror: ")[-1]


@pytest.mark.full
@shares_a_cluster
def test_a_pod_that_sees_no_gpu_does_not_train_on_its_cpu(cluster, tmp_path):
    status, log = cluster.run(without_restarts(entrypoint(tmp_path, platform="gke")))
    assert status != 0
    assert "no GPU is visible to" in log
    assert not (tmp_path / "everyrank" / "metrics.jsonl").exists()


@pytest.mark.full
@shares_a_cluster
def test_a_failed_check_fails_the_job_and_no_restart_hides_it(cluster, tmp_path):
    short = (*FLAGS, "--steps", EVERY)
    same_images = "order[rank::world_size]", "order[0::world_size]"
    copy = harness.edited_copy("image_classifier", tmp_path / "copy", *same_images)
    status, log = cluster.run(deploy(cluster, tmp_path, "--trainer", copy, "--", *short))
    assert status != 0
    assert "Resuming" not in log
    failed = harness.failed_checks(harness.record(tmp_path / "everyrank"))
    assert failed == ["the first steps match one process"]

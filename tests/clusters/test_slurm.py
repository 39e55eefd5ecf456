"""The script that examples/slurm writes, submitted to a real Slurm."""

import re
import shutil
import sys
import textwrap
import zipfile
from unittest import mock

import pytest
import torch

from everyrank import max_difference
from everyrank.launch import devices
from tests import harness, processes, records
from tests.clusters import shell
from tests.clusters.slurm import NODES, Job, cluster
from tests.outside import tool
from tests.recipes import scripts
from tests.recipes.scripts import edited_language_model, local_weights, script_with_siblings
from tests.recipes.test_job_folder import steps_of
from tests.recipes.test_slurm import AWKWARD, write
from tests.trainers import runs

pytestmark = pytest.mark.clusters
SETTINGS = {"GresTypes": "gpu", "ReturnToService": 2}
EPOCHS = 8
PYTHON = ("--python", sys.executable)
#: The test's GPUs are made up: they only set the number of ranks.
ON_CPUS = ("--device", "cpu", "--seed", 3)
TEXT = ("--data", textwrap.__file__, "--layers", 1, "--optimizer", "adamw")
shares_a_cluster = pytest.mark.xdist_group("slurm")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """For the tests that harm no node."""
    with cluster(tmp_path_factory.mktemp("shared"), **SETTINGS) as started:
        yield started


def unbroken(trainer, out, *flags):
    """A local run with one thread for each rank, as the job has, so that it rounds alike."""
    with mock.patch.object(devices, "cores", return_value=1):
        harness.run(trainer, out, "--nproc", 4, *flags)
    return out


def wait_for_step(job, out, step):
    job.wait_until(lambda: runs.logged_steps(out) >= step)


@pytest.mark.full
def test_an_edited_trainer_is_preempted_loses_a_node_and_ends_as_an_unbroken_local_run(tmp_path):
    flags = (*runs.SMALL["language_model"], *ON_CPUS, *TEXT, "--fsdp", 4)
    flags += ("--steps", 90, "--checkpoint-every", 40)
    shared = tmp_path / AWKWARD
    out = shared / "everyrank"
    where = ("--shared", shared, "--interface", "eth0", *PYTHON)
    copy = edited_language_model(tmp_path / "my copy")
    script = write(tmp_path / "job", "--trainer", copy, "--gpus-per-node", 1, *where, "--", *flags)
    shutil.rmtree(copy)  # the job has its own
    # A spare takes over. Were node3 back this soon, Slurm could still have a signal for its old
    # step waiting, and the new start's step has the same number.
    with cluster(tmp_path, (*NODES, "node5"), **SETTINGS, SlurmdTimeout=8) as slurm:
        job = slurm.submit(script)
        wait_for_step(job, out, 2)
        with slurm.paused("node2"):
            slurm.preempt()
            job.wait_until(lambda: job["PreemptTime"] != "None")
        job.wait_until(lambda: job["Restarts"] == "1")
        (saved,) = runs.saved_steps(out)
        assert saved == runs.logged_steps(out) < 40, job.log

        wait_for_step(job, out, 43)
        slurm.hosts["node3"].kill()
        assert job.result() == ("COMPLETED", 2), job.log
        assert job["NodeList"] == "node[1-2,4-5]"
        version = slurm.version
    assert job.log.count("[rank 0] doctor: 4 ranks") == 3
    for step in (saved, 40):
        assert f"Resuming from the checkpoint of step {step}\n" in job.log
    runs.assert_identical(out, unbroken("language_model", tmp_path / "unbroken", *flags))
    assert runs.curve(out, "edited") == runs.curve(out, "step")
    assert not list(tmp_path.rglob("planted"))
    work = shared / "everyrank.work"
    assert list(work.glob(f"logs/{job.number}/start-0/train/node1/*/attempt_0/0/stderr.log"))
    assert list(work.glob("cache/everyrank/data/*"))
    assert not [*out.glob("cache"), *out.glob("logs")]
    run = harness.record(out)
    assert (run["status"], run["world_size"]) == ("passed", 4)
    summary = (
        "An edited copy of the language model trained with FSDP on 4 nodes. It was preempted and "
        f"saved at step {saved}, then lost a node and resumed from step 40. Its "
        f"{len(runs.curve(out))} losses and its weights equal those of an unbroken local run "
        "on 4 ranks, bit for bit."
    )
    place = "Slurm, preempted and a node lost"
    records.save("slurm", place, summary, run=run, versions={"Slurm": version}, stand_in_nodes=True)


@pytest.mark.full
def test_a_plain_script_meets_its_time_limit_loses_a_node_and_ends_as_a_local_run(tmp_path):
    script, checkpoint = script_with_siblings(tmp_path / "my code"), tmp_path / "mine/checkpoint.pt"
    where = ("--shared", tmp_path, "--name", "mine", "--interface", "eth0", *PYTHON)
    flags = ("--script", script, "--nodes", 2, "--gpus-per-node", 0, *where)
    written = write(tmp_path / "job", *flags, "--", "--out", checkpoint.parent, "--epochs", EPOCHS)
    with cluster(tmp_path, NODES[:3], **SETTINGS, SlurmdTimeout=8) as slurm:
        job = slurm.submit(written)
        job.wait_until(checkpoint.exists)
        with slurm.paused("node2"):
            slurm.call("scancel", "--batch", "--signal=USR1", job.number)
            job.wait_until(lambda: "The time limit is near." in job.log)
        job.wait_until(lambda: re.search(r"resuming after(?s:.*)held-out loss", job.log))
        slurm.hosts["node2"].kill()
        assert job.result() == ("COMPLETED", 2), job.log
        version = slurm.version
    first, second = map(int, re.findall(r"resuming after (\d+) epochs", job.log))
    assert 0 < first < second < EPOCHS
    assert max_difference(torch.load(checkpoint)["model"], local_weights(script, EPOCHS)) == 0
    summary = (
        "A script with its own modules, which never imports everyrank, trained on 2 nodes. It "
        f"saved at the time limit's warning, then lost a node and resumed after epoch {second}. "
        "Its weights equal those of an unbroken local run, bit for bit."
    )
    versions = {"Slurm": version}
    records.save("slurm", "Slurm, a plain script", summary, versions=versions, stand_in_nodes=True)


def empty_wheel(folder, name):
    folder.mkdir()
    info = f"{name}-1.dist-info"
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return folder


def submitted(slurm, output, folder):
    """The job that ``sbatch`` printed."""
    return Job(slurm, re.search(r"Submitted batch job (\d+)", output)[1], folder)


def test_a_project_like_nanogpt_gets_to_its_weights_by_the_commands_of_its_note(tmp_path):
    script = scripts.like_nanogpt(tmp_path / "it's $(mine)", needs=["only_for_this_job"])
    (script.parent / "requirements.txt").write_text("torch\nonly_for_this_job\n")
    wheels = empty_wheel(tmp_path / "wheels", "only_for_this_job")
    shared, here = tmp_path / "it's $(shared)", tmp_path / "job"
    nodes = ("--nodes", 2, "--gpus-per-node", 0, "--interface", "eth0", "--shared", shared, *PYTHON)
    write(here, "--script", script, "--name", "gpt", *nodes, *scripts.NANO_FLAGS)
    steps = steps_of(here)
    first = ("Name the login node", "Copy the job", "Copy what the code reads", "Submit")
    with cluster(tmp_path, NODES[:2], **SETTINGS) as slurm:
        ssh = shell.ssh(slurm, PIP_NO_INDEX=1, PIP_FIND_LINKS=wheels)
        lines = [line for title in first for line in steps[title]]
        output = shell.run(lines, ssh, here, typed="me@login", HF_TOKEN=scripts.TOKEN)
        job = submitted(slurm, output, shared / "jobs/gpt")
        assert job.result() == ("COMPLETED", 0), job.log
        assert scripts.files_with(scripts.TOKEN, here, shared) == []
        shell.run([*steps["Wait"], *steps["Fetch the result"], *steps["Clean up"]], ssh, here)
        version = slurm.version
    variables = scripts.assert_trained(script, here / "results/program/out/ckpt.pt")
    assert variables["HF_HOME"] == f"{shared}/gpt.work/huggingface"
    assert variables["TORCH_FR_DUMP_TEMP_FILE"].startswith(f"{shared}/gpt.work/logs/")
    assert scripts.files_with(scripts.PRIVATE, here / "results") == []
    assert sorted(path.name for path in shared.iterdir()) == ["gpt", "jobs"]
    assert processes.python("-c", "import only_for_this_job")[0] == 1
    summary = (
        "A project that runs a file of its own folder, takes a YAML config, and needs a token and "
        "a package went through the commands of JOB.md on 2 nodes, with a stand-in for ssh. The "
        "weights that they fetched match one process."
    )
    versions = {"Slurm": version}
    records.save("slurm", "Slurm, a project", summary, versions=versions, stand_in_nodes=True)


@shares_a_cluster
def test_the_preflight_ends_a_job_that_cannot_work(slurm, tmp_path):
    flags = ("--nodes", 2, "--gpus-per-node", 1, "--shared", tmp_path, *PYTHON)  # no --interface
    job = slurm.submit(write(tmp_path / "job", *flags, "--", "--steps", 1, *ON_CPUS))
    assert job.result() == ("FAILED", 0), job.log
    said = re.sub(r"\s+(\[rank 0\]\s+)?", " ", job.log)
    assert "gloo would listen on loopback" in said, job.log
    assert "language_model:" not in job.log


# In place of python, this takes no time to start. Each node notes its words, and follows a plan.
STAND_IN = r"""#!/bin/bash
out=${*: -1}
printf '%s\0' "$CUDA_VISIBLE_DEVICES" "$PET_LOG_DIR" "$@" >"$out/$SLURMD_NODENAME.words"
[[ " $* " == *" doctor "* ]] && exit
start=${SLURM_RESTART_COUNT:-0}
save() { mkdir -p "$out/checkpoints/step-1$start"; }
train() {
  touch "$out/$SLURMD_NODENAME.training"
  sleep 60
  exit 1
}
"""


def stand_in(shared, plan):
    python = shared / "python"
    shared.mkdir(exist_ok=True)
    python.write_text(STAND_IN + plan)
    python.chmod(0o755)
    return "--shared", shared, "--python", python


def submit_stand_in(slurm, folder, plan, *flags, options=(), shared="shared"):
    where = ("--gpus-per-node", 2, *stand_in(folder / shared, plan))
    script = write(folder / AWKWARD.replace("%", ""), *where, *flags)
    return slurm.submit(script, *options), folder / shared / "everyrank"


def wait_until_training(job, out):
    job.wait_until(lambda: len(list(out.glob("*.training"))) == 4)


@shares_a_cluster
def test_each_node_gets_its_gpus_one_torchrun_and_awkward_text_as_text(slurm, tmp_path):
    job, out = submit_stand_in(slurm, tmp_path, "", "--", "--prompt", AWKWARD, shared=AWKWARD)
    assert job.result() == ("COMPLETED", 0), job.log
    for node in NODES:
        gpus, logs, *words = (out / f"{node}.words").read_text().split("\0")[:-1]
        assert (gpus, logs) == ("0,1", f"{out}.work/logs/{job.number}/start-0/train/{node}")
        assert " ".join(words[2:6]) == "--nnodes 4 --nproc-per-node 2"
        assert words[words.index("--rdzv-endpoint") + 1].startswith("node1:")
        assert words[-6:] == ["--prompt", AWKWARD, "--device", "cuda", "--out", str(out)]
    assert [path.name for path in job.folder.glob("*.out")] == [f"everyrank-{job.number}.out"]
    assert not list(tmp_path.rglob("planted"))


@shares_a_cluster
def test_a_task_for_each_gpu_is_refused(slurm, tmp_path):
    job, out = submit_stand_in(slurm, tmp_path, "", options=["--ntasks-per-node=2"])
    assert job.result() == ("FAILED", 0)
    assert "ask for one task on each node" in job.log
    assert not out.exists()


@shares_a_cluster
def test_a_job_without_its_secret_stops_before_any_rank_starts(slurm, tmp_path):
    job, out = submit_stand_in(slurm, tmp_path, "", "--secret", "NOBODYS_TOKEN")
    assert job.result() == ("FAILED", 0)
    assert "NOBODYS_TOKEN is not set. Export it in the shell that runs sbatch" in job.log
    assert not out.exists()


@shares_a_cluster
def test_a_warned_job_saves_and_goes_again_until_a_start_saves_nothing(slurm, tmp_path):
    job, out = submit_stand_in(slurm, tmp_path, "((start)) && exit 1; trap save TERM; train")
    wait_until_training(job, out)
    slurm.call("scancel", "--batch", "--signal=USR1", job.number)
    assert job.result() == ("FAILED", 1), job.log
    assert "this start saved no checkpoint" in job.log


@shares_a_cluster
def test_a_cancelled_job_stays_away_although_it_has_saved(slurm, tmp_path):
    job, out = submit_stand_in(slurm, tmp_path, "save; train")
    wait_until_training(job, out)
    slurm.call("scancel", job.number)
    assert job.result() == ("CANCELLED", 0), job.log


@pytest.mark.full
@shares_a_cluster
def test_preemption_with_no_grace_time_requeues_once(slurm, tmp_path):
    job, out = submit_stand_in(slurm, tmp_path, "((start)) || train", options=["-p", "abrupt"])
    wait_until_training(job, out)
    slurm.preempt()
    assert job.result() == ("COMPLETED", 1), job.log


@pytest.mark.full
@shares_a_cluster
def test_slurm_warns_of_the_time_limit_and_the_job_comes_back(slurm, tmp_path):
    plan = "((start)) && exit; trap save TERM; train"
    job, out = submit_stand_in(slurm, tmp_path, plan, "--minutes", 30)
    wait_until_training(job, out)
    slurm.call("scontrol", "update", f"JobId={job.number}", "TimeLimit=5")
    job.wait_until(lambda: "The time limit is near." in job.log)
    slurm.call("scontrol", "update", f"JobId={job.number}", "TimeLimit=30")
    assert job.result() == ("COMPLETED", 1), job.log


@pytest.mark.full
def test_a_job_that_is_given_a_dead_node_goes_again(tmp_path):
    with cluster(tmp_path, **SETTINGS) as slurm:
        slurm.hosts["node3"].kill()
        job, _ = submit_stand_in(slurm, tmp_path, "")
        job.wait_until(lambda: "Queueing the job again" in job.log)
        slurm.boot("node3")
        assert job.result() == ("COMPLETED", 1), job.log


@pytest.mark.full
@shares_a_cluster
def test_an_srun_that_can_never_work_does_not_requeue_for_ever(slurm, tmp_path):
    inherited = ["--mem=100", "--export=ALL,SLURM_MEM_PER_CPU=1"]
    job, _ = submit_stand_in(slurm, tmp_path, "", options=inherited)
    assert job.result() == ("FAILED", 3), job.log
    assert "SLURM_MEM_PER_GPU, and SLURM_MEM_PER_NODE are mutually exclusive" in job.log


@shares_a_cluster
def test_the_errors_that_the_page_quotes(slurm, tmp_path):
    with pytest.raises(AssertionError, match="Requested node configuration is not available"):
        slurm.submit(write(tmp_path / "job", "--gpus-per-node", 4))
    with pytest.raises(AssertionError, match="unrecognized option '--auto-resume"):
        slurm.call("srun", "--auto-resume=1", "true")
    (folder := tmp_path / "100%j").mkdir()
    job = slurm.submit(write(tmp_path / "job", "--gpus-per-node", 1).rename(folder / "job.sbatch"))
    assert (job.result(), job.log) == (("FAILED", 0), "")


def test_shellcheck_accepts_the_script():
    assert processes.finished(tool("shellcheck"), harness.JOB_SCRIPT) == (0, "")

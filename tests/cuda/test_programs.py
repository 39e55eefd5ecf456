"""Every program passes its own checks on CUDA, over NCCL, with a GPU for each rank."""

import json
import re

import pytest

from everyrank import BadInput, catalog, simulator
from everyrank.tools.gpu_check.programs import ranks_on_gpus
from tests import harness, processes, records
from tests.trainers import runs, test_template

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("four_gpus")]
FULL = pytest.mark.full
CPU_ONLY = [name for name in harness.TESTED if catalog.find(name).is_cpu_only]
ON_CUDA = [name for name in harness.TESTED if name not in CPU_ONLY]
#: A lesson's checks on more ranks than two add time, and reach no other CUDA code.
FEWEST_RANKS = {name: min(set(harness.lesson(name).world_sizes) - {1}) for name in ON_CUDA}
BARRIER_WARNING = "barrier(): using the device under current context"


def assert_on_gpus(record, backend="nccl"):
    assert (record["status"], record["device"], record["backend"]) == ("passed", "cuda", backend)
    assert ranks_on_gpus(record) >= 2


@pytest.mark.parametrize("name", ON_CUDA)
def test_with_a_gpu_for_each_rank(name, tmp_path, capfd):
    flags = ("--device", "cuda", "--nproc", FEWEST_RANKS[name], *harness.lesson(name).quick)
    harness.run(name, tmp_path, *flags)
    assert_on_gpus(record := harness.record(tmp_path))
    assert not record["shared_gpu"]
    assert BARRIER_WARNING not in "".join(capfd.readouterr())
    records.save(name, "Simulated GPUs", run=record)


@pytest.mark.parametrize("name", CPU_ONLY)
def test_a_program_for_the_cpu_refuses_cuda(name, tmp_path):
    with pytest.raises(BadInput, match="CPU only"):
        harness.run(name, tmp_path, "--device", "cuda")


def by_itself(name, folder, *flags, **gpus):
    """As a reader starts it: no --device, and ranks that are spawned."""
    command = [catalog.find(name).main, "--out", folder, *harness.lesson(name).quick, *flags]
    status, output = processes.python(*command, env=simulator.environment(**gpus), timeout=900)
    assert status == 0, output
    assert "checks passed" in output.splitlines()[-1]
    assert BARRIER_WARNING not in output
    return harness.record(folder), output


@FULL
@pytest.mark.parametrize("name", ON_CUDA)
def test_by_itself_at_its_default_size(name, tmp_path):
    gpus = harness.lesson(name).world_sizes[0]
    record, _ = by_itself(name, tmp_path, gpus=gpus)
    assert_on_gpus(record)
    assert (record["world_size"], record["shared_gpu"]) == (gpus, False)


@pytest.mark.parametrize(
    ("name", "flags", "backend"),
    [
        ("ddp", (), "gloo"),
        pytest.param("image_classifier", (), "gloo", marks=FULL),
        pytest.param("fsdp", ("--share-gpus",), "nccl", marks=FULL),
        pytest.param("pipeline_parallel", ("--share-gpus",), "nccl", marks=FULL),
        pytest.param("fault_tolerance", ("--share-gpus",), "nccl", marks=FULL),
        pytest.param("language_model", ("--share-gpus", "--tp", 2), "nccl", marks=FULL),
    ],
)
def test_two_ranks_on_one_gpu(name, flags, backend, tmp_path):
    record, output = by_itself(name, tmp_path, "--nproc", 2, *flags, gpus=1)
    assert_on_gpus(record, backend)
    assert record["shared_gpu"]
    assert "2 ranks have 1 GPU" in output.splitlines()[0]


@pytest.mark.parametrize(
    "name",
    [
        "language_model",
        *(pytest.param(n, marks=FULL) for n in ("gpu_training", "image_classifier", "grpo_math")),
    ],
)
def test_on_a_t4_which_has_no_bf16(name, tmp_path):
    is_trainer = name != "gpu_training"
    flags = ("--precision", "auto") if is_trainer else ()
    record, _ = by_itself(name, tmp_path, *flags, gpus=1, capability=75)
    assert (record["status"], record["device"]) == ("passed", "cuda")
    if is_trainer:
        assert record["world_size"] == 1
        state = json.loads(max(tmp_path.glob("checkpoints/*/state.json")).read_bytes())
        assert state["scaler"]["scale"] > 1  # only fp16 has a scaler


@pytest.mark.parametrize("name", ["language_model", pytest.param("image_classifier", marks=FULL)])
def test_a_trainer_that_is_killed_resumes_exactly(name, tmp_path):
    flags = ("--device", "cuda", "--nproc", 2, "--steps", 12, "--checkpoint-every", 2)
    out = tmp_path / "out"
    with processes.started(*runs.command(name, out, *flags)) as launcher:
        runs.wait_until(lambda: runs.saved_steps(out), launcher)
        family = processes.family(launcher)
        launcher.kill()
        assert processes.survivors(family) == []
    assert not (out / "model.safetensors").exists()
    runs.train(name, out, *flags)
    assert_on_gpus(harness.record(out))
    runs.assert_identical(out, runs.train(name, tmp_path / "unbroken", *flags))


def test_the_template(tmp_path):
    output = test_template.output_of(tmp_path, 2, 1, "cuda")
    _, loss, samples = re.search(test_template.SCORE, output).groups()
    assert "over nccl" in output
    assert (float(loss) < 3, samples) == (True, "3000")
    assert BARRIER_WARNING not in output
    summary = f"One epoch under torchrun, on 2 ranks over nccl, to a held-out loss of {loss}."
    records.save("torchrun_template", "Simulated GPUs", summary)


@FULL
def test_the_doctor():
    command = ["-m", "everyrank", "doctor", "--device", "cuda", "--nproc", 2, "--json"]
    status, output = processes.python(*command)
    assert status == 0, output
    report = json.loads(output.splitlines()[-1])
    assert (report["passed"], report["backend"], report["world_size"]) == (True, "nccl", 2)


@FULL
def test_the_check_of_offload_fails_without_the_policy(tmp_path):
    """On a CPU that row is an estimate, and has no check."""
    broken = harness.Break("", "offload if remedies.offload else ", "", fails=())
    harness.run("out_of_memory", tmp_path, "--device", "cuda", broken=broken)
    assert harness.failed_checks(harness.record(tmp_path)) == ["offload: part of the peak left"]


@FULL
@pytest.mark.parametrize(
    "flags",
    [
        "--fsdp 2 --offload --precision bf16",
        "--dp 2 --fsdp 2 --lora 4 --precision bf16 --activation-checkpointing",
        "--nproc 1 --offload --lora 4 --precision fp16",
    ],
)
def test_fine_tuning_on_each_mesh(flags, tmp_path):
    quick = harness.lesson("finetune").quick
    harness.run("finetune", tmp_path, "--device", "cuda", *quick, *flags.split())
    record = harness.record(tmp_path)
    assert (record["status"], record["device"]) == ("passed", "cuda")

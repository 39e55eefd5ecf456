"""What ``--device`` and a trainer's default number of ranks come to, on several machines."""

import json

import pytest

from everyrank import simulator
from tests import doctoring, harness, processes

pytestmark = pytest.mark.cuda
FULL = pytest.mark.full
V100 = {"gpus": 2, "capability": 70}, "no kernels for GPU 0"
OLD_DRIVER = {"gpus": 2, "driver": 12040}, "driver is too old: it supports CUDA 12.4"
MACHINES = [pytest.param(*V100, id="V100"), pytest.param(*OLD_DRIVER, id="old driver", marks=FULL)]
REMEDY = "torch==2.14.1+cu126"

AUTO_AND_CUDA = """
import everyrank

everyrank.start("test", argv=[])
everyrank.start("test", argv=["--device", "cuda"])
"""


@pytest.mark.parametrize(("machine", "cause"), MACHINES)
def test_auto_and_cuda_name_the_cause_and_the_build_that_works(machine, cause):
    status, output = processes.python("-c", AUTO_AND_CUDA, env=simulator.environment(**machine))
    first, remedy, refusal = output.splitlines()
    assert status == 2
    assert first.startswith("test: 2 ranks on cpu") and cause in first
    assert REMEDY in remedy
    assert refusal.startswith("error: --device cuda") and cause in refusal and REMEDY in refusal


@FULL
@pytest.mark.parametrize(
    ("device", "status", "machine", "cause"),
    [("auto", "warning", *V100), ("cuda", "failure", *OLD_DRIVER)],
    ids=["V100", "old driver"],
)
def test_the_doctor_names_them_too(device, status, machine, cause):
    command = ["-m", "everyrank", "doctor", "--device", device, "--nproc", 1, "--json"]
    (report,) = doctoring.reports(
        processes.python(*command, env=simulator.environment(**machine))[1]
    )
    assert ("devices", [0]) in doctoring.faults(report, status)
    assert cause in doctoring.said(report, "devices")
    assert REMEDY in doctoring.said(report, "devices")


FIRST_LINES = """
import contextlib, json, pathlib, sys
from unittest import mock
from tests import harness

with mock.patch("everyrank.training.folder.claim", side_effect=InterruptedError):
    for name, flags in json.loads(sys.argv[1]):
        with contextlib.suppress(InterruptedError):
            harness.run(name, pathlib.Path("out"), "--device", "auto", *flags.split())
"""


@pytest.mark.parametrize(
    ("gpus", "cases"),
    [
        (
            8,
            [
                ("language_model", "--batch 64", "8 ranks on cuda over nccl (there is a GPU"),
                ("language_model", "--batch 12", "6 ranks on cuda over nccl (the batch and the"),
                ("language_model", "--batch 3 --tp 2", "leave 2 of the 8 GPUs idle"),
                ("language_model", "--dp 1 --fsdp 2", "2 ranks on cuda over nccl (the batch"),
                ("language_model", "--nproc 2", "2 ranks on cuda over nccl (there is a GPU"),
                ("language_model", "--device cpu", "2 ranks on cpu"),
                ("image_classifier", "--batch 128", "8 ranks on cuda over nccl"),
                ("image_classifier", "--batch 14", "leave 1 of the 8 GPUs idle"),
                ("grpo_math", "", "8 ranks on cuda over nccl"),
            ],
        ),
        pytest.param(
            1,
            [
                ("language_model", "", "1 rank on cuda over nccl"),
                ("language_model", "--tp 2", "2 ranks on cpu"),
                ("image_classifier", "", "1 rank on cuda over nccl"),
                ("grpo_math", "", "1 rank on cuda over nccl"),
            ],
            marks=FULL,
        ),
    ],
    ids=["8 GPUs", "1 GPU"],
)
def test_a_trainer_takes_the_most_gpus_that_it_can_use(gpus, cases, tmp_path):
    asked = json.dumps([(name, flags) for name, flags, _ in cases])
    env = simulator.environment(gpus=gpus)
    status, output = processes.python("-c", FIRST_LINES, asked, env=env, cwd=tmp_path)
    assert status == 0, output
    lines = [line for line in output.splitlines() if line.partition(":")[0] in harness.NAMES]
    for line, (name, _, expected) in zip(lines, cases, strict=True):
        assert line.startswith(name) and expected in line

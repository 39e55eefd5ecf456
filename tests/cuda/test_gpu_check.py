"""Rehearsing `everyrank gpu-check` on simulated GPUs, from the command to the records."""

import json
import shlex
import sys
import tempfile
import zipfile

import pytest

from _ext import evidence, gpu_benchmarks
from everyrank import BadInput, catalog, simulator
from everyrank.tools.gpu_check import importing, schedule
from tests import harness, processes
from tests.finetune import models

pytestmark = pytest.mark.cuda
TINY = {
    "mfu": "--preset demo --steps 3 --no-compile",  # simulated GPUs run no compiled kernel
    "memory": "--preset demo",
    "torchrun_template": "--epochs 1",
}


def check(archive, flags, *more):
    """The exit status, and each result by its name."""
    command = ["-m", "everyrank", "gpu-check", *flags, "--out", archive, "--time-scale", 20, *more]
    command += [f"--flags={name}={words}" for name, words in flags.items()]
    env = simulator.environment(gpus=1)
    status, output = processes.python(*command, env=env, cwd=archive.parent, timeout=3600)
    print(output)
    assert archive.exists(), output
    report = json.loads(zipfile.Path(archive, "report.json").read_bytes())
    return status, {result["name"]: result for result in report["results"]}


def import_as_if_real(archive):
    """The import refuses simulated GPUs, so a copy under another name tries the rest of it."""
    records = archive.parent / "records"
    records.mkdir()
    with pytest.raises(BadInput, match="simulated GPUs"):
        importing.import_archives([archive], records)
    report = zipfile.Path(archive, "report.json").read_text().replace("Simulated", "Renamed")
    with zipfile.ZipFile(archive.with_name("renamed.zip"), "w") as renamed:
        renamed.writestr("report.json", report)
    importing.import_archives([archive.with_name("renamed.zip")], records)
    return records


def shown(records):
    """What the site would say of each program."""
    return {
        path.parent.name: evidence.from_record(
            catalog.find(path.parent.name), json.loads(path.read_bytes())
        )
        for path in records.glob("*/gpu-*.json")
    }


@pytest.mark.full
def test_it_goes_on_after_a_failure_and_shares_the_gpu_over_nccl(tmp_path):
    flags = {"ddp": f"--data {tmp_path / 'absent'}", "tensor_parallel": "--steps 1"}
    status, results = check(archive := tmp_path / "check.zip", flags)
    assert status == 1
    assert [result["status"] for result in results.values()] == ["failed", "passed"]
    with zipfile.ZipFile(archive) as saved:
        assert results["ddp"]["note"] in saved.read("logs/ddp.log").decode()
        everything = b"".join(map(saved.read, saved.namelist())).decode()
    for folder in (catalog.ROOT, sys.prefix, tempfile.gettempdir()):
        assert f"{folder}/" not in everything
    pages = shown(import_as_if_real(archive))
    assert list(pages) == ["tensor_parallel"]
    assert (pages["tensor_parallel"].platform, pages["tensor_parallel"].state) == ("GPU", "passed")
    assert "on 2 ranks over nccl" in pages["tensor_parallel"].full
    assert "shared one GPU" in pages["tensor_parallel"].full


@pytest.mark.full
@pytest.mark.parametrize("part", schedule.PARTS, ids=lambda part: part.name)
def test_a_whole_part_at_a_tiny_size(part, tmp_path):
    quick = {name: shlex.join(harness.lesson(name).quick) for name in harness.TESTED} | TINY
    quick["trl"] = f"--model {models.write(tmp_path / 'model', 'llama')} --steps 2"
    flags = {name: quick.get(name, "") for name in schedule.contents()[part]}
    status, results = check(archive := tmp_path / "check.zip", flags)
    faults = [r for r in results.values() if r["status"] not in ("passed", "CPU only")]
    assert (status, [(r["name"], r["note"]) for r in faults]) == (0, [])
    records = import_as_if_real(archive)
    if part is schedule.SPEED:
        assert "| tokens a second" in gpu_benchmarks.markdown(records, "mfu")
        assert gpu_benchmarks.markdown(records, "memory").count("| peak MB") == 4
        assert gpu_benchmarks.markdown(records, "trl").count("| ms a step") == 2
    else:
        passed = {name for name, result in results.items() if result["status"] == "passed"}
        assert {name: page.state for name, page in shown(records).items()} == dict.fromkeys(
            passed - {"doctor"}, "passed"
        )

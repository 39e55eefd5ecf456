"""Flags, devices, checks and run.json."""

import json
import math
from pathlib import Path

import pytest
import torch

import everyrank
from everyrank import max_difference, plots
from everyrank.launch import cuda_builds, devices
from tests import harness


def start(out, *flags, **options):
    argv = ["--device", "cpu", "--out", str(out), *flags]
    return everyrank.start("test", windows=True, argv=argv, **options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nproc", "3"], "It can use 1, 2, 4"),
        (["--nproc", "two"], "invalid int value"),
        (["--steps", "0"], "must be from 1"),
        (["--timeout", "nan"], "must be from 1"),
        (["--seed", "-1"], "must be from 0"),
        (["--device", "tpu"], "invalid choice"),
        (["--out", ""], "the path is empty"),
        (["--data", "x"], "unrecognized arguments"),
    ],
)
def test_bad_flags_are_refused(flags, message, tmp_path):
    with pytest.raises(everyrank.BadInput, match=message):
        start(tmp_path, *flags, world_sizes=everyrank.divisors(4), steps=5)


def test_an_out_that_is_a_file_is_refused_and_kept(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(everyrank.BadInput, match="--out"):
        start(tmp_path / "notes").launch(print)
    assert (tmp_path / "notes").read_text() == "mine"


def test_windows_is_pointed_to_wsl(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(everyrank.BadInput, match="WSL"):
        everyrank.start("test", argv=[])


def test_a_driver_refuses_torchrun(tmp_path, monkeypatch):
    for key in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(key, "1")
    for key in ("RANK", "LOCAL_RANK", "TORCHELASTIC_RUN_ID"):
        monkeypatch.setenv(key, "0")
    with pytest.raises(everyrank.BadInput, match="not with torchrun"):
        start(tmp_path, driver=True)


@pytest.mark.parametrize(
    ("gpu_per_rank", "gpus", "auto", "cuda_works"),
    [
        (False, 0, ("cpu", "gloo"), False),
        (False, 1, ("cuda", "gloo"), True),
        (False, 2, ("cuda", "nccl"), True),
        (True, 1, ("cpu", "gloo"), False),
        (True, 8, ("cuda", "nccl"), True),
    ],
)
def test_the_device_for_two_ranks(gpu_per_rank, gpus, auto, cuda_works, monkeypatch):
    monkeypatch.setattr(cuda_builds, "usable_gpus", lambda: (gpus, None))
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    chosen = devices.choose("any name", "auto", 2, gpu_per_rank)
    assert (chosen.device_type, chosen.backend) == auto
    assert devices.choose("any name", "cpu", 2, gpu_per_rank).device_type == "cpu"
    if cuda_works:
        assert devices.choose("any name", "cuda", 2, gpu_per_rank) == chosen
    else:
        with pytest.raises(everyrank.BadInput, match="--device cuda"):
            devices.choose("any name", "cuda", 2, gpu_per_rank)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_number_that_is_not_finite_never_passes_and_the_file_stays_json(value, tmp_path):
    run = start(tmp_path)
    run.metrics["loss"] = torch.tensor(value)
    for relation in ("at_most", "at_least", "equals"):
        run.check(relation, value, **{relation: 0})
    with pytest.raises(everyrank.CheckFailed):
        run.finish()
    record = harness.record(tmp_path)
    assert harness.failed_checks(record) == ["at_most", "at_least", "equals"]
    assert (record["status"], record["metrics"]) == ("failed", {"loss": None})


def test_a_later_check_of_the_same_name_hides_no_failure(tmp_path):
    run = start(tmp_path)
    for total in (3, 2):
        run.check("sum", total, equals=2)
    with pytest.raises(everyrank.CheckFailed, match="failed checks: sum"):
        run.finish()
    assert [check["passed"] for check in harness.record(tmp_path)["checks"]] == [False, True]


def test_a_run_without_checks_fails(tmp_path):
    with pytest.raises(everyrank.CheckFailed, match="made none"):
        start(tmp_path).finish()


def test_run_json_keeps_every_key_of_format_1(tmp_path):
    run = start(tmp_path)
    run.check("close", 0.5, at_most=1)
    run.finish()
    released = json.loads((Path(__file__).parent / "released" / "run-1.json").read_bytes())
    record = harness.record(tmp_path)
    assert record["format"] == 1
    assert record.keys() >= released.keys()
    assert record["checks"][0].keys() >= released["checks"][0].keys()


def test_max_difference():
    a, b = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 2.5])
    assert max_difference({"w": [a, a]}, {"w": [a, b]}) == 0.5
    unlike = [
        ({"w": a}, {"v": a}),
        ([a], [a, a]),
        (a, a[:1]),
        ([], []),
        ([a, a * math.nan], [a, a]),
    ]
    assert all(math.isnan(max_difference(*pair)) for pair in unlike)


def test_a_users_text_in_a_figure_stays_text(tmp_path):
    figure, axes = plots.subplots()
    axes.set_title(plots.plain(r"$5 \bad{ to $9 <script>"))
    start(tmp_path).show(figure, "title", "A title.")
    assert "<script>" not in (tmp_path / "title.svg").read_text(encoding="utf-8")

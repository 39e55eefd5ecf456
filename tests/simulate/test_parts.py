"""The parts of ``everyrank simulate`` that need no simulated GPU."""

import json

import pytest
import torch

from benchmarks.simulate import fit, published
from everyrank import BadInput, catalog
from everyrank.gpus.speed import TABLE
from everyrank.recipes import simulation
from everyrank.simulator.hollow import results
from everyrank.tools.simulate import cli, remedies


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ("--lr 1 --batch-size 8", ("--batch-size ", 8, 3)),
        ("config.py --batch_size=12", ("--batch_size=", 12, 1)),
        ("--micro-batch 4 --batch 512", ("--micro-batch ", 4, 1)),
        (
            "--per_device_train_batch_size 2 --per_device_eval_batch_size 8",
            ("--per_device_train_batch_size ", 2, 1),
        ),
        ("data.batch_size=16", ("data.batch_size=", 16, 0)),
        ("--global-batch-size 256 --num-batches 3 --batch-norm", None),
    ],
)
def test_the_flag_for_a_gpus_batch_is_found(flags, found):
    assert remedies.find_batch(flags.split()) == found


@pytest.mark.parametrize(
    ("kind", "reduction", "expected"),
    [
        ("all_reduce", "sum", [31, 62, 93, 124]),
        ("all_reduce", "avg", [7.75, 15.5, 23.25, 31]),
        ("all_reduce", "min", [1, 2, 3, 4]),
        ("reduce_scatter", "sum", [124]),
        ("all_to_all", "", [4, 40, 40, 40]),
        ("broadcast", "", [1, 2, 3, 4]),
        ("scatter", "", [4]),
    ],
)
def test_the_last_simulated_rank_stands_for_those_left_out(kind, reduction, expected):
    inputs = {0: torch.tensor([1, 2, 3, 4]), 3: torch.tensor([10, 20, 30, 40])}
    senders = results.stand_ins(range(4), list(inputs))
    assert results.received(kind, inputs, senders, 3, 0, reduction).tolist() == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("absent.py", "there is no file"),
        ("--gpu H900 SCRIPT", "is not one of"),
        ("--gpus 12 --gpus-per-node 8 SCRIPT", "do not fill nodes"),
        ("--trace SCRIPT SCRIPT", "is no trace that simulate wrote"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(flags, words):
    with pytest.raises(BadInput, match=words):
        cli.main([__file__ if word == "SCRIPT" else word for word in flags.split()])


def test_another_system_gets_one_line(monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(BadInput, match=r"\Asimulated GPUs need Linux.*\Z"):
        cli.main([__file__])


def test_the_stated_error_is_that_of_todays_constants_on_runs_that_were_not_fitted():
    saved = json.loads(fit.RESULTS.read_bytes())
    assert saved["constants"] == TABLE["fitted"] and fit.score(saved["runs"]) == TABLE["error"]
    assert all(run["fitted"] == (run["model"] in published.FITTED_MODELS) for run in saved["runs"])
    assert all(len(TABLE["fitted"][gpu]) <= 12 for gpu in TABLE["fitted"])
    assert TABLE["error"]["runs"] >= 40


def test_a_recipe_refuses_only_a_hang_or_too_little_memory():
    reports = json.loads((catalog.find("simulate").folder / "reports.json").read_bytes())
    by_verdict = {report["verdict"]: report for report in reports.values()}
    assert "Simulated: it starts" in simulation.describe(by_verdict["fits"])
    with pytest.raises(BadInput, match=r"Rank 0 calls all_reduce[\s\S]*--no-simulate"):
        simulation.describe(by_verdict["hangs"])
    with pytest.raises(BadInput, match="runs out of memory"):
        simulation.describe(by_verdict["out of memory"])
    assert "Not simulated" in simulation.describe(by_verdict["out of memory"] | {"compiled": True})
    failed = {"verdict": "fails", "rank": 0, "evidence": "Traceback\nKeyError: 'HF_TOKEN'"}
    assert simulation.describe(failed).endswith("rank 0 stops with KeyError: 'HF_TOKEN'")

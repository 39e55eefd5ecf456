import json

import pytest

from tests import harness
from tests.harness import Break, Lesson

LESSON = Lesson(
    world_sizes=(1,),
    driver=True,
    breaks=(
        # The first changes no script, so `make test` needs no simulator.
        Break(
            "the arithmetic is for another cluster",
            "held = 4 * parameters / GPUS\nsent = (",
            "held = 4 * parameters / 8\nsent = 2 * (",
            (
                "a rank holds its share of the weights",
                "it sends what FSDP needs",
                "no step is faster than its network",
            ),
        ),
        Break(
            "every rank all-reduces",
            "    if dist.get_rank() == 0:\n        dist",
            "    dist",
            ("the hang is found",),
        ),
        Break(
            "the GPUs are larger",
            'CLUSTER, "--batch-size 2")',
            'f"{CLUSTER} --memory 160", "--batch-size 2")',
            ("the larger batch is too large",),
        ),
    ),
)


def test_the_page_needs_no_simulator(tmp_path, capsys):
    page = harness.run("simulate", tmp_path)
    assert page.reports == page.SAVED and not (tmp_path / "train.py").exists()
    assert capsys.readouterr().out.count("# a saved report") == len(page.SAVED)


@pytest.mark.full
def test_the_saved_reports_are_what_the_simulator_says_today(tmp_path):
    """To renew them, run the lesson with --live, and copy reports.json from its --out."""
    page = harness.run("simulate", tmp_path, "--live")
    live = json.loads((tmp_path / "reports.json").read_bytes())
    assert live.keys() == page.SAVED.keys()
    for key, saved in page.SAVED.items():
        assert live[key]["verdict"] == saved["verdict"], key
        for name in ("peak_reserved_bytes", "seconds_per_step", "bytes_sent"):
            expected = saved[name] and pytest.approx(saved[name], rel=0.01)  # None without a step
            assert live[key][name] == expected, (key, name)


@pytest.mark.full
def test_gradients_in_bfloat16_send_a_quarter_less(tmp_path):
    page = harness.run("simulate", tmp_path)
    script = page.SCRIPT.replace("torch.float32", "torch.bfloat16")
    report = page.simulate(script, page.CLUSTER, "--batch-size 1")
    assert report["bytes_sent"] / page.fitting["bytes_sent"] == pytest.approx(0.75, abs=0.01)

import time

import pytest
import torch

import everyrank
from everyrank import max_difference
from tests import harness
from tests.harness import Break, Lesson

NAME = "rpc_ddp_tutorial"
TABLE, DENSE = "the table matches one process", "the dense layers match one process"
ACCURACY = "held-out accuracy above the majority class"
TURNS = "            update_in_turns(table_optimizer, context, rank)\n"
FULL_RATE = Break(
    "each trainer takes a whole step", "lr=TABLE_LR / TRAINERS", "lr=TABLE_LR", (TABLE,)
)
LESSON = Lesson(
    world_sizes=(4,),
    quick=("--steps", "2"),
    breaks=(
        FULL_RATE,
        Break("no DDP", "table.forward, ddp,", "table.forward, dense,", (DENSE,)),
        Break(
            "no turns, and one trainer is slow",
            TURNS,
            "            __import__('time').sleep(0.3 * rank)\n"
            "            table_optimizer.step(context)\n",
            (TABLE, DENSE),
        ),
        Break(
            "an ordinary optimizer for the dense layers",
            "    dense_optimizer.step(context)",
            "    torch.optim.SGD(dense.parameters(), lr=DENSE_LR).step()",
            (DENSE, "the dense layers moved"),
        ),
        Break("the table never steps", TURNS, "", (TABLE, "the table moved", ACCURACY), ()),
        Break(
            "the table on a trainer",
            '"server/cpu"',
            '"trainer0/cpu"',
            ("a trainer holds the dense weights only",),
        ),
    ),
)


def edited(monkeypatch, tmp_path, *edits, flags=()):
    """The page's definitions, with each ``(old, new)`` applied to its source."""
    text = harness.source(NAME)
    for old, new in edits:
        text = Break("", old, new, ()).apply(text)
    with monkeypatch.context() as patch:
        patch.setattr(harness, "source", lambda _: text)
        return harness.definitions(NAME, tmp_path, *flags)


def before_each_update(statement):
    old = "            optimizer.step(context)\n"
    return old, f"            {statement}\n{old}"


def table_after(page, steps):
    (model,), _ = page.run.launch(page.job, [(steps, torch.float64)])[-1]
    return model["table"]


@pytest.mark.full
def test_without_the_division_two_trainers_take_twice_the_step(monkeypatch, tmp_path):
    page = edited(monkeypatch, tmp_path, (FULL_RATE.old, FULL_RATE.new))
    step = page.one_process(1)[0].weight  # the table starts at zero
    assert step.abs().max() > 1e-3
    assert max_difference(table_after(page, 1), 2 * step) < 1e-12


@pytest.mark.full
def test_training_outlasts_the_rpc_timeout_and_a_slow_trainer_changes_nothing(
    monkeypatch, tmp_path
):
    # Ten steps take longer than the timeout, which leaves a busy machine time for the start.
    slow = before_each_update("__import__('time').sleep(rank)")
    page = edited(monkeypatch, tmp_path, slow, flags=("--timeout", 9))
    assert max_difference(table_after(page, 10), page.one_process(10)[0].weight) < 1e-12


@pytest.mark.full
def test_many_quick_steps_outlast_the_timeout_too_as_the_page_answers(tmp_path):
    no_limit = Break("", ", timeout=0)", ")", ())
    with pytest.raises(everyrank.RankFailure, match="RPC ran for more than set timeout"):
        harness.run(NAME, tmp_path, "--timeout", 3, "--steps", 10000, broken=no_limit)


@pytest.mark.full
def test_a_trainers_error_ends_the_run_at_once_and_names_it(monkeypatch, tmp_path):
    page = edited(monkeypatch, tmp_path, before_each_update("assert rank != 1, 'planted'"))
    began = time.monotonic()
    with pytest.raises(everyrank.RankFailure, match=r"(?s)name=trainer1.*planted"):
        table_after(page, 2)
    assert time.monotonic() - began < page.run.timeout.total_seconds() / 2


@pytest.mark.full
def test_a_step_after_the_context_fails_as_the_page_says(monkeypatch, tmp_path):
    page = edited(monkeypatch, tmp_path, (TURNS, TURNS[4:]))
    with pytest.raises(everyrank.RankFailure, match="Could not find autograd context with id"):
        table_after(page, 1)


@pytest.mark.full
def test_a_few_lines_of_your_own_and_one_step(tmp_path):
    for name, line in [("cats", "the cat purrs"), ("dogs", "a dog barks loudly")]:
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(4):
            (tmp_path / "data" / name / f"{number}.txt").write_text(f"{line} {number}\n")
    harness.run(NAME, tmp_path / "out", "--data", tmp_path / "data", "--steps", 1)
    assert ACCURACY not in [check["name"] for check in harness.record(tmp_path / "out")["checks"]]


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("seed", range(10))
def test_accuracy_holds_on_ten_seeds(seed, tmp_path):
    harness.run(NAME, tmp_path, "--seed", seed)
    metrics = harness.record(tmp_path)["metrics"]
    assert metrics["val_accuracy"] >= metrics["val_majority"] + 0.15

"""Ranks that torchrun starts: they agree on their flags, share the work, and end with it."""

import sys

import pytest

from everyrank import catalog
from tests import processes
from tests.trainers import runs

LM, FULL = "language_model", pytest.mark.full


def with_other_flags_on_rank_1(folder, name, flags, *shared):
    script = f'[ "$RANK" = 0 ] || set -- "$@" {flags}; exec "$@"'
    command = [sys.executable, catalog.find(name).main, "--device", "cpu", *shared]
    return processes.torchrun(folder, 2, "--no-python", "sh", "-c", script, "sh", *command)


@FULL
@pytest.mark.rotates(1)
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (LM, "--lr 0.5"),
        ("image_classifier", "--augment"),
        ("grpo_math", "--temperature 0.5"),
        ("ddp", "--seed 1"),
    ],
)
def test_nodes_with_different_flags_are_refused_by_the_flags_name(name, flags, tmp_path):
    status, output = with_other_flags_on_rank_1(tmp_path, name, flags, "--out", "out")
    assert status != 0
    assert f"the ranks disagree on {flags.split()[0]}: rank 0 has" in output
    assert not (tmp_path / "out").exists()


@FULL
@pytest.mark.parametrize(("text", "passes"), [("to be\n", True), ("not to\n", False)])
def test_paths_may_differ_if_they_hold_the_same(text, passes, tmp_path):
    (tmp_path / "a.txt").write_text("to be\n" * 99)
    (tmp_path / "b.txt").write_text(text * 99)
    shared = runs.flags_for(LM, "--steps", 2, "--out", "out", "--data", "a.txt")
    status, output = with_other_flags_on_rank_1(tmp_path, LM, "--data b.txt", *shared)
    assert (status == 0, "disagree on the tokenised data" not in output) == (passes, passes), output


@FULL
def test_ranks_end_when_torchrun_is_killed(tmp_path):
    trainer = runs.command(LM, tmp_path / "out", "--steps", 10**6)[1:]
    env = {**processes.ENV, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with processes.started(*processes.torchrun_command(tmp_path, 2, *trainer), env=env) as agent:
        runs.wait_until(lambda: runs.logged_steps(tmp_path / "out"), agent)
        family = processes.family(agent)
        agent.kill()
        left = processes.survivors(family)
    for process in left:
        process.kill()
    assert left == []

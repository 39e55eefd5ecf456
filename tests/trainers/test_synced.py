"""``--synced-out``: checkpoints that reach the next start late, in part, or not at all."""

import shutil

import pytest

import everyrank
from tests import processes
from tests.trainers import runs
from tests.trainers.runs import assert_identical, cut_back, saved_steps, train

pytestmark = pytest.mark.xdist_group("synced")
LM = "language_model"
SHORT = ("--steps", 9, "--checkpoint-every", 3, "--layers", 1)


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("synced")
    (folder / "text").write_text("to be or not to be\n" * 99)
    return (*SHORT, "--data", folder / "text", "--cache", folder / "cache", "--keep", 3)


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    return train(LM, tmp_path_factory.mktemp("unbroken"), *flags, "--synced-out")


def lose_a_shard(out, step):
    next(out.glob(f"checkpoints/step-{step}/shard-*")).unlink()


def test_a_checkpoint_and_a_log_that_did_not_arrive_lose_no_step(unbroken, flags, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 6)
    lose_a_shard(out, 6)
    (out / "checkpoints/step-6/shard-00009-of-a-larger-job.safetensors").touch()
    (out / "metrics.jsonl").unlink()
    assert_identical(train(LM, out, *flags, "--synced-out", "--keep", 2), unbroken)
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-6", "step-9"]
    assert not list(out.rglob("shard-00009-*"))


def test_a_first_checkpoint_that_did_not_arrive_means_a_new_start(unbroken, flags, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 3)
    lose_a_shard(out, 3)
    assert_identical(train(LM, out, *flags, "--synced-out"), unbroken)


def test_a_long_run_with_no_whole_checkpoint_does_not_start_again(unbroken, flags, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 6)
    lose_a_shard(out, 6)
    shutil.rmtree(out / "checkpoints/step-3")
    with pytest.raises(everyrank.BadInput, match="arrived whole before the older ones"):
        train(LM, out, *flags, "--synced-out")
    assert saved_steps(out) == [6]


def test_what_needs_a_shared_disk_is_refused(flags, tmp_path):
    with pytest.raises(everyrank.BadInput, match="--cache outside --out"):
        train(LM, tmp_path, "--synced-out", "--cache", tmp_path / "cache")
    with pytest.raises(everyrank.BadInput, match="needs --no-prove"):
        train(LM, tmp_path, *flags, "--synced-out", "--prove")


def test_someone_elses_checkpoint_is_not_taken_for_one_that_arrived_in_part(flags, tmp_path):
    theirs = tmp_path / "checkpoints/step-1/state.json"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("{}")
    with pytest.raises(everyrank.BadInput, match="step-1 exists"):
        train(LM, tmp_path, *flags, "--synced-out")
    assert theirs.exists()


@pytest.mark.full
def test_a_run_moves_between_a_shared_and_a_synced_folder(unbroken, flags, tmp_path):
    shared = train(LM, cut_back(unbroken, tmp_path / "shared", 3), *flags)
    assert_identical(shared, unbroken)
    synced = train(LM, cut_back(shared, tmp_path / "synced", 6), *flags, "--synced-out")
    assert_identical(synced, unbroken)


@pytest.mark.full
@pytest.mark.parametrize(
    ("disk", "more", "message"),
    [
        ("node$RANK", (), "rank 1 does not see rank 0's --out"),
        ("node$RANK", ("--synced-out",), "rank 1's --out holds other checkpoints than rank 0's"),
        ("node0", ("--synced-out",), "If the nodes share it, leave out --synced-out"),
    ],
    ids=["not shared", "not merged", "shared after all"],
)
def test_two_nodes_whose_disks_are_not_as_the_flags_say(
    disk, more, message, unbroken, flags, tmp_path
):
    out = cut_back(unbroken, tmp_path / "node0", 6)
    as_a_node = ("--no-python", "sh", "-c", f'LOCAL_RANK=0 exec "$@" --out {disk}', "sh")
    status, output = processes.torchrun(
        tmp_path, 2, *as_a_node, *runs.command(LM, out, *flags, *more)
    )
    assert status and message in output, output
    assert saved_steps(out) == [3, 6]

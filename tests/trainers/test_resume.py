"""Nothing is lost: resuming, damage, a full disk, a bad loss, and what is refused."""

import hashlib
import json
import os
import pickle
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import everyrank
from everyrank import catalog, max_difference
from everyrank.runtime.ownership import RECORD
from everyrank.training import resume
from tests import harness, processes
from tests.trainers import runs
from tests.trainers.runs import assert_identical, cut_back, saved_steps, train

LM = "language_model"
RELEASED = Path(__file__).parents[1] / "released"
pytestmark = pytest.mark.xdist_group("resume")
KEEPING_ALL = ("--steps", 9, "--checkpoint-every", 3, "--keep", 9)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(LM, tmp_path_factory.mktemp("unbroken"), *KEEPING_ALL)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        # With three ranks, the order of the all-reduce's additions shows in the last bit.
        ("image_classifier", ("--nproc", 3)),
        pytest.param(
            LM, ("--nproc", 3, "--optimizer", "adamw", "--micro-batch", 3), marks=pytest.mark.full
        ),
        pytest.param("image_classifier", ("--model", "squeezenet1_1"), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_the_second_resume_is_as_exact_as_the_first(name, flags, tmp_path):
    unbroken = train(name, tmp_path / "unbroken", *KEEPING_ALL, *flags)
    first = train(name, cut_back(unbroken, tmp_path / "first", 3), *KEEPING_ALL, *flags)
    second = train(name, cut_back(first, tmp_path / "second", 6), *KEEPING_ALL, *flags)
    assert_identical(first, unbroken)
    assert_identical(second, unbroken)


def test_the_fp16_scaler_is_restored(tmp_path):
    flags = (*KEEPING_ALL, "--precision", "fp16", "--batch", 2, "--context", 4, "--hidden-size", 8)
    (tmp_path / "text").write_text("to be or not to be\n" * 40)
    flags += ("--data", tmp_path / "text")
    unbroken = train(LM, tmp_path / "unbroken", *flags)
    resumed = train(LM, cut_back(unbroken, tmp_path / "resumed", 6), *flags)
    assert_identical(resumed, unbroken)
    states = [(out / "checkpoints/step-9/state.json").read_text() for out in (resumed, unbroken)]
    assert states[0] == states[1]
    assert json.loads(states[0])["scaler"]["_growth_tracker"] > 3


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize(
    "meshes",
    [
        [("--fsdp", 3, "--tp", 2), ("--nproc", 1)],
        [("--tp", 4), ("--dp", 2, "--fsdp", 2)],
    ],
    ids=str,
)
def test_a_run_resumes_on_other_meshes(meshes, unbroken, tmp_path):
    out = unbroken
    for step, mesh in zip((3, 6), meshes, strict=True):
        out = train(LM, cut_back(out, tmp_path / str(step), step), *KEEPING_ALL, *mesh)
        assert runs.curve(out) == pytest.approx(runs.curve(unbroken), abs=1e-4)
        assert max_difference(runs.weights(out), runs.weights(unbroken)) < 1e-3


def flip_a_byte(path, seed):
    data = bytearray(path.read_bytes())
    data[random.Random(seed).randrange(len(data))] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("file", ["shard-*", "state.json", "metrics.jsonl", "SHA256SUMS"])
def test_a_flipped_byte_in_any_file_is_found(file, unbroken, tmp_path):
    folder = shutil.copytree(unbroken / "checkpoints/step-6", tmp_path / "step-6")
    assert resume._hashes_match(folder, 0, 1)
    flip_a_byte(next(folder.glob(file)), seed=file)
    assert not resume._hashes_match(folder, 0, 1)


def test_ranks_hash_each_file_of_a_checkpoint_once_between_them(unbroken, tmp_path, monkeypatch):
    folder = shutil.copytree(unbroken / "checkpoints/step-6", tmp_path / "step-6")
    files = sorted(path for path in folder.iterdir() if path.name != "SHA256SUMS")
    sum_line, hashed = resume.sum_line, []
    monkeypatch.setattr(resume, "sum_line", lambda path: hashed.append(path) or sum_line(path))
    assert [resume._hashes_match(folder, rank, 3) for rank in range(3)] == [True] * 3
    assert sorted(hashed) == files
    files[1].write_bytes(files[1].read_bytes()[:-1])
    assert [resume._hashes_match(folder, rank, 3) for rank in range(3)] == [True, False, True]


def test_a_flipped_byte_falls_back_to_the_checkpoint_before(unbroken, tmp_path, capsys):
    out = cut_back(unbroken, tmp_path / "out", 6)
    flip_a_byte(next((out / "checkpoints/step-6").glob("shard-*")), seed=0)
    assert_identical(train(LM, out, *KEEPING_ALL), unbroken)
    output = capsys.readouterr().out
    assert "step 6 is damaged" in output
    assert "Resuming from the checkpoint of step 3" in output
    assert (out / "checkpoints/damaged-6").is_dir()


def snapshot(out):
    files = (path for path in out.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def refusal(out, *flags, name=LM):
    before = snapshot(out)
    with pytest.raises(everyrank.BadInput) as caught:
        train(name, out, *KEEPING_ALL, *flags)
    assert snapshot(out) == before
    return str(caught.value)


def test_a_run_with_no_whole_checkpoint_does_not_start_again_in_silence(unbroken, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 3)
    next((out / "checkpoints/step-3").glob("shard-*")).unlink()
    assert "every checkpoint" in refusal(out)


def test_a_finished_model_without_checkpoints_is_not_overwritten(unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoints"))
    assert "holds a finished model" in refusal(out)


@pytest.mark.rotates(2)
@pytest.mark.parametrize(
    ("file", "left"),
    [
        ("metrics.jsonl", 0.3),
        pytest.param("metrics.jsonl", None, marks=pytest.mark.full),
        pytest.param(RECORD, 0.5, marks=pytest.mark.full),
        pytest.param("config.json", 0.5, marks=pytest.mark.full),
        pytest.param("run.json", 0.5, marks=pytest.mark.full),
        pytest.param("checkpoints/step-6/metrics.jsonl", None, marks=pytest.mark.full),
    ],
)
def test_a_file_that_is_missing_or_cut_short_changes_nothing(file, left, unbroken, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 6)
    (path,) = out.glob(file)
    if left:
        os.truncate(path, int(path.stat().st_size * left))
    else:
        path.unlink()
    assert_identical(train(LM, out, *KEEPING_ALL), unbroken)
    assert (out / "config.json").read_bytes() == (unbroken / "config.json").read_bytes()


@pytest.mark.parametrize(
    ("name", "file"),
    [(LM, "config.json"), pytest.param("image_classifier", "model.json", marks=pytest.mark.full)],
)
def test_a_run_that_ends_in_its_last_evaluation_has_a_whole_export(name, file, tmp_path):
    def break_the_model(*_):
        """After the only step's checkpoint, the next forward pass is the evaluation's."""
        torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: 1 / 0)

    with harness.inside(catalog.find(name)):
        import main

        config = main.settings.parse(runs.flags_for(name, "--steps", "1", "--nproc", "1"))
        with pytest.raises(everyrank.RankFailure, match="ZeroDivisionError"):
            main.main(replace(config, out=tmp_path, device="cpu"), on_checkpoint=break_the_model)
    assert runs.weights(tmp_path) and json.loads((tmp_path / file).read_bytes())


@pytest.mark.parametrize("mesh", [(), pytest.param(("--fsdp", 2), marks=pytest.mark.full)], ids=str)
def test_tied_weights_are_saved_resumed_and_exported(mesh, tmp_path):
    old = "    model.to_empty(device=device)\n"
    new = "    model.lm_head.weight = model.embed_tokens.weight\n"
    if mesh:  # FSDP must see the tie, and keeps it
        old = "    on_mesh = config.fsdp * config.tp > 1\n"
    tied = harness.Break("", old, old + new, (), file="parallelize.py")

    def train_tied(out):
        shutil.rmtree(out / "broken", ignore_errors=True)
        harness.run(LM, out, *runs.flags_for(LM, *KEEPING_ALL, *mesh), broken=tied)
        return out

    first = train_tied(tmp_path / "first")
    assert_identical(train_tied(cut_back(first, tmp_path / "resumed", 6)), first)
    assert runs.weights(first)["lm_head.weight"].equal(runs.weights(first)["embed_tokens.weight"])


def test_another_model_or_other_data_is_refused_by_name(unbroken, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 6)
    (tmp_path / "other.txt").write_text("other words\n" * 99)
    assert "layers was 2 and is now 3" in refusal(out, "--layers", 3)
    assert "the tokenised data was" in refusal(out, "--data", tmp_path / "other.txt")
    assert "batch was 12 and is now 24" in refusal(out, "--batch", 24)
    assert "already past --steps 5" in refusal(out, "--steps", 5)
    assert "image_classifier did not write it" in refusal(out, name="image_classifier")
    (out / "run.json").unlink()
    shutil.rmtree(out / "logs")
    assert "program was language_model" in refusal(out, name="image_classifier")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--lr", 1e-5), "--lr was .* and is now 1e-05"),
        (("--weight-decay", 0.5, "--clip", 3), "--weight-decay was .*; --clip was"),
        (("--precision", "bf16"), "--precision was fp32"),
    ],
)
def test_a_finished_run_refuses_a_flag_that_would_have_no_effect(flags, message, unbroken):
    assert re.search(f"has taken all its 9 steps.*{message}", refusal(unbroken, *flags))


def test_fewer_steps_do_not_pass_off_a_checkpoint_as_a_finished_run(unbroken, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 6)
    assert "--steps was 9 and is now 6" in refusal(out, "--steps", 6)


def test_a_resume_takes_a_flag_only_if_steps_are_left_for_it(unbroken, tmp_path, capsys):
    out = cut_back(unbroken, tmp_path / "out", 6)
    train(LM, out, "--steps", 10, "--warmup", 2, "--lr", 1e-4, "--decay", 0)
    assert runs.curve(out, "lr") == runs.curve(unbroken, "lr")[:6] + [1e-4] * 4
    assert re.search("From step 7 on: .*--lr was", capsys.readouterr().out)
    longer = ("--steps", 12, "--lr", 1e-4, "--decay", 0)
    assert "--warmup was 2 and is now 5, which has no" in refusal(out, *longer, "--warmup", 5)


def released_flags(name):
    """Those that the run in ``tests/released`` was started with, under today's names."""
    flags = (RELEASED / name / "flags.txt").read_text().split()
    if name != LM:
        return flags
    renamed = {"--width": "--hidden-size", "--hidden": "--intermediate-size"}
    return [*(renamed.get(flag, flag) for flag in flags), "--data", RELEASED / LM / "text.txt"]


def test_a_checkpoint_with_no_settings_is_held_to_its_learning_rate(tmp_path):
    out = shutil.copytree(RELEASED / LM, tmp_path / "out")
    with pytest.raises(everyrank.BadInput, match="the last learning rate was"):
        harness.run(LM, out, *released_flags(LM), "--steps", 2, "--lr", 0.5)


def test_pruning_spares_what_the_trainer_did_not_write(unbroken, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 6)
    mine = ["step-3/converted.gguf", "step-1/weights.pt", "partial-results/a", "damaged-6/a"]
    for name in mine:
        (out / "checkpoints" / name).parent.mkdir(exist_ok=True)
        (out / "checkpoints" / name).write_text("mine")
    flip_a_byte(out / "checkpoints/step-6/state.json", seed=0)
    train(LM, out, "--steps", 9, "--checkpoint-every", 1)
    assert saved_steps(out) == [1, 3, 8, 9]
    assert [(out / "checkpoints" / name).read_text() for name in mine] == ["mine"] * 4


def reseal(folder):
    files = sorted(path for path in folder.iterdir() if path.name != "SHA256SUMS")
    lines = (f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in files)
    (folder / "SHA256SUMS").write_text("".join(lines))


def test_a_newer_format_is_refused_and_not_taken_for_damage(unbroken, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 6)
    path = out / "checkpoints/step-6/state.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 2}))
    reseal(path.parent)
    assert "has format 2" in refusal(out)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_pickle(unbroken, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 6)
    folder = out / "checkpoints/step-6"
    assert {path.suffix for path in folder.iterdir()} == {".safetensors", ".json", ".jsonl", ""}
    # The file that PyTorch's own checkpoint reader would unpickle.
    (folder / ".metadata").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    assert_identical(train(LM, out, *KEEPING_ALL), unbroken)
    torch.save({"weight": Touches(tmp_path / "ran")}, tmp_path / "weights.pth")
    with pytest.raises(everyrank.BadInput, match="more than tensors"):
        train("image_classifier", tmp_path / "images", "--weights", tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


def test_old_checkpoints_are_pruned_and_a_finished_run_can_go_on(unbroken, tmp_path):
    out = train(LM, cut_back(unbroken, tmp_path / "out", 9), "--steps", 14, "--checkpoint-every", 4)
    assert saved_steps(out) == [12, 14]
    assert runs.curve(out, "step") == list(range(1, 15))


@pytest.mark.parametrize("every", [1, 9])
def test_a_loss_that_is_not_finite_spares_the_last_good_checkpoint(every, unbroken, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 3)
    flags = ("--lr", 1e38, "--weight-decay", 10, "--warmup", 0, "--checkpoint-every", every)
    with pytest.raises(everyrank.Stopped, match=r"(nan|not finite) at step .* of step 3 is whole"):
        train(LM, out, "--steps", 9, *flags)
    assert saved_steps(out) == [3]
    assert_identical(train(LM, out, *KEEPING_ALL), unbroken)


def assert_stops_in_good_order(status, output, out):
    assert status == 1
    assert "The checkpoint of step 6 is whole" in output.splitlines()[-1]
    assert "Traceback" not in output
    assert {path.parent.name for path in out.glob("checkpoints/**/*") if path.is_file()} == {
        "step-3",
        "step-6",
    }


@pytest.mark.full
def test_a_save_that_fails_prunes_nothing(unbroken, tmp_path):
    out = cut_back(unbroken, tmp_path / "out", 6)
    limited = ["sh", "-c", 'ulimit -f 64 && exec "$@"', "sh"]  # no file may grow past 64 blocks
    flags = ("--steps", 9, "--checkpoint-every", 3)
    assert_stops_in_good_order(*processes.finished(*limited, *runs.command(LM, out, *flags)), out)
    assert_identical(train(LM, out, *flags), unbroken)


@pytest.mark.clusters
@pytest.mark.parametrize("spare", [40_000, pytest.param(8192, marks=pytest.mark.full)])
def test_a_disk_that_is_really_full(spare, unbroken, tmp_path):
    cut_back(unbroken, tmp_path / "before", 6)
    (tmp_path / "disk").mkdir()
    script = (
        "mount -t tmpfs -o size=8m none disk && cp -a before disk/out"
        f" && head -c {spare} /dev/zero > disk/spare && (cat /dev/zero > disk/filler 2>&-;"
        ' rm disk/spare; "$@"); status=$?; cp -a disk/out after; exit $status'
    )
    command = runs.command(LM, tmp_path / "disk/out", *KEEPING_ALL)
    alone = ["unshare", "--mount", "sh", "-c", script, "sh"]
    status, output = processes.finished(*alone, *command, cwd=tmp_path)
    assert_stops_in_good_order(status, output, tmp_path / "after")
    assert "No space left" in output
    assert_identical(train(LM, tmp_path / "after", *KEEPING_ALL), unbroken)


@pytest.mark.parametrize("name", [LM, "image_classifier"])
def test_a_released_checkpoint_still_resumes(name, tmp_path):
    """``tests/released/<name>`` holds format 1 at step 2, and the log of the whole run."""
    released = RELEASED / name
    out = shutil.copytree(released, tmp_path / "out")
    harness.run(name, out, *released_flags(name))
    assert runs.curve(out) == pytest.approx(runs.curve(released), abs=1e-4)
    assert runs.curve(out, "seconds")[:2] == runs.curve(released, "seconds")[:2]

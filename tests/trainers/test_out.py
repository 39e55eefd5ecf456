"""``--out`` of the language model, the classifier and GRPO: safe to publish, and safe to reuse."""

import io
import json
import shutil
from contextlib import redirect_stdout
from types import SimpleNamespace

import numpy as np
import pytest

from everyrank import BadInput, RankFailure
from everyrank.runtime.ownership import RECORD
from tests import harness
from tests.data.saving import picture, save
from tests.grpo.runs import QUICK
from tests.trainers import runs

pytestmark = pytest.mark.xdist_group("out")
MARK = "zebraquagga"
NOISY_REWARD = """
import subprocess
from points import POINTS

def score(question, completion, answer):
    print("asked:", question, "\\x1b[2J")
    if question.startswith("3 "):
        subprocess.run(["echo", "a child of the reward:", question])
    return len(set(completion)) * POINTS

def crash(question, completion, answer):
    return float(question)
"""


def language_model(folder):
    (folder / "a.txt").write_text(f"{MARK} " * 200)
    flags = ("--data", folder / "a.txt", "--steps", 30, "--prompt", MARK, "--sample", 40)
    return runs.flags_for("language_model", *flags, "--checkpoint-every", 15)


def image_classifier(folder):
    """The pixels of each image spell the mark, as the trainer decodes them."""
    pixels = np.resize(np.frombuffer(MARK.encode(), np.uint8), (8, 8, 3))
    for n in range(12):
        picture(folder / f"set/{'ab'[n % 2]}/{MARK}{n}.png", np.roll(pixels, n))
    save(folder / "other.csv", [{"id": f"{MARK}{n}", "label": "ab"[n // 6]} for n in range(12)])
    flags = ("--data", folder / "set", "--size", 8, "--steps", 2, "--checkpoint-every", 1)
    return runs.flags_for("image_classifier", *flags)


def grpo_math(folder):
    rows = [
        {"question": f"{n} {'1 ' * (n % 5)}{MARK} =", "other": f"{n} =", "answer": [str(n), "x"]}
        for n in range(40)
    ]
    (folder / "mine.py").write_text(NOISY_REWARD)
    (folder / "points.py").write_text("POINTS = 0.1")
    flags = ("--data", save(folder / "a.jsonl", rows), "--reward", f"{folder}/mine.py:score")
    flags += ("--instruction", f"{MARK}!", "--answer-list", "any", "--checkpoint-every", 1)
    return [*QUICK, *flags, "--no-prove"]


FLAGS_FOR = {flags.__name__: flags for flags in (language_model, image_classifier, grpo_math)}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Gives a trainer's finished run on marked data."""
    made = {}

    def run(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            flags = (*FLAGS_FOR[name](folder), "--nproc", 1)
            with redirect_stdout(io.StringIO()) as output:
                harness.run(name, out := folder / "out", *flags)
            printed = output.getvalue()
            made[name] = SimpleNamespace(folder=folder, out=out, flags=flags, printed=printed)
        return made[name]

    return run


def files_in(out):
    return [path for path in out.rglob("*") if path.is_file()]


def marked(out):
    return [path.name for path in files_in(out) if MARK.encode() in path.read_bytes()]


@pytest.mark.parametrize("name", FLAGS_FOR)
def test_it_holds_no_data_and_only_recorded_files_of_one_mode(name, finished):
    out, printed = finished(name).out, finished(name).printed
    assert marked(out) == []
    own = {*json.loads((out / RECORD).read_bytes())["files"], ".lock", RECORD, "checkpoints"}
    names = (path.relative_to(out) for path in out.rglob("*") if path != out / "logs")
    assert [n for n in names if not own & {str(n), *map(str, n.parents)}] == []
    assert len({path.stat().st_mode for path in files_in(out)}) == 1
    if name == "language_model":
        assert MARK in printed.partition("a sample:")[2]
    if name == "grpo_math":
        assert f"{MARK} = \\x1b[2J\n" in printed
        assert f"[rank 0] a child of the reward: 3 1 1 1 {MARK} =\n" in printed


def test_the_error_of_a_reward_reaches_the_terminal_alone(tmp_path, capsys):
    flags = (*grpo_math(tmp_path), "--reward", f"{tmp_path}/mine.py:crash", "--nproc", 1)
    with pytest.raises(RankFailure, match="crash raised ValueError"):
        harness.run("grpo_math", tmp_path / "out", *flags)
    assert "could not convert string to float" in capsys.readouterr().out
    assert marked(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("name", "file", "flags"),
    [
        ("language_model", "config.json", ()),
        ("language_model", "tensorboard/events", ("--tensorboard",)),
        ("image_classifier", "model.json", ()),
        ("image_classifier", "confusion.csv", ()),
        ("grpo_math", "config.json", ()),
    ],
)
def test_a_first_run_that_would_replace_a_users_file_is_refused(name, file, flags, tmp_path):
    mine = tmp_path / "out" / file
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(BadInput, match=f"{file.split('/')[0]} exists, and {name} did not write it"):
        harness.run(name, tmp_path / "out", *FLAGS_FOR[name](tmp_path), *flags)
    assert {path.name for path in files_in(tmp_path / "out")} == {mine.name, ".lock"}
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("grpo_math", ("--max-prompt", 6), "the problems within --max-prompt was 36 "),
        ("grpo_math", ("--instruction", "1"), "--instruction was"),
        ("grpo_math", ("--columns", "question=other"), "the data was"),
        ("grpo_math", ("--answer-list", "all"), "the data was"),
        ("grpo_math", ("--reward", "{}/mine.py:crash"), "no effect: --reward was"),
        ("grpo_math", ("--kl", 0.5), "no effect: --kl was 0.001"),
        ("image_classifier", ("--labels", "{}/other.csv"), "the data was"),
        ("image_classifier", ("--label-smoothing", 0.1), "no effect: --label-smoothing"),
        ("language_model", ("--val-data", "{}/b.txt"), "the tokenised data was"),
        ("language_model", ("--weight-decay", 0.5), "no effect: --weight-decay"),
    ],
    ids=str,
)
def test_a_finished_run_refuses_a_flag_that_it_did_not_train_with(name, flags, message, finished):
    run = finished(name)
    (run.folder / "b.txt").write_text("Other text.")
    with pytest.raises(BadInput, match=message):
        harness.run(name, run.out, *run.flags, *(str(f).format(run.folder) for f in flags))


def test_a_file_that_the_reward_imports_is_part_of_it(finished, tmp_path):
    run = finished("grpo_math")
    shutil.copy(run.folder / "mine.py", tmp_path)
    (tmp_path / "points.py").write_text("POINTS = 0.2")
    with pytest.raises(BadInput, match="no effect: --reward was"):
        harness.run("grpo_math", run.out, *run.flags, "--reward", f"{tmp_path}/mine.py:score")


@pytest.mark.parametrize(
    ("name", "flags", "effect"),
    [
        ("language_model", ("--prompt", "Hello", "--sample", 3), "a sample:\nHello"),
        pytest.param(
            "grpo_math",
            ("--pass-k", 2, "--nproc", 2, "--placement", "split"),
            "pass@2",
            marks=pytest.mark.full,
        ),
    ],
    ids=lambda value: value if value in FLAGS_FOR else "",
)
def test_a_finished_run_takes_flags_that_act_after_its_last_step(
    name, flags, effect, finished, tmp_path, capsys
):
    run = finished(name)
    harness.run(name, shutil.copytree(run.out, tmp_path / "out"), *run.flags, *flags)
    assert effect in capsys.readouterr().out


def test_a_run_resumes_with_its_own_starting_weights_or_without_their_file(finished, tmp_path):
    run, name = finished("image_classifier"), "image_classifier"
    first, other = tmp_path / "first.safetensors", tmp_path / "out/model.safetensors"
    shutil.copy(run.out / "model.safetensors", first)
    harness.run(name, tmp_path / "out", *run.flags, "--weights", first)
    first.unlink()
    for weights in (other, tmp_path / "missing.pth"):
        with pytest.raises(BadInput, match="--weights was a file with the hash"):
            harness.run(name, tmp_path / "out", *run.flags, "--weights", weights, "--steps", 3)
    harness.run(name, tmp_path / "out", *run.flags, "--weights", first, "--steps", 3)
    assert runs.curve(tmp_path / "out", "step") == [1, 2, 3]

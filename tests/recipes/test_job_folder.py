"""What each recipe writes in ``--out``, and what it leaves alone there."""

import re

import pytest

from everyrank import BadInput, catalog
from everyrank.tools import cli
from tests import harness, processes
from tests.recipes.scripts import NANO_FLAGS, PRIVATE, TOKEN, files_with, like_nanogpt, project
from tests.recipes.test_workloads import RECIPES, shipped


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps_of(job):
    """The commands under each title of ``JOB.md``."""
    parts = re.split(r"^## (?:\d+\. )?(.*)\n", (job / "JOB.md").read_text("utf-8"), flags=re.M)
    steps = zip(parts[1::2], parts[2::2], strict=True)
    return {title: re.findall(r"^    (.*)", text, re.M) for title, text in steps}


@pytest.mark.parametrize("name", RECIPES)
def test_a_project_like_nanogpt_is_shipped_without_its_token_and_its_data(
    name, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    script, out = like_nanogpt(tmp_path / "it's $(mine)"), tmp_path / "out"
    harness.run(name, out, "--script", script, *NANO_FLAGS)
    package = {f"src/small_gpt/{file}" for file in ("__init__.py", "model.py", "sizes.yaml")}
    own = {"train.py", "configurator.py", "config/small.yaml", "alphabet.txt"}
    assert shipped(out) == own | package
    assert files_with(TOKEN, out) + files_with(PRIVATE, out) == []
    assert TOKEN not in capsys.readouterr().out

    steps = steps_of(next(out.rglob("JOB.md")).parent)
    titles = list(steps)
    order = [titles.index(t) for t in ("Copy what the code reads", "Submit", "Fetch the result")]
    assert order == sorted(order)
    commands = [
        line for title in titles[: titles.index("What is shipped")] for line in steps[title]
    ]
    assert processes.finished("bash", "-nc", "\n".join(commands)) == (0, "")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *(("slurm", file) for file in ("job.sbatch", "JOB.md", "program/notes.txt", "run.json")),
        ("slurm", "rehearsals/direct/notes.txt"),
        *(("hyperpod_slinky", file) for file in ("values.yaml", "Dockerfile", "program/a.txt")),
        *(("kuberay", file) for file in ("train.py", "Dockerfile", "storage.yaml", "program/a")),
        *(("sagemaker", file) for file in ("job/job.json", "job/submit.py", "job/source/a.txt")),
    ],
)
def test_a_first_run_that_would_replace_a_file_is_refused_by_name(name, file, tmp_path):
    out = tmp_path / "out"
    project(out, {file: "mine"})
    is_of_a_trainer = name == "hyperpod_slinky" or file.startswith("rehearsals")
    flags = [] if is_of_a_trainer else ["--script", project(tmp_path, {"train.py": ""})]
    named = re.sub(r"(program|source)/.*", r"\1", file)
    with pytest.raises(BadInput, match=re.escape(f"{out / named} exists")):
        harness.run(name, out, *flags)
    assert contents(out) == {out / file: b"mine"}


@pytest.mark.parametrize("name", RECIPES)
def test_a_second_run_replaces_its_own_files_and_no_other(name, tmp_path):
    script, out = project(tmp_path, {"t.py": "import old", "old.py": ""}), tmp_path / "out"
    harness.run(name, out, "--script", script)
    (program,) = out.rglob("program")
    notes, result = project(out, {"notes.txt": "mine"}), project(program, {"out/ckpt.pt": "mine"})
    script.write_text("import new")
    project(tmp_path, {"new.py": ""})
    if name in ("kuberay", "sagemaker"):  # their whole folder goes into an image, or to S3
        before = contents(out)
        with pytest.raises(BadInput, match=r"ckpt\.pt is not one of the job's files"):
            harness.run(name, out, "--script", script)
        assert contents(out) == before
        result = result.rename(out / "ckpt.pt")
    harness.run(name, out, "--script", script)
    assert shipped(out) - {"out/ckpt.pt"} == {"t.py", "new.py"}
    assert notes.read_text() == result.read_text() == "mine"


@pytest.mark.full
def test_a_second_rehearsal_starts_afresh_and_keeps_the_readers_file(tmp_path):
    harness.run("slurm", tmp_path)
    notes = project(tmp_path, {"rehearsals/direct/notes.txt": "mine"})
    harness.run("slurm", tmp_path, "--", "--batch", 32, "--lr", 0.01)
    assert "Resuming" not in notes.with_name("output.txt").read_text()
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--env", f"HF_TOKEN={TOKEN}"), "Give --secret HF_TOKEN"),
        (("--env", TOKEN), "must be NAME=VALUE"),
        (("--env", "A=a\nb"), "line break"),
        (("--env", "RANK=0"), "the launcher sets RANK"),
        (("--secret", f"HF_TOKEN={TOKEN}"), "name alone"),
        (("--secret", "hf_AbCdEf0123456789"), "name alone"),
        (("--secret", "A", "--env", "A=1"), "not to both"),
        (("--secret", "HF_TOKEN", "--include", "my_tokens.py"), r"is in .*my_tokens\.py"),
        (("--secret", "HF_TOKEN", "--", "--token", TOKEN), "is in the flags"),
        (("--secret", "HF_TOKEN", "--env", f"A={TOKEN}"), "is in the flags"),
    ],
    ids=range(10),
)
def test_a_secret_that_would_be_written_is_refused_and_not_repeated(
    flags, message, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    script = project(tmp_path, {"t.py": "", "my_tokens.py": f"# {TOKEN}"})
    with pytest.raises(BadInput, match=message) as refusal:
        harness.run("slurm", tmp_path / "out", "--script", script, *flags)
    assert "0123456789" not in str(refusal.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("file", ["requirements.txt", "private.txt"])
def test_a_secret_in_any_file_of_requirements_is_refused(file, tmp_path, monkeypatch):
    monkeypatch.setenv("INDEX_TOKEN", TOKEN)
    files = {"t.py": "", "requirements.txt": "-r private.txt"}
    script = project(tmp_path, files | {file: f"--index-url https://{TOKEN}@example.org/simple"})
    with pytest.raises(BadInput, match=r"INDEX_TOKEN is in .*requirements\.txt"):
        harness.run("slurm", tmp_path / "out", "--script", script, "--secret", "INDEX_TOKEN")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["hyperpod_slinky", "kuberay", "sagemaker"])
def test_a_configs_path_on_this_machine_is_refused_for_a_cloud(name, tmp_path):
    script = project(tmp_path, {"t.py": "", "c/a.yaml": ""})
    with pytest.raises(BadInput, match=r"so give c/a\.yaml"):
        harness.run(name, tmp_path / "out", "--script", script, "--", "-c", tmp_path / "c/a.yaml")


@pytest.mark.parametrize("name", ["slurm", "sagemaker"])
def test_a_copy_of_a_trainer_gets_the_file_that_its_flag_names(name, tmp_path):
    cli.copy(catalog.find("grpo_math"), copy := tmp_path / "copy")
    project(copy, {"mine.py": "def score(completion, problem):\n    return 0.0\n"})
    flags = ("--trainer", copy, "--", "--batch", 32, "--reward", "mine.py:score")
    harness.write_job(name, tmp_path / "out", *flags)
    assert {"mine.py", "grader.py", "vllm_engine.py"} < shipped(tmp_path / "out")

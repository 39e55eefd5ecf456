import json
import random
import shlex
import tempfile
import tomllib

import pytest

import everyrank
from everyrank import catalog
from tests import harness
from tests.harness import Break, Lesson
from tests.recipes.scripts import project
from tests.recipes.test_slurm import NAMED, TEMPLATE, WEIGHTS

NAME = "sagemaker"
ARRIVES = "every flag arrives as it was given"
LESSON = Lesson(
    world_sizes=(2,),
    driver=True,
    breaks=(
        Break(
            "the host count taken for the world size",
            "world_size = flags.hosts * per_host",
            "world_size = flags.hosts",
            ("the job starts the ranks that were planned for",),
        ),
        Break(
            "text stays encoded", "{unquote(text)}", "{text}", (ARRIVES,), file="hyperparameters.py"
        ),
        Break(
            "false read as true",
            '"false": "--no-{}"',
            '"false": "--{}"',
            (ARRIVES, WEIGHTS),
            ("--trainer", "image_classifier", "--", "--no-augment"),
            file="hyperparameters.py",
        ),
        Break(
            "the entry script shipped in place of yours",
            'files[f"source/{name}"] = HERE / name',
            'files["source/program/main.py"] = HERE / name',
            (NAMED,),
            flags=("--script", TEMPLATE),
        ),
    ),
)
FOLDER = catalog.find(NAME).folder
P4D = ("--instance-type", "ml.p4d.24xlarge")
AWKWARD = [
    "a b",
    "it's",
    '"a"',
    "$(echo a)",
    "`a`",
    "a\nb\r",
    "1e3",
    "true",
    "--n",
    "%41",
    "",
    "é\\",
]


@pytest.fixture
def script(tmp_path):
    (tmp_path / "mine.py").write_text("print('mine takes --backend')\n")
    return tmp_path / "mine.py"


def written(out):
    return json.loads((out / "job/job.json").read_bytes())


def test_the_default_job_has_our_trainer_and_the_encoding_on_the_page(tmp_path):
    harness.write_job(NAME, tmp_path)
    assert written(tmp_path)["hyperparameters"]["prompt"] == "It%27s%20%245"
    assert (tmp_path / "job/source/program/main.py").read_text() == harness.source("language_model")


def test_the_requirements_are_the_packages_own_without_torch():
    project = tomllib.loads((catalog.ROOT / "pyproject.toml").read_text())["project"]
    wanted = [line for line in project["dependencies"] if not line.startswith("torch")]
    assert (FOLDER / "requirements.txt").read_text().splitlines()[1:] == wanted


def test_any_text_comes_back_as_it_was_and_means_nothing_to_a_shell():
    codec, draw = harness.sibling(NAME, "hyperparameters"), random.Random(0)
    for text in [*AWKWARD, *("".join(draw.choices(AWKWARD, k=4)) for _ in range(200))]:
        values = codec.from_flags([f"--prompt={text}"])
        assert codec.to_flags(values) == [f"--prompt={text}"]
        assert shlex.join(values["prompt"].replace("~", "").split()) == values["prompt"]


def test_switches_travel_as_true_and_false_and_the_last_counts():
    codec = harness.sibling(NAME, "hyperparameters")
    values = codec.from_flags(["--amp", "--compile", "--lr", "-1e-3", "--no-compile"])
    assert values == {"amp": "true", "compile": "false", "lr": "%2D1e-3"}
    assert codec.to_flags(values) == ["--amp", "--no-compile", "--lr=-1e-3"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--", "--batch", 6), "multiple of --dp × --fsdp, which is 8"),
        (("--", "--dp", 2), "is not the 8 ranks"),
        (("--trainer", "image_classifier", "--", "--batch", 6), "multiple of the 8 ranks"),
        (("--instance-type", "ml.g5.13xlarge"), "nearest are .*ml.g5.12xlarge"),
        (("--instance-type", "g5.12xlarge"), "nearest are ml.g5.12xlarge"),
        (("--per-host", 8), "has GPUs for 4"),
        (("--torch", "2.4.1"), "one of 2.11"),
        (("--backend", "smddp"), "not on ml.g5.12xlarge"),
        (("--backend", "smddp", "--instance-type", "ml.p3dn.24xlarge"), "not on ml.p3dn"),
        (("--backend", "smddp", *P4D, "--torch", "2.14"), "for torch 2.4.1, not 2.14"),
        (("--backend", "smddp", *P4D), "the trainers need 2.11"),
        (("--script", "missing.py"), "not a file"),
        (("--s3", "my-bucket"), "must be s3://"),
        (("--s3", "s3://my-bucket/a\nb"), "in one line"),
        (("--role", "arn:aws:iam::111122223333:role/$(a)"), "is not like arn"),
        (("--channel", "my-data=s3://my-bucket"), "NAME of lower-case"),
        (("--channel", "code=s3://my-bucket"), "not code"),
        (("--channel", "a=s3://my-bucket/1", "--channel", "a=s3://my-bucket/2"), "of its own"),
        *(
            (("--s3", "s3://my-bucket", "--name", "books", "--channel", f"a={uri}"), "read as data")
            for uri in ("s3://my-bucket", "s3://my-bucket/book", "s3://my-bucket/books/")
        ),
        (("--channel", "program=s3://my-bucket/a"), "not code, sm_drivers or program"),
        (("--env", "A=" + "a" * 513), "512 characters"),
        (("--hours", 673), "from 0.1 to 672"),
        (("--", "--data=/home/me/text"), "--channel train="),
        (("--", "--out", "/opt/ml/model"), "the recipe sets"),
        (("--", "--preset", "gpu", "--fsdp", 4, "--micro-batch", 64), "one A10G has room"),
        (("--", "--prove"), "hosts share"),
        (("--", "--tokenizer", FOLDER), "on this machine only"),
        (("--", "--compile", "true"), "unrecognized arguments: true"),
        (("--", "--prompt", "a\nb"), "line break"),
        (("--", "--prompt", " " * 900), "2,500 characters"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_cannot_work_is_refused_before_anything_is_written(flags, message, tmp_path):
    with pytest.raises(everyrank.BadInput, match=message):
        harness.run(NAME, tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_a_script_gets_smddp_within_its_limits_and_nccl_by_default(script, tmp_path):
    harness.run(NAME, tmp_path, "--script", script, *P4D, "--backend", "SMDDP", "--", "--amp")
    job = written(tmp_path)
    assert job["image"]["version"] == "2.4.1"
    codec = harness.sibling(NAME, "hyperparameters")
    assert codec.to_script(job["hyperparameters"]) == ("mine.py", ["--amp"])
    assert job["hyperparameters"]["backend"] == "smddp"
    assert job["torchrun"] == {"process_count_per_node": 8}
    names = {path.name for path in (tmp_path / "job/source").iterdir()}
    assert names == {"entry.py", "host_files.py", "hyperparameters.py", "program"}  # no torch 2.11
    harness.run(NAME, tmp_path, "--script", script, *P4D, "--on-demand")
    job = written(tmp_path)
    assert job["image"]["version"] == "2.14"
    assert codec.to_script(job["hyperparameters"])[1] == []
    assert job["stopping_condition"] == {"max_runtime_in_seconds": 7200}


@pytest.mark.parametrize(
    "uri", ["s3://my-b", "s3://my-bucket/book/", "s3://my-bucket/books/output"]
)
def test_a_channel_may_lie_beside_the_job_or_hold_an_earlier_result(uri, script, tmp_path):
    place = ("--s3", "s3://my-bucket", "--name", "books")
    harness.run(NAME, tmp_path, "--script", script, *place, "--channel", f"weights={uri}")
    assert written(tmp_path)["channels"] == {"weights": uri}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"hyperparameters": {"prompt": "it\'s"}}', "prompt has an apostrophe"),
        ('{"hyperparameters": {"a": "1",}}', "cannot read .*line 1 column"),
    ],
)
def test_an_edited_job_that_cannot_work_is_not_submitted(content, message, tmp_path):
    (tmp_path / "job.json").write_text(content, encoding="utf-8-sig")
    with pytest.raises(SystemExit, match=message):
        harness.sibling(NAME, "submit").read_job(tmp_path / "job.json")


@pytest.mark.parametrize("name", ["e", "n", "log"])
def test_a_hyperparameter_that_torchrun_would_stop_at_is_refused(name):
    with pytest.raises(everyrank.BadInput, match=f"torchrun would take --{name} for"):
        harness.sibling(NAME, "limits").pass_torchrun([name])


@pytest.mark.parametrize("words", [["--betas", "0.9", "0.95"], ["--a;b", "1"], ["positional"]])
def test_a_trainer_s_flags_that_are_no_hyperparameters_are_refused(words):
    with pytest.raises(ValueError, match="is not a --flag"):
        harness.sibling(NAME, "hyperparameters").from_flags(words)


def test_a_script_s_words_travel_whatever_their_form(tmp_path):
    words = ["positional", "--betas", "0.9", "0.95", "--n", "1", "-x", "it's $(a)"]
    harness.run(NAME, tmp_path, "--script", TEMPLATE, "--", *words)
    values = written(tmp_path)["hyperparameters"]
    assert harness.sibling(NAME, "hyperparameters").to_script(values) == ("main.py", words)


def test_a_host_saves_what_its_script_wrote_once_its_last_rank_has_ended(tmp_path, monkeypatch):
    host_files = harness.sibling(NAME, "host_files")
    monkeypatch.setenv("SM_MODEL_DIR", str(model := tmp_path / "model"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for host, ranks in (("algo-1", (3, 2)), ("algo-2", (0, 1))):
        code = project(tmp_path / host / "code", {"train.py": ""}).parent
        channel = project(tmp_path / host / "channel", {"corpus.txt": ""}).parent
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / host))
        monkeypatch.setenv("SM_CURRENT_HOST", host)
        monkeypatch.setenv("SM_CHANNEL_PROGRAM", str(channel))
        for rank in ranks:
            assert host_files.set_up(code) == channel
            assert (channel / "train.py").exists()
            project(channel, {f"out/{rank}.pt": "", "data/tokens.bin": ""})
        for rank in ranks:
            assert (channel / f"out/{ranks[0]}.pt").exists()
            monkeypatch.setenv("RANK", str(rank))
            host_files.save_results({"program": channel})
    saved = {path.relative_to(model).as_posix() for path in model.rglob("*.*")}
    assert saved == {
        *(f"program/out/{rank}.pt" for rank in (0, 1)),
        *(f"algo-1/program/out/{rank}.pt" for rank in (2, 3)),
    }

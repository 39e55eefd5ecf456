import dataclasses
import random

import pytest

from everyrank import BadInput, catalog, recipes
from everyrank.recipes import slurm
from tests import harness
from tests.harness import Break, Lesson

RANKS, FLAGS = "ranks that the script starts", "the trainer gets your flags unchanged"
WEIGHTS, NAMED = "weights match a direct run", "the job runs the code that was named"
TEMPLATE = str(catalog.find("torchrun_template").main)
LESSON = Lesson(
    breaks=(
        Break(
            "the script drops the trainer's flags",
            'run "$own" "${arguments[@]}"',
            'run "$own"',
            (FLAGS, WEIGHTS),
            file=harness.JOB_SCRIPT,
        ),
        Break(
            "a flag with a space falls apart",
            'run "$own" "${arguments[@]}"',
            'run "$own" ${arguments[@]}',
            (FLAGS,),
            flags=("--", "--batch", "32", "--prompt", "a --prompt b"),
            file=harness.JOB_SCRIPT,
        ),
        Break(
            "one rank on each node",
            '--nproc-per-node "$ranks"',
            "--nproc-per-node 1",
            (RANKS,),
            file=harness.JOB_SCRIPT,
        ),
        Break(
            "a head address that is loopback",
            "$(hostname)",
            "$(hostname -i)",
            ("the nodes meet at the first one's name",),
            file=harness.JOB_SCRIPT,
        ),
        Break(
            "a node rank that the first node fills in for all",
            "--rdzv-backend c10d",
            '--node-rank "$SLURM_NODEID"',
            ("the nodes number themselves",),
            file=harness.JOB_SCRIPT,
        ),
        Break(
            "our trainer in place of the script",
            "if [[ $script ]]; then",
            "if own=language_model && false; then",
            (NAMED,),
            flags=("--script", TEMPLATE),
            file=harness.JOB_SCRIPT,
        ),
    ),
    world_sizes=(2,),
    driver=True,
)
AWKWARD = "a b'c\"d $(touch planted) `touch planted` %j #x ;é"


def write(out, *flags, name="slurm"):
    """Returns the job script."""
    return harness.write_job(name, out, *flags).script


def test_the_template_is_the_default_job(tmp_path):
    assert write(tmp_path).read_text() == slurm.TEMPLATE.read_text()


def test_the_doctor_goes_first_with_the_trainers_ranks_and_device(tmp_path):
    doctor, trainer = slurm.read_back(write(tmp_path, "--nodes", 2, "--name", "books"))
    checked = ["doctor", "--device", "cuda", "--shared", "/shared/books"]
    assert doctor.torchrun.training_script_args == checked
    assert doctor.ranks == trainer.ranks == 16
    assert trainer.arguments[-4:] == ["--device", "cuda", "--out", "/shared/books"]


def test_without_gpus_a_node_runs_one_rank_on_its_cpus(tmp_path):
    script = write(tmp_path, "--gpus-per-node", 0)
    launch = slurm.read_back(script)[-1]
    assert (launch.ranks, launch.arguments[-3]) == (4, "cpu")
    assert "--gpus" not in script.read_text()


def test_any_text_reaches_the_trainer_as_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chance = random.Random(0)
    pieces = [*" '\"\\$`;&|<>(){}[]*?!#%~=,:-é", "$(touch planted)", "--x", "out=", "#SBATCH "]
    job = slurm.SlurmJob(
        "a", 1, 1, 1, 60, 60, "", "", recipes.installed_trainer("language_model"), []
    )
    for _ in range(40):
        python, out, *words = ("".join(chance.choices(pieces, k=12)) for _ in range(12))
        job = dataclasses.replace(job, python=python, out=f"/{out}", arguments=words)
        (tmp_path / "job.sbatch").write_text(slurm.render(job), encoding="utf-8")
        launch = slurm.read_back(tmp_path / "job.sbatch")[-1]
        assert launch.python == python
        assert launch.arguments == [*words, "--device", "cuda", "--out", f"/{out}"]
    assert [path.name for path in tmp_path.iterdir()] == ["job.sbatch"]


@pytest.mark.parametrize(
    ("image", "words"),
    [
        ("host#team/a:1", ["--container-image=host#team/a:1", "--container-mounts=/s:/s"]),
        ("/s/my image.sif", ["apptainer", "exec", "--nv", "--bind", "/s", "/s/my image.sif"]),
    ],
)
def test_a_container_stands_between_srun_and_torchrun(image, words, tmp_path):
    for launch in slurm.read_back(write(tmp_path, "--container", image, "--shared", "/s")):
        assert launch.srun[2 : launch.srun.index("bash")] == words


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(((flag, "/a\n#SBATCH -N9"), "line break") for flag in ("--shared", "--python")),
        (("--", "--prompt", "a\nb"), "line break"),
        (("--shared", "data"), "full path"),
        (("--python", "~/venv/bin/python"), "begin with"),
        (("--nodes", 3), "multiple of"),
        (("--", "--fsdp", 5), "is not the 32 ranks"),
        (("--", "--stepz", 5), "unrecognized"),
        (("--", "--out", "/a"), "the recipe sets"),
        (("--env", "logs=1"), "a variable logs of its own"),
        (("--", "--batch", 32, "--data", "examples"), "Give its full path on the cluster"),
        (("--minutes", 6), "no time to train"),
        (("--cpus-per-node", 4), "as many CPUs"),
        (("--gpus-per-node", 0, "--", "--device", "cuda"), "asks for no GPU"),
        (("--container", "a", "--shared", "/a,b"), "cannot be mounted"),
        (("--container", "a.sif"), "full path"),
        (
            ("--container", "a", "--", "--batch", 32, "--data", "/shared/../home"),
            "would not see it",
        ),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_and_nothing_is_written(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(catalog.ROOT)
    with pytest.raises(BadInput, match=message):
        write(tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_the_folder_of_the_results_is_refused_for_the_jobs_files(tmp_path):
    with pytest.raises(BadInput, match="Keep them apart"):
        write(tmp_path / "books", "--shared", tmp_path, "--name", "books")


def test_a_folder_that_slurm_would_expand_is_refused(tmp_path):
    with pytest.raises(BadInput, match="Slurm would replace"):
        write(tmp_path / "100%j")


def test_a_task_for_each_gpu_is_refused(tmp_path):
    script = write(tmp_path)
    script.write_text(script.read_text().replace("--ntasks-per-node=1", "--ntasks-per-node=8"))
    with pytest.raises(BadInput, match="ask for one task on each node"):
        slurm.read_back(script)


def test_the_template_is_read_as_windows_saves_it_and_never_overwritten(tmp_path, monkeypatch):
    clean = write(tmp_path / "clean").read_bytes()
    monkeypatch.setattr(slurm, "TEMPLATE", tmp_path / "job.sbatch")
    slurm.TEMPLATE.write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"))
    assert write(tmp_path / "out").read_bytes() == clean
    with pytest.raises(BadInput, match=r"job\.sbatch exists"):
        write(tmp_path)

import fcntl
import re
import shlex
import subprocess
from functools import partial

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from everyrank import BadInput, catalog, recipes
from everyrank.training.cache import cached
from tests import harness
from tests.harness import Break, Lesson
from tests.recipes.scripts import project
from tests.recipes.test_slurm import NAMED, TEMPLATE

NAME = "kuberay"
FOLDER = catalog.find(NAME).folder
LESSON = Lesson(
    world_sizes=(2,),
    driver=True,
    breaks=(
        Break(
            "the trainer's flags are left out",
            '"--", *arguments]',
            '"--"]',
            ("the trainer gets the flags that you gave", "weights match a direct run"),
            file="manifests.py",
        ),
        Break(
            "every job writes to one folder",
            '{flags.mount}/{flags.name}"]',
            '{flags.mount}/out"]',
            ("the trainer gets the flags that you gave",),
            file="manifests.py",
        ),
        Break(
            "the default trainer in place of the script",
            "*entrypoint.workload_flags(workload), ",
            "",
            (NAMED,),
            flags=("--script", TEMPLATE),
            file="manifests.py",
        ),
    ),
)
DEFAULT = ["--steps", "1000", "--checkpoint-every", "250", "--augment"]
AWKWARD = 'my "new" pet\'s $(HOME) $$ $HOME `date` #1; é'
GPU = "nvidia.com/gpu"


def rayjob(*flags, arguments=DEFAULT):
    manifests = harness.sibling(NAME, "manifests")
    asked = manifests.parser().parse_args(list(map(str, flags)))
    return manifests.rayjob(asked, recipes.named_workload(asked), arguments)


def refuse_mistakes(job):
    harness.sibling(NAME, "check").refuse_mistakes(job, FOLDER)


def workers(job):
    return job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]


def pod(job):
    return workers(job)["template"]["spec"]


def limits(job):
    return pod(job)["containers"][0]["resources"]["limits"]


def extend_entrypoint(job, text):
    job["spec"]["entrypoint"] += text


#: Edits that Kubernetes accepts in a RayJob, each with our refusal.
MISTAKES = {
    "a bad submissionMode": (
        lambda job: job["spec"].update(submissionMode="K8sJob"),
        "submissionMode is 'K8sJob'",
    ),
    "min above max": (lambda job: workers(job).update(minReplicas=5), "above its maxReplicas 4"),
    "no entrypoint": (lambda job: job["spec"].pop("entrypoint"), "lacks the field 'entrypoint'"),
    "half a GPU": (lambda job: limits(job).update({GPU: "500m"}), "has 500m as its limit"),
    "no GPU": (lambda job: limits(job).pop(GPU), f"has 0 as its limit of {GPU}"),
    "no toleration": (lambda job: pod(job).pop("tolerations"), "does not tolerate"),
    "too few pods": (lambda job: workers(job).update(maxReplicas=1), "never have more than 1"),
    "no autoscaler": (
        lambda job: job["spec"]["rayClusterSpec"].pop("enableInTreeAutoscaling"),
        "never have more than 0",
    ),
    "no token": (lambda job: job["spec"]["rayClusterSpec"].pop("authOptions"), "without a token"),
    "a pod's own disk": (
        lambda job: pod(job).update(volumes=[{"name": "shared", "emptyDir": {}}]),
        "must mount one volume claim",
    ),
    "another claim": (
        lambda job: pod(job)["volumes"][0].update(persistentVolumeClaim={"claimName": "other"}),
        "must mount one volume claim",
    ),
    "a variable": (lambda job: extend_entrypoint(job, " --data '/shared/$(X)'"), "would act on"),
    "two commands": (lambda job: extend_entrypoint(job, "; date"), "would act on"),
    "two lines": (lambda job: extend_entrypoint(job, "\n--lr 0.1"), "would act on"),
    "an open quote": (lambda job: extend_entrypoint(job, " --data 'a"), "not a whole command"),
    "a misspelt flag": (lambda job: extend_entrypoint(job, " --step 9"), "unrecognized"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_a_manifest_is_named(mistake):
    job, (edit, message) = rayjob(), MISTAKES[mistake]
    refuse_mistakes(job)
    edit(job)
    with pytest.raises(BadInput, match=re.escape(message)):
        refuse_mistakes(job)


def test_the_file_on_the_page_is_what_the_defaults_write():
    assert rayjob() == yaml.safe_load(harness.source(NAME, "rayjob.yaml"))


def test_on_kind_the_pods_are_small_and_ask_for_no_gpu():
    job = rayjob("--platform", "kind")
    refuse_mistakes(job)
    (head,) = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert head["resources"]["limits"] == {"cpu": 1, "memory": "4Gi"}
    assert limits(job) == {"cpu": 1, "memory": "2Gi"}
    assert head["image"] == pod(job)["containers"][0]["image"] == "everyrank-ray:cpu"
    assert "--device cpu" in job["spec"]["entrypoint"]
    assert GPU not in yaml.safe_dump(job)


def test_a_count_in_quotes_is_named():
    job = rayjob()
    workers(job)["maxReplicas"] = "4"
    with pytest.raises(BadInput, match="whole numbers, without quotes"):
        refuse_mistakes(job)


def test_what_kubernetes_or_torchvision_fills_in_is_no_mistake():
    job = rayjob(arguments=["--preset", "finetune", "--weights", "IMAGENET1K_V1"])
    del workers(job)["minReplicas"], job["spec"]["submissionMode"]
    refuse_mistakes(job)


def test_the_image_has_the_files_that_are_written_for_it():
    manifests, dockerfile = harness.sibling(NAME, "manifests"), harness.source(NAME, "Dockerfile")
    assert f"COPY {' '.join(manifests.IN_THE_IMAGE)} ./" in dockerfile
    assert f"WORKDIR {manifests.WORKDIR}\n" in dockerfile


def locked(file):
    """Whether this process got the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def test_a_restart_drops_its_own_job_s_locks_and_no_other(tmp_path):
    cache = tmp_path / "cache"
    cached(cache, [], None, 1, [b"a"])
    paths = [tmp_path / ".lock", *cache.glob("*.lock")]
    others = project(cache, {"mine.lock": "", "mine.json": '{"file": "a"}', "uv.lock": ""})
    take_over = partial(harness.sibling(NAME, "locks").take_over, tmp_path, cache)
    take_over("an earlier job")
    take_over("ours")
    with paths[0].open("a") as folder, paths[1].open("a") as data:
        assert locked(folder) and locked(data)
        for job_id, free in (("theirs", False), ("theirs", False), ("ours", True)):
            take_over(job_id)
            for path in paths:
                with path.open("a") as file:
                    assert locked(file) == free
    assert others.exists() and (cache / "uv.lock").exists()


def test_the_copy_on_the_volume_replaces_an_earlier_jobs_code_and_no_other_file(tmp_path):
    volume, out = harness.sibling(NAME, "volume"), tmp_path / "shared/mine"
    for image, files in (("1", ["train.py", "old.py"]), ("2", ["train.py"]), ("3", ["notes.txt"])):
        project(tmp_path / image / "program", dict.fromkeys(files, image))
    volume.copy_program(tmp_path / "1", out)
    folder = project(volume.program_folder(out), {"notes.txt": "mine"}).parent
    volume.copy_program(tmp_path / "2", out)
    with pytest.raises(BadInput, match=r"notes\.txt exists"):
        volume.copy_program(tmp_path / "3", out)
    left = {path.name: path.read_text() for path in folder.glob("[!.]*")}
    assert left == {"train.py": "2", "notes.txt": "mine"}


def test_a_variable_stays_text_and_a_secret_is_a_reference():
    job = rayjob("--name", "a", "--env", "A=$(B)", "--env", "HF_HOME=/b", "--secret", "HF_TOKEN")
    variables = {found.pop("name"): found for found in pod(job)["containers"][0]["env"]}
    assert (variables["A"], variables["HF_HOME"]) == ({"value": "$$(B)"}, {"value": "/b"})
    reference = {"secretKeyRef": {"name": "a-secrets", "key": "HF_TOKEN"}}
    assert variables["HF_TOKEN"] == {"valueFrom": reference}


@pytest.mark.parametrize(
    "image",
    [
        "111122223333.dkr.ecr.us-west-2.amazonaws.com/everyrank-ray:1",
        "us-central1-docker.pkg.dev/my-project/everyrank/ray:1",
        "localhost:5000/ray@sha256:" + "0" * 64,
    ],
)
def test_the_registries_names_are_accepted(image):
    assert pod(rayjob("--image", image))["containers"][0]["image"] == image


def test_an_image_with_older_code_is_refused(tmp_path):
    harness.write_job(NAME, tmp_path, "--script", TEMPLATE)
    check = harness.sibling(NAME, "check")
    check.check_file(tmp_path / "rayjob.yaml")
    (tmp_path / "program/main.py").write_text("pass")
    with pytest.raises(BadInput, match="holds other code than this job was written for"):
        check.check_file(tmp_path / "rayjob.yaml")


def test_the_flags_size_the_pods():
    job = rayjob("--workers", 8, "--gpus-per-node", 4, "--max-nodes", 2, "--hours", 2)
    refuse_mistakes(job)
    assert limits(job) == {"cpu": 24, "memory": "96Gi", GPU: 4}
    assert (workers(job)["maxReplicas"], job["spec"]["activeDeadlineSeconds"]) == (2, 7200)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 6", "needs 6 GPUs, and its worker pods can never have more than 4"),
        ("--workers 3 --platform kind --max-nodes 2", "needs 3 CPUs"),
        ("--workers 5 --max-nodes 5", "multiple of the 5 ranks"),
        ("--gpus-per-node 0.5", "invalid int value"),
        ("--platform kind --gpus-per-node 1", "has no GPUs"),
        ("--platform eks", "needs --efs"),
        ("--image 'a b'", "is not like REGISTRY"),
        ("--mount shared", "full path"),
        ("--mount '/a\nb'", "line break"),
        ("--mount /", "a folder of its own"),
        ("--mount /home", "would hide /home/ray"),
        ("--mount /a:b", "no colon"),
        ("-- --model resnet18 --weights /home/me/start.pth", "start.pth is on no volume"),
        ("-- --data '/shared/a\nb'", "line break"),
        ("-- --data /home/me/photos", "is on no volume"),
        ("-- --data /shared", "inside --data"),
        ("-- --device=cpu", "sets the trainer's --device"),
        ("-- --out /shared/x", "sets the trainer's --out"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(flags, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        harness.run(NAME, tmp_path / "out", *shlex.split(flags))
    assert not (tmp_path / "out").exists()


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.text(" '\"\\$()`#;*~!{}aé", max_size=12))
@example(AWKWARD)
def test_any_word_passes_kubernetes_and_bash_unchanged(word):
    entrypoint = harness.sibling(NAME, "entrypoint")
    words = ["--workers", "2", "--device", "cpu", "--out", "/o", "--", "--data", word]
    line = entrypoint.join(words)
    assert not re.search(r"\$[$(]", line)  # all that Kubernetes expands
    seen = subprocess.check_output(["bash", "-c", rf"printf '%s\n' {line}"], encoding="utf-8")
    assert seen.splitlines() == ["python", "train.py", *words]
    assert entrypoint.read(line).arguments[:2] == ["--data", word]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows_is_read(encoding, tmp_path):
    text = harness.source(NAME, "files.yaml") + "---\n" + harness.source(NAME, "rayjob.yaml")
    file, check = tmp_path / "job.yaml", harness.sibling(NAME, "check")
    file.write_text(text.replace("maxReplicas: 4", "maxReplicas: 1"), encoding, newline="\r\n")
    with pytest.raises(BadInput, match="never have more than 1"):
        check.check_file(file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no object with"),
        ("a: [", "cannot read"),
        ("kind: RayJob\nspec:", "empty or of the wrong type"),
        pytest.param("#" * 300_000, "too large", id="large"),
    ],
)
def test_a_file_that_is_no_rayjob_is_refused(text, message, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(BadInput, match=message):
        harness.sibling(NAME, "check").check_file(tmp_path / "job.yaml")


@pytest.mark.full
def test_the_page_passes_with_awkward_paths(tmp_path):
    data = f"/{AWKWARD}/photos"
    page = harness.run(NAME, tmp_path, "--mount", f"/{AWKWARD}", "--", "--data", data)
    assert page.job.arguments[:2] == ["--data", data]
    copied = re.search(r"COPY (.*\.py) ", (tmp_path / "Dockerfile").read_text())[1].split()
    assert all((tmp_path / name).exists() for name in copied)

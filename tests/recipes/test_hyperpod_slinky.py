import base64
import functools
import re

import pytest
import yaml

from everyrank import BadInput, catalog
from everyrank.recipes import slurm
from everyrank.tools import cli
from tests import processes
from tests.harness import Break, Lesson
from tests.recipes import test_slurm
from tests.recipes.test_slurm import AWKWARD, FLAGS, NAMED, TEMPLATE, WEIGHTS

GPUS, TOLD = "the pods have a GPU for each rank", "Slurm is told of each pod's GPUs"
SHARED = "the job saves to a disk that all pods share"
LESSON = Lesson(
    breaks=(
        Break(
            "half a GPU",
            "nvidia.com/gpu: 1",
            "nvidia.com/gpu: 500m",
            (GPUS, TOLD),
            file="values.yaml",
        ),
        Break("a pod that sees no GPU", "limits:", "limit:", (GPUS,), file="values.yaml"),
        Break("Slurm sees no GPU", "Gres: [", "Features: [", (TOLD,), file="values.yaml"),
        Break(
            "a disk for each pod",
            "persistentVolumeClaim: {claimName: fsx}}\n        - {name: shm",
            "emptyDir: {}}\n        - {name: shm",
            (SHARED,),
            file="values.yaml",
        ),
        Break(
            "a claim for one node", "ReadWriteMany", "ReadWriteOnce", (SHARED,), file="storage.yaml"
        ),
        Break(
            "the script gets the model's flags without yours",
            "    arguments=arguments,\n",
            "    arguments=shlex.split(MODEL),\n",
            (FLAGS, WEIGHTS),
            flags=("--", "--lr", "0.01"),
        ),
        Break(
            "our trainer in place of the script",
            "workload=workload,",
            "workload=language_model,",
            (NAMED,),
            flags=("--script", TEMPLATE),
        ),
    ),
    world_sizes=(2,),
    driver=True,
)
write = functools.partial(test_slurm.write, name="hyperpod_slinky")
_BLOB = b"\0\0\0\x0bssh-ed25519\0\0\0\x20" + bytes(range(32))
KEY = f"ssh-ed25519 {base64.b64encode(_BLOB).decode()}"


def written(out, name="values.yaml"):
    return list(yaml.safe_load_all((out / name).read_bytes()))


def test_the_flags_reach_the_files_as_text(tmp_path):
    shared = "/" + AWKWARD.replace("%", "") + " {{ .Release }} [a] &b *c"
    ids = ("--subnet", "subnet-00000001", "--security-group", "sg-00000002")
    script = write(tmp_path, "--nodes", 8, "--shared", shared, "--image", "host:5000/a:010", *ids)
    (values,) = written(tmp_path)
    nodes, login = values["nodesets"]["gpu"], values["loginsets"]["main"]
    assert nodes["replicas"] == 8
    assert nodes["slurmd"]["image"] == {"repository": "host:5000/a", "tag": "010"}
    for container in (nodes["slurmd"], login["login"]):
        assert container["volumeMounts"][0]["mountPath"] == shared
    lustre = written(tmp_path, "storage.yaml")[0]["parameters"]
    assert (lustre["subnetId"], lustre["securityGroupIds"]) == ids[1::2]
    launch = slurm.read_back(script)[-1]
    assert (launch.ranks, launch.arguments[-1]) == (8, f"{shared}/everyrank")


def test_the_login_is_public_only_for_the_addresses_that_you_name(tmp_path):
    def service(*flags):
        write(tmp_path, *flags)
        found = written(tmp_path)[0]["loginsets"]["main"]["service"]
        scheme = list(found["metadata"]["annotations"].values())[-1]
        return scheme, found["spec"].get("loadBalancerSourceRanges")

    assert service() == ("internal", None)
    assert service("--allow", "203.0.113.7") == ("internet-facing", ["203.0.113.7/32"])


def test_a_true_7b_is_refused_on_four_gpus_and_accepted_where_the_page_says(tmp_path, capsys):
    llama = "--vocabulary 32000 --hidden-size 4096 --layers 32 --heads 32 --kv-heads 32"
    llama += " --intermediate-size 11008"
    llama = ("--", *llama.split(), "--context", 4096, "--micro-batch", 1)
    write(tmp_path)
    enough = int(re.search(r"Llama 2 7B on (\d+):.* fits", capsys.readouterr().out)[1])
    assert enough > 6_738_415_616 * 16 / (22_888 * 2**20) > 4
    write(tmp_path, "--nodes", enough, *llama, "--batch", enough)
    for too_few in (4, enough - 1):
        with pytest.raises(BadInput, match="one A10G has room"):
            write(tmp_path, "--nodes", too_few, *llama, "--batch", too_few)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--shared", "/a\nb"), "line break"),
        (("--shared", "/100%j"), "Slurm would replace"),
        (("--image", "a b:1"), "REGISTRY/NAME:TAG"),
        (("--image", "host:5000/a"), "REGISTRY/NAME:TAG"),
        (("--subnet", "sg-00000001"), "is not like subnet-"),
        (("--allow", "10.0.0.1/8"), "host bits"),
        (("--nodes", 1), "one A10G has room"),
        (("--", "--data", "/home/me/corpus"), "outside /fsx"),
        (("--", "--batch", 6), "multiple of"),
        (("--chart", "/no/such/chart"), "cannot read"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(flags, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        write(tmp_path, *flags)
    assert not (tmp_path / "rehearsals").exists()


@pytest.mark.parametrize(
    ("content", "refusal"),
    [
        (f"{KEY} me@laptop\n".encode(), None),
        (f"\ufeff# mine\r\n\r\n  {KEY}\tme $(a) \r\n".encode(), None),
        (KEY.encode("utf-16"), "not UTF-8"),
        (KEY[:-4].encode(), "line 1 .* not a whole public key"),
        (b"-----BEGIN OPENSSH PRIVATE KEY-----\nsecret\n", "is a private key"),
        (b"\n", "holds no key"),
        (b" " * 2**17, "over 64 KiB"),
    ],
    ids=range(7),
)
def test_a_public_key_as_people_save_it(content, refusal, tmp_path):
    (file := tmp_path / "key.pub").write_bytes(content)
    if refusal:
        with pytest.raises(BadInput, match=refusal):
            write(tmp_path, "--ssh-key", file)
    else:
        write(tmp_path, "--ssh-key", file)
        assert written(tmp_path)[0]["loginsets"]["main"]["rootSshAuthorizedKeys"] == KEY


@pytest.mark.full
def test_a_copy_runs_in_another_folder(tmp_path):
    cli.copy(catalog.find("hyperpod_slinky"), tmp_path / "my copy")
    status, output = processes.python("my copy/main.py", "--out", "out", cwd=tmp_path)
    assert status == 0, output
    assert (tmp_path / "out/job.sbatch").exists()

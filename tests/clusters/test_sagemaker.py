"""The recipe through the real SDK: to moto, against the API's model, and on stand-in hosts."""

import io
import json
import os
import re
import runpy
import signal
import socket
import sys
import tarfile
import textwrap
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
import torch

from everyrank import max_difference
from tests import harness, processes, records
from tests.clusters import sagemaker_hosts as stand_in
from tests.clusters import shell
from tests.recipes import scripts
from tests.recipes.scripts import local_weights, script_with_siblings
from tests.recipes.test_job_folder import steps_of
from tests.recipes.test_pages import between, shell_lines
from tests.trainers import runs

# The SDK takes many seconds to import.
pytestmark = [pytest.mark.clusters, pytest.mark.xdist_group("sagemaker")]
NAME, BUCKET = "sagemaker", "everyrank-test"
ODD = """it's "a" $(echo b) `c` ${local_rank}"""
AS_ON_THE_PAGE = ("--s3", f"s3://{BUCKET}", "--name", "mine", "--instance-type", "ml.c5.xlarge")
P4D = ("--instance-type", "ml.p4d.24xlarge")


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """Before boto3 or the SDK is imported: no account, no metadata probe and no telemetry."""
    folder = tmp_path_factory.mktemp("aws")
    opt_out = {"SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}}}
    (folder / "sdk.yaml").write_text(json.dumps({"SchemaVersion": "1.0", **opt_out}))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "SAGEMAKER_"))]:
            patch.delenv(name)
        for name, value in {
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), folder / "none"),
            **{f"SAGEMAKER_{w}_CONFIG_OVERRIDE": folder / "sdk.yaml" for w in ("USER", "ADMIN")},
            "AWS_DEFAULT_REGION": "us-west-2",
            "AWS_EC2_METADATA_DISABLED": "true",
            "SAGEMAKER_VALIDATE_ROLE": "false",
        }.items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture
def aws(offline):
    import boto3
    from moto import mock_aws

    with mock_aws():
        session = boto3.Session()
        where = {"LocationConstraint": session.region_name}
        session.client("s3").create_bucket(Bucket=BUCKET, CreateBucketConfiguration=where)
        yield session


def write(out, *flags):
    harness.write_job(NAME, out, "--s3", f"s3://{BUCKET}/{ODD}", *flags)
    return out / "job"


def script_job(folder, *flags, code="pass"):
    (folder / "mine.py").write_text(code)
    return write(folder / "out", "--script", folder / "mine.py", *flags)


def edit(job, section, **changes):
    content = json.loads((job / "job.json").read_bytes())
    content[section] |= changes
    (job / "job.json").write_text(json.dumps(content))


def submit(job):
    """Run the written submit.py, with no way to the network. Returns the request that it made."""
    from botocore.client import BaseClient

    real = BaseClient._make_api_call
    with (
        mock.patch.object(BaseClient, "_make_api_call", autospec=True, side_effect=real) as calls,
        mock.patch.object(socket, "getaddrinfo", side_effect=OSError) as lookups,
        mock.patch.object(socket.socket, "connect", side_effect=OSError) as connections,
        mock.patch.object(sys, "argv", ["submit.py"]),
    ):
        runpy.run_path(str(job / "submit.py"), run_name="__main__")
    assert lookups.call_args_list + connections.call_args_list == []
    (request,) = (c.args[2] for c in calls.call_args_list if c.args[1] == "CreateTrainingJob")
    return request


def faults(value, shape, path="request"):
    """All that the API's model forbids. boto3 itself checks no enum, pattern or maximum."""
    rules, size = shape.metadata, len(value) if hasattr(value, "__len__") else value
    found = [f"{path} lacks {name}" for name in rules.get("required", []) if name not in value]
    if (
        not rules.get("min", size) <= size <= rules.get("max", size)
        or value not in rules.get("enum", [value])
        or ("pattern" in rules and not re.fullmatch(rules["pattern"], value))
    ):
        found.append(f"{path} is {value!r}")
    if shape.type_name == "structure":
        parts = [(value[name], shape.members[name], name) for name in value]
    elif shape.type_name == "map":
        parts = [(key, shape.key, "key") for key in value]
        parts += [(value[key], shape.value, key) for key in value]
    else:
        parts = [(part, shape.member, "[]") for part in value] if shape.type_name == "list" else []
    return found + [f for part, of, name in parts for f in faults(part, of, f"{path}.{name}")]


def api_faults(aws, request):
    model = aws.client("sagemaker").meta.service_model
    return faults(request, model.operation_model("CreateTrainingJob").input_shape)


def versions():
    return {name: version(name) for name in ("sagemaker-train", "botocore", "moto")}


def test_the_request_suits_moto_and_the_model_of_the_api(aws, tmp_path):
    request = submit(write(tmp_path, "--channel", f"train=s3://{BUCKET}/text/"))
    assert api_faults(aws, request) == []
    job = aws.client("sagemaker").describe_training_job(TrainingJobName=request["TrainingJobName"])
    assert job["ResourceConfig"]["InstanceCount"] == 2
    assert job["EnableManagedSpotTraining"]
    assert job["CheckpointConfig"] == {
        "S3Uri": f"s3://{BUCKET}/{ODD}/everyrank/checkpoints/",
        "LocalPath": "/opt/ml/checkpoints",
    }
    limits = job["StoppingCondition"]
    assert limits["MaxWaitTimeInSeconds"] > limits["MaxRuntimeInSeconds"] == 7200
    image = job["AlgorithmSpecification"]["TrainingImage"]
    assert image.endswith(".us-west-2.amazonaws.com/pytorch:2.14-cu133-amzn2023-sagemaker")
    channels = [channel["ChannelName"] for channel in job["InputDataConfig"]]
    assert channels == ["train", "code", "sm_drivers"]
    # The stand-in hosts have the package installed, and would not miss it.
    code = job["InputDataConfig"][1]["DataSource"]["S3DataSource"]["S3Uri"]
    sent = stand_in.download(aws.client("s3"), code)
    assert sent == stand_in.files_in(tmp_path / "job/source")
    assert {"everyrank/doctor/probe.py", "everyrank/data/images.py"} < sent.keys()
    assert [b["Name"] for b in aws.client("s3").list_buckets()["Buckets"]] == [BUCKET]
    summary = (
        f"The SDK submitted a spot job for 2 × {job['ResourceConfig']['InstanceType']} to moto, "
        "and the request met every rule of the API's model."
    )
    records.save(NAME, "SageMaker, request", summary, versions=versions(), validated_only=True)


def test_an_instance_type_that_only_moto_accepts_is_caught_and_refused(aws, tmp_path):
    request = submit(job := script_job(tmp_path))
    request["ResourceConfig"]["InstanceType"] = "ml.g5.13xlarge"
    aws.client("sagemaker").create_training_job(**{**request, "TrainingJobName": "accepted"})
    assert api_faults(aws, request) == ["request.ResourceConfig.InstanceType is 'ml.g5.13xlarge'"]
    edit(job, "compute", instance_type="ml.g5.13xlarge")
    with pytest.raises(SystemExit, match="no training instance type"):
        submit(job)


def test_the_table_has_only_real_types_with_their_real_gpus_and_real_images(aws):
    from moto.ec2.models.instance_types import INSTANCE_TYPES
    from sagemaker.core import image_uris

    limits = harness.sibling(NAME, "limits")
    real = aws.client("sagemaker").meta.service_model.shape_for("TrainingInstanceType").enum
    assert set(limits.GPUS) - set(real) == set()
    for name, count in limits.GPUS.items():
        gpus = INSTANCE_TYPES[name.removeprefix("ml.")].get("GpuInfo", {"Gpus": []})["Gpus"]
        assert sum(gpu["Count"] for gpu in gpus) == count, name
        for gpu in gpus:  # ECC and the driver take some of the data sheet's memory
            gigabytes = gpu["MemoryInfo"]["SizeInMiB"] * 2**20 / 1e9
            assert limits.gpu_of(name)[1] == pytest.approx(gigabytes, rel=0.08), name
    for release in limits.TORCH_VERSIONS:
        uri = image_uris.retrieve("pytorch-amzn2023", "us-west-2", release, None, "ml.g5.xlarge")
        assert f"/pytorch:{release}-cu13" in uri


def test_a_missing_bucket_and_a_second_writer_of_the_checkpoints_are_refused(aws, tmp_path):
    from moto.sagemaker.models import sagemaker_backends

    with pytest.raises(SystemExit, match=r"\(404\) when calling the HeadBucket operation"):
        submit(script_job(tmp_path, "--s3", "s3://misspelt"))
    name = submit(job := script_job(tmp_path, "--on-demand"))["TrainingJobName"]
    running = sagemaker_backends["123456789012"]["us-west-2"].training_jobs[name]
    running.training_job_status = "InProgress"  # moto's jobs end at once
    with pytest.raises(SystemExit, match=f"{name} still writes to"):
        submit(job)
    submit(script_job(tmp_path, "--name", "every"))


def test_a_role_or_a_region_that_the_sdk_refuses_is_one_message(aws, tmp_path, monkeypatch):
    from botocore.client import BaseClient

    real = BaseClient._make_api_call

    def with_a_bare_role(client, operation, request):
        if operation != "SimulatePrincipalPolicy":  # which moto lacks
            return real(client, operation, request)
        denied = {"EvalDecision": "implicitDeny"}
        actions = request["ActionNames"]
        return {"EvaluationResults": [{"EvalActionName": name, **denied} for name in actions]}

    job = script_job(tmp_path, "--backend", "smddp", *P4D)
    monkeypatch.setattr(BaseClient, "_make_api_call", with_a_bare_role)
    monkeypatch.delenv("SAGEMAKER_VALIDATE_ROLE")
    lacks = "cloudwatch:PutMetricData, ec2:CreateNetworkInterface"
    with pytest.raises(SystemExit, match=f"cannot be used for 'training' workloads.\n.*{lacks}"):
        submit(job)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "af-south-1")
    with pytest.raises(SystemExit, match="error: Unsupported region: af-south-1"):
        submit(job)


def stored_secrets(aws):
    client = aws.client("secretsmanager")
    arns = [secret["ARN"] for secret in client.list_secrets()["SecretList"]]
    return {arn: client.get_secret_value(SecretId=arn)["SecretString"] for arn in arns}


def test_a_secret_goes_to_secrets_manager_and_the_request_has_only_its_arn(
    aws, tmp_path, monkeypatch
):
    job = script_job(tmp_path, "--secret", "HF_TOKEN", "--env", f"A={ODD}")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with pytest.raises(SystemExit, match="HF_TOKEN is not set"):
        submit(job)
    for value in ("the first token", "the second token"):
        monkeypatch.setenv("HF_TOKEN", value)
        request = submit(job)
        ((arn, stored),) = stored_secrets(aws).items()
        assert stored == value
        assert request["Environment"] == {"A": ODD, "EVERYRANK_ARN_OF_HF_TOKEN": arn}
    assert api_faults(aws, request) == []
    assert not any(value.encode() in file for file in bucket(aws).values())


def bucket(aws):
    return stand_in.download(aws.client("s3"), f"s3://{BUCKET}/")


def failure_of(aws, request, folder):
    with stand_in.started(request, aws.client("s3"), folder) as hosts:
        assert all(host.status() for host in hosts)
    return hosts[0]


@pytest.mark.full
def test_smddp_gets_its_image_and_its_absence_here_is_the_failure_reason(aws, tmp_path):
    flags = ("--backend", "smddp", *P4D, "--hosts", 1, "--per-host", 1)
    request = submit(script_job(tmp_path, *flags))
    assert api_faults(aws, request) == []
    # The image that SMDDP 2.5.0's release notes name.
    assert request["AlgorithmSpecification"]["TrainingImage"] == (
        "658645717510.dkr.ecr.us-west-2.amazonaws.com/"
        "smdistributed-modelparallel:2.4.1-gpu-py311-cu121"
    )
    reason = failure_of(aws, request, tmp_path / "hosts").failure_reason
    assert reason == "rank 0: ModuleNotFoundError: No module named 'smdistributed'\n"


@pytest.mark.full
def test_a_script_gets_its_flags_as_they_were_given(aws, tmp_path):
    code = "import json, sys; json.dump(sys.argv[1:], open('/opt/ml/model/flags.json', 'w'))"
    code += "; sys.exit(0)"
    words = ["--amp", "--no-shuffle", "--a=1e3", "--b=true", '--c="d"', f"--odd={ODD}", "--f=--n"]
    words += ["--empty=", "--log-dir=a"]
    flags = ("--hosts", 1, "--instance-type", "ml.c5.xlarge", "--", *words)
    request = submit(script_job(tmp_path, *flags, code=code))
    with stand_in.started(request, aws.client("s3"), tmp_path / "hosts") as (host,):
        assert host.status() == 0, host.log[-5000:]
    arrived = json.loads((host.ml / "model/flags.json").read_bytes())
    assert arrived == words
    assert not (host.ml / "output/failure").exists()


@pytest.mark.full
def test_a_script_s_error_message_is_the_failure_reason(aws, tmp_path):
    flags = ("--hosts", 1, "--instance-type", "ml.c5.xlarge")
    request = submit(script_job(tmp_path, *flags, code="raise SystemExit('no data')"))
    reason = failure_of(aws, request, tmp_path / "hosts").failure_reason
    assert reason == "rank 0: SystemExit: no data\n"


@pytest.mark.full
def test_the_doctor_stops_a_job_whose_host_sees_no_gpu(aws, tmp_path):
    request = submit(write(tmp_path / "out", "--hosts", 1, "--instance-type", "ml.g5.xlarge"))
    request["Environment"]["CUDA_VISIBLE_DEVICES"] = ""
    host = failure_of(aws, request, tmp_path / "hosts")
    assert "everyrank doctor found a fault" in host.failure_reason
    assert "no GPU is visible to" in host.log
    assert not list((host.ml / "checkpoints").iterdir())


def finish(request, s3, folder, secrets=None):
    """Run an attempt to its end, and unpack the artifact. Returns its folder and the hosts."""
    with stand_in.started(request, s3, folder, secrets) as hosts:
        for host in hosts:
            assert host.status() == 0, host.log[-5000:]
    for host in hosts:
        host.sync(s3, request["CheckpointConfig"]["S3Uri"])
    (archive,) = stand_in.download(s3, stand_in.upload_artifact(request, s3, hosts)).values()
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder / "artifact", filter="data")
    return folder / "artifact", hosts


def locally(trainer, out, *flags):
    with mock.patch.dict(os.environ, stand_in.ONE_THREAD):
        return runs.train(trainer, out, *flags)


@pytest.mark.full
def test_a_spot_job_on_two_hosts_is_interrupted_and_ends_as_an_unbroken_run(aws, tmp_path):
    s3, text = aws.client("s3"), tmp_path / "text.txt"
    text.write_bytes(Path(textwrap.__file__).read_bytes())
    s3.put_object(Bucket=BUCKET, Key=f"{ODD} data/text.txt", Body=text.read_bytes())
    trainer = [*runs.SMALL["language_model"], "--layers", 1, "--fsdp", 4, "--sample", 3]
    trainer += ["--steps", 25, "--checkpoint-every", 5, "--activation-checkpointing"]
    hosts = ("--instance-type", "ml.c5.xlarge", "--hosts", 2, "--per-host", 2)
    channel = ("--channel", f"train=s3://{BUCKET}/{ODD} data/")
    job = write(tmp_path / f"{ODD}\nout", *hosts, *channel, "--", *trainer)
    prompt = f"{ODD}\n$$"  # the recipe's flags refuse a line break, and its encoding carries one
    codec = harness.sibling(NAME, "hyperparameters")
    edit(job, "hyperparameters", **codec.from_flags(["--prompt", prompt]))
    request = submit(job)
    assert api_faults(aws, request) == []
    store = request["CheckpointConfig"]["S3Uri"]

    with stand_in.started(request, s3, tmp_path / "first") as (first, second):
        first.wait_for("checkpoints/checkpoints/step-5/SHA256SUMS")
        for host in (first, second):  # to process 1, as SageMaker sends it
            processes.family(host.process)[1].send_signal(signal.SIGTERM)
        first.wait_for("checkpoints/checkpoints/step-15/SHA256SUMS")  # so no rank heard it
        for host in (first, second):
            host.node.kill()
    assert "--nnodes=2 --nproc_per_node=2" in first.log
    assert "--activation-checkpointing true" in first.log
    assert "doctor: 4 ranks" in first.log
    assert "stopped by SIGTERM" not in first.log
    # The log itself never arrives, and neither do the second host's shards after step 10.
    by_first = first.sync(s3, store, lambda name: name != "metrics.jsonl")
    by_second = second.sync(s3, store, lambda name: re.search("step-(5|10)/", name))
    assert by_first & by_second == {".lock"}  # an empty file

    artifact, (first, _) = finish(request, s3, tmp_path / "second")
    assert "step 15 did not arrive whole" in first.log
    assert "Resuming from the checkpoint of step 10" in first.log
    record = harness.record(artifact)
    assert (record["status"], record["world_size"]) == ("passed", 4)
    assert f"a sample:\n{prompt}" in first.log
    kept = {name.split("/")[1] for name in stand_in.download(s3, store) if "/step-" in name}
    assert kept == {f"step-{step}" for step in (10, 15, 20, 25)}
    assert not [*artifact.glob("checkpoints"), *artifact.glob(".*")]
    harness.sibling("language_model", "generate").load(artifact, "cpu")

    unbroken = locally("language_model", tmp_path / "unbroken", *trainer, "--data", text)
    assert runs.curve(artifact, "step") == list(range(1, 26))
    assert runs.curve(artifact) == pytest.approx(runs.curve(unbroken), abs=1e-5)
    gap = max_difference(runs.weights(artifact), runs.weights(unbroken))
    assert gap < 1e-4
    summary = (
        "The SDK's entry point ran FSDP on 2 stand-in hosts of 2 ranks. The job was killed with "
        "step 15's checkpoint half uploaded, and resumed from step 10 on new hosts. The artifact's "
        f"weights are within {gap:.1g} of an unbroken local run's."
    )
    place = "SageMaker, interrupted"
    records.save(NAME, place, summary, run=record, versions=versions(), stand_in=True)


@pytest.mark.full
def test_a_plain_script_runs_on_two_hosts_and_its_checkpoint_is_fetched(aws, tmp_path):
    script, words = script_with_siblings(tmp_path / "my code"), ("--out", "/opt/ml/checkpoints")
    job = write(tmp_path / "out", "--script", script, *AS_ON_THE_PAGE, "--", *words, "--epochs", 1)
    finish(request := submit(job), aws.client("s3"), tmp_path / "hosts")
    fetch_and_tear_down(aws, request, job)
    expected = local_weights(script, 1)
    for folder in ("mine", "results/checkpoints", "from-s3/mine/checkpoints"):
        assert max_difference(torch.load(job / folder / "checkpoint.pt")["model"], expected) == 0


def fetch_and_tear_down(aws, request, job):
    """By the commands of the page and of JOB.md, on a copy of the bucket in a folder."""
    buckets = job.parent / "buckets"
    stand_in.write_files(buckets / BUCKET, bucket(aws))
    page = [line.replace("my-bucket", BUCKET) for line in shell_lines(NAME, None)]
    lines = between(page, f"aws s3 sync s3://{BUCKET}/mine", "tar")
    lines += [*steps_of(job)["Fetch the result"], *between(page, "aws s3 mv", "mine")]
    shell.run(lines, shell.aws(buckets), job, JOB=request["TrainingJobName"])
    assert stand_in.files_in(buckets) == {}


@pytest.mark.full
def test_a_project_like_nanogpt_gets_to_the_weights_that_the_page_fetches(
    aws, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", scripts.TOKEN)
    script, s3 = scripts.like_nanogpt(tmp_path / "my code"), aws.client("s3")
    job = write(tmp_path / "out", "--script", script, *AS_ON_THE_PAGE, *scripts.NANO_FLAGS)
    with pytest.raises(SystemExit, match=r"the job reads data/train\.txt"):
        submit(job)
    shell.run(steps_of(job)["Copy what the code reads"], shell.aws(tmp_path / "uploads"), job)
    for key, content in stand_in.files_in(tmp_path / "uploads" / BUCKET).items():
        s3.put_object(Bucket=BUCKET, Key=key, Body=content)
    request = submit(job)
    _, hosts = finish(request, s3, tmp_path / "hosts", stored_secrets(aws))
    fetch_and_tear_down(aws, request, job)
    for fetched in (job / "mine", job / "results/model"):
        variables = scripts.assert_trained(script, fetched / "program/out/ckpt.pt")
        assert scripts.files_with(scripts.PRIVATE, fetched) == []
    assert variables["HF_HOME"].endswith("/tmp/huggingface")
    assert scripts.files_with(scripts.TOKEN, job) == []
    assert not any(scripts.TOKEN in host.log for host in hosts)

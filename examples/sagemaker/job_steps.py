"""The steps of ``JOB.md``, from the written files to the result."""

import shlex
from typing import Any

from everyrank import recipes
from everyrank.recipes import Step, note
from everyrank.training import Config


def steps(job: dict[str, Any], workload: recipes.Workload, config: Config | None) -> list[Step]:
    home = f"{job['s3']}/{job['name']}"
    copies = []
    for item in workload.project.to_copy:
        verb, target = "sync" if item.path.is_dir() else "cp", f"{home}/program/{item.name}"
        copies.append(shlex.join(["aws", "s3", verb, str(item.path), target]))
    text = "You also need the AWS command line, with credentials and the bucket's region."
    found = [Step("Install the SDK", text, ['pip install "sagemaker-train~=1.27"'])]
    found += note.copy_steps(workload.project, copies)
    if job["channels"]:
        text = "Upload your data to each channel's prefix, with `aws s3 sync FOLDER PREFIX`."
        prefixes = [f"# {name}: {uri}" for name, uri in job["channels"].items()]
        found.append(Step("Fill the channels", text, prefixes))
    found += note.input_steps(workload, config, "as a `--channel` under `/opt/ml/input/data`")
    text = "`submit.py` uploads `source` and starts the job, which costs money from then on."
    if job["secrets"]:
        text += (
            f" First export {', '.join(job['secrets'])} in this shell. It puts each value in "
            "Secrets Manager, where the execution role needs `secretsmanager:GetSecretValue`."
        )
    submit = ["python submit.py", "read -rp 'The Training Job Name that it logged: ' JOB"]
    found.append(Step("Submit", text, submit))
    watch = [
        'aws logs tail /aws/sagemaker/TrainingJobs --log-stream-name-prefix "$JOB"',
        'aws sagemaker describe-training-job --training-job-name "$JOB" '
        "--query '[TrainingJobStatus, SecondaryStatus, FailureReason]'",
    ]
    found.append(Step("Wait", "The job is done when its status is `Completed`.", watch))
    return [*found, _fetch(home, workload), _tear_down(job, home)]


def _fetch(home: str, workload: recipes.Workload) -> Step:
    artifact = f'{shlex.quote(f"{home}/output/")}"$JOB"/output/model.tar.gz'
    model = f"{note.RESULTS}/model"
    commands = [f"mkdir -p {model} && aws s3 cp {artifact} - | tar -xzf - -C {model}"]
    text = f"The model goes to `{model}`."
    if not workload.is_trainer:
        checkpoints = f"{note.RESULTS}/checkpoints"
        commands.insert(0, shlex.join(["aws", "s3", "sync", f"{home}/checkpoints/", checkpoints]))
        text = (
            f"`{checkpoints}` gets what the script wrote in `/opt/ml/checkpoints`. `{model}` gets "
            "what it wrote in `/opt/ml/model` and, under `program`, in its own folder."
        )
    return Step("Fetch the result", text, commands)


def _tear_down(job: dict[str, Any], home: str) -> Step:
    commands = [shlex.join(["aws", "s3", "mv", "--recursive", f"{home}/", "from-s3"])]
    commands += [
        f"aws secretsmanager delete-secret --secret-id {secret} --force-delete-without-recovery"
        for secret in job["secrets"].values()
    ]
    text = (
        "Files in S3 cost until they are gone. This moves all of the job's to `from-s3`, and "
        "deletes each in S3 only after it has arrived here."
    )
    return Step("Tear down", text, commands)

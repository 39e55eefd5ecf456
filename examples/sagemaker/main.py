"""
Train on SageMaker
==================

A SageMaker **training job** rents machines, called **hosts**, runs one container on each, and gives
them back when your program ends. Use it when you have an AWS account and no cluster to look after.
For many short experiments, each job's minutes of start-up make a standing cluster the better
choice. This recipe writes a job for one of our trainers, or for :doc:`your own trainer or torchrun
script </guides/own-code>`, and rehearses a trainer on your machine.

.. diagram:: sagemaker

   S3 gives each host the code, the data and all checkpoints. Each host runs torchrun and uploads
   its own part of each checkpoint. At the end, rank 0's model goes to S3 as one archive.

What you need
-------------

- ``pip install "sagemaker-train~=1.27"``, the training part of SageMaker's SDK 3, and the AWS
  command line with credentials and a region. Only the submission needs them.
- An S3 bucket in that region.
- An **execution role**: an IAM role that SageMaker may assume. It must read, write and delete in
  the bucket, pull images from ECR, and write logs. The SDK also insists on
  ``cloudwatch:PutMetricData`` and on EC2's actions for network interfaces, and names any that are
  missing. You need ``iam:PassRole`` for the role.
- For a ``--secret``, the right to create one in Secrets Manager. The role needs
  ``secretsmanager:GetSecretValue`` for it.
- A quota for the instance type under Service Quotas. Spot instances have a quota of their own.

.. code-block:: bash

   aws s3 sync ~/my-books s3://my-bucket/text/
   everyrank run sagemaker --out runs/books --name books --s3 s3://my-bucket \\
       --role arn:aws:iam::111122223333:role/SageMakerTraining \\
       --instance-type ml.g5.12xlarge --hosts 2 --channel train=s3://my-bucket/text/ \\
       -- --preset gpu --micro-batch 8 --tokenizer openai-community/gpt2

That sends nothing to AWS. The flags after ``--`` are the trainer's: the preset's own micro-batch of
32 would not fit these GPUs, and the recipe would say so. A **channel** is an S3 prefix that
SageMaker copies to ``/opt/ml/input/data/NAME`` on every host before the start. The one named
``train`` becomes the trainer's ``--data``, unless you name a file in a channel yourself. Add others
for a tokenizer or for weights.

``--trainer`` picks another trainer or your copy of one. A ``--script`` gets no flag that you did
not give, so tell it SageMaker's folders yourself:

.. code-block:: bash

   everyrank run sagemaker --out runs/mine --name mine --s3 s3://my-bucket \\
       --role arn:aws:iam::111122223333:role/SageMakerTraining \\
       --script train.py --secret HF_TOKEN -- --out /opt/ml/checkpoints

``job/JOB.md`` in ``--out`` has each command that is left to run, through to fetching the result.
"""

import json
import shlex
from pathlib import Path
from typing import Any

import everyrank
import hyperparameters
import job_steps
import limits
from everyrank import BadInput, catalog, recipes
from everyrank.flags import number
from everyrank.recipes.workload import files_under

HERE = Path(limits.__file__).parent
CHANNELS = "/opt/ml/input/data"
DEFAULTS = {
    "language_model": '--preset laptop --batch 192 --activation-checkpointing --prompt "It\'s $5"',
    "image_classifier": "--preset cpu --batch 192 --augment",
}
S3, ROLE = "s3://amzn-s3-demo-bucket", "arn:aws:iam::111122223333:role/SageMakerTraining"
parser = recipes.job_flags(default_trainer="language_model")
add = parser.add_argument
add("--s3", type=limits.s3_uri, default=S3, metavar="URI", help="for code and results")
add("--role", type=limits.role, default=ROLE, metavar="ARN", help="the execution role")
add("--channel", type=limits.channel, action="append", default=[], metavar="NAME=URI")
add("--instance-type", type=str.lower, default="ml.g5.12xlarge", help="default: %(default)s")
add("--hosts", type=number(int, 1, 1024), default=2, metavar="N", help="default: 2")
add("--per-host", type=number(int, 1, 64), metavar="N", help="ranks (default: one for each GPU)")
add("--on-demand", action="store_true", help="pay the full price, and never be interrupted")
add("--hours", type=number(float, 0.1, 672), default=2, metavar="X", help="the most (default: 2)")
add("--torch", metavar="VERSION", help="of the image (default: the newest that fits)")
add("--backend", type=str.lower, choices=["nccl", "smddp"], default="nccl", help="default: nccl")
run = everyrank.start("sagemaker", world_sizes=(2,), driver=True, flags=parser)
flags = run.flags

# %%
# Count ranks, not hosts
# ----------------------
#
# SageMaker counts hosts: ``instance_count``, ``SM_HOSTS``, ``SM_HOST_COUNT``. The SDK starts
# ``torchrun`` on each, with one rank for each GPU. So the world size is their product. Code that
# takes the host count for it splits the data wrongly, or waits for ever. Inside a job, read
# ``WORLD_SIZE``. Here, the trainer's flags are checked against the product, before you pay.

image = limits.image(flags)
per_host = limits.ranks_per_host(flags.instance_type, flags.per_host)
world_size = flags.hosts * per_host
print(f"{flags.hosts} × {flags.instance_type}, {per_host} rank(s) on each: world size {world_size}")

workload, on_gpus = recipes.named_workload(flags), limits.GPUS[flags.instance_type] > 0
default = DEFAULTS.get(workload.name, "") if workload.is_installed else ""
given = workload.arguments(shlex.split(default), also_set=["--cache", "--device", "--synced-out"])
if workload.is_trainer:
    if "--prove" in given:
        raise BadInput("--prove needs a disk that the hosts share. The rehearsal has it on.")
    # With "auto", a host whose driver is too old for the image would train on its CPU.
    given = ["--device", "cuda" if on_gpus else "cpu", "--keep", "4", *given]
config = workload.config(given, world_size)  # None for a script, whose flags we cannot check
for flag, file in workload.inputs(config).items():
    if not file.is_relative_to(CHANNELS) and (flag.endswith("-data") or file.expanduser().exists()):
        channel = "train" if flag == "--data" else flag[2:]
        raise BadInput(
            f"{flag} {file} is on this machine only. Put it on S3, add "
            f"--channel {channel}=s3://…, and name it under {CHANNELS}/{channel}."
        )
workload.refuse_paths_of_this_machine("/opt/ml")
if on_gpus:
    gpu, gigabytes = limits.gpu_of(flags.instance_type)
    recipes.require_fit(workload, given, world_size, gpu, gigabytes)
    recipes.simulate(flags, workload, given, flags.hosts, per_host, gpu)

# %%
# The job
# -------
#
# ``job.json`` holds the arguments of the SDK's ``ModelTrainer``.
#
# **Hyperparameters** are SageMaker's way to pass flags: a map from names to strings, which the SDK
# turns into ``--name value``. That has two traps. A switch arrives as ``--amp true``, which
# ``argparse`` rejects. And the SDK pastes each value into a shell script between single quotes, so
# an apostrophe breaks the job, and what follows it runs as a command. The recipe therefore encodes
# text as in a URL, so ``It's $5`` travels as ``It%27s%20%245``, and its entry script turns the map
# back into flags. A script's words need not be flags with one value each, so they travel together,
# as one hyperparameter.

try:
    if workload.is_trainer:
        encoded = hyperparameters.from_flags(given)
    else:
        elsewhere = [str(p) for p in workload.outputs if not p.is_relative_to("/opt/ml")]
        encoded = hyperparameters.for_script(
            workload.project.entry, given, flags.backend, workload.project.import_path, elsewhere
        )
except ValueError as error:
    raise BadInput(f"{error}.") from None
limits.pass_torchrun(encoded)
# SageMaker allows 20 channels, and the SDK and submit.py add up to 3.
if len(dict(flags.channel)) < len(flags.channel) or len(flags.channel) > 17:
    raise BadInput("each --channel needs a name of its own, and there can be 17 at most.")
s3, seconds = flags.s3.rstrip("/"), round(3600 * flags.hours)
limits.keep_apart(flags.channel, home=f"{s3}/{flags.name}/")
job: dict[str, Any] = {
    "name": flags.name,
    "role": flags.role,
    "s3": s3,
    "image": image,
    "compute": {
        "instance_type": flags.instance_type,
        "instance_count": flags.hosts,
        "volume_size_in_gb": 100,
        "enable_managed_spot_training": not flags.on_demand,
    },
    "torchrun": {"process_count_per_node": per_host},
    "stopping_condition": {"max_runtime_in_seconds": seconds},
    "channels": dict(flags.channel),
    "environment": limits.environment(dict(flags.env), flags.secret),
    # AWS's managed policy for execution roles may read the secrets whose names start like this.
    "secrets": {name: f"AmazonSageMaker-everyrank-{flags.name}-{name}" for name in flags.secret},
    "copied_by_hand": [item.name for item in workload.project.left_behind if item.is_needed],
    "hyperparameters": encoded,
}
if not flags.on_demand:  # the run and the waits for spot instances, together
    job["stopping_condition"]["max_wait_time_in_seconds"] = min(2 * seconds, 28 * 86_400)

# %%
# The SDK uploads the folder ``source`` and installs its ``requirements.txt`` on each host. It holds
# your code in ``program/``, the ``everyrank`` package, and the entry script that ``torchrun``
# starts. At each start, that runs :doc:`everyrank doctor </guides/doctor>` on all ranks, and then
# the trainer. A ``--script`` goes without that check, and without the package unless it imports it.
#
# .. dropdown:: entry.py
#
#    .. literalinclude:: /examples/sagemaker/entry.py
#
# .. dropdown:: host_files.py
#
#    .. literalinclude:: /examples/sagemaker/host_files.py

files: dict[str, str | Path] = {"job.json": json.dumps(job, indent=2) + "\n"}
files["submit.py"] = HERE / "submit.py"
for name in ("entry.py", "host_files.py", "hyperparameters.py"):
    files[f"source/{name}"] = HERE / name
requirements = workload.requirements(config) + ("boto3\n" if flags.secret else "")
if "everyrank" in workload.project.other_imports:
    for name, file in files_under(catalog.PACKAGE).items():
        if not name.startswith("programs/"):
            files[f"source/everyrank/{name}"] = file
    requirements = (HERE / "requirements.txt").read_text(encoding="utf-8") + requirements
if requirements:
    files["source/requirements.txt"] = requirements
recipes.ship(
    run,
    workload,
    files,
    job_steps.steps(job, workload, config),
    job="job",
    program=f"source/{recipes.PROGRAM}",
    copy_ours=True,
    sent_whole="source",
)

# %%
# The rehearsal
# -------------
#
# Read the file back, and turn its hyperparameters into flags as the entry script will. The trainer
# must understand them as it does yours. Then train a small model with each set on 2 local ranks.

written = json.loads((run.out / "job/job.json").read_bytes())
ranks = written["compute"]["instance_count"] * written["torchrun"]["process_count_per_node"]
run.check("the job starts the ranks that were planned for", ranks, equals=world_size)
values, program = written["hyperparameters"], run.out / "job/source" / recipes.PROGRAM
if workload.is_trainer:
    shipped, arrived = recipes.find_trainer(str(program)), hyperparameters.to_flags(values)
    same = vars(workload.config(arrived, world_size)) == vars(config)
else:
    script, arrived = hyperparameters.to_script(values)
    shipped, same = recipes.find_script(program / script), arrived == given
run.check("every flag arrives as it was given", same, equals=True)
if recipes.compare_rehearsals(run, named=(workload, given), written=(shipped, arrived)):
    recipes.show_losses(run, "from job.json")
print("Nothing was sent to AWS. To start the job, follow job/JOB.md in --out.")
run.finish()

# %%
# The dots lie on the line: the flags that came through ``job.json`` train the same model.
#
# Submit, watch and fetch
# -----------------------
#
# This step costs money. You pay for each host by the second, from the download of the data to the
# upload of the model, and ``--hours`` caps that. The SDK also reports its use to AWS, unless its
# configuration file sets ``TelemetryOptOut``.
#
# .. code-block:: bash
#
#    python runs/books/job/submit.py    # logs "Training Job Name: books-20261225170000"
#    JOB=books-20261225170000
#    aws sagemaker describe-training-job --training-job-name $JOB \
#        --query '[TrainingJobStatus, SecondaryStatus, FailureReason]'
#    aws logs tail /aws/sagemaker/TrainingJobs --log-stream-name-prefix $JOB --follow
#
#    aws s3 cp s3://my-bucket/books/output/$JOB/output/model.tar.gz .
#    mkdir model && tar -xzf model.tar.gz -C model
#
# The **model artifact**, ``model.tar.gz``, is what the hosts left in ``/opt/ml/model``: here, the
# trainer's ``--out`` without its checkpoints. ``generate.py`` and ``predict.py`` read it as it is.
# After a failure, ``FailureReason`` shows ``/opt/ml/output/failure``. The SDK would put only the
# command's exit status there, so the entry script writes the error of the first rank to fail.
# That rank may only have noticed another's failure. Save the output of ``aws logs tail`` in a file,
# and :doc:`everyrank diagnose </guides/diagnose>` looks for the first cause on all hosts.
#
# .. dropdown:: submit.py
#
#    .. literalinclude:: /examples/sagemaker/submit.py
#
# A script's results
# ------------------
#
# ``submit.py`` takes each ``--secret`` from your shell and puts it in Secrets Manager, where the
# hosts read it. When the job has ended, fetch both places that SageMaker keeps:
#
# .. code-block:: bash
#
#    read -rs HF_TOKEN && export HF_TOKEN    # paste it
#    python runs/mine/job/submit.py          # logs "Training Job Name: mine-20261225180000"
#    JOB=mine-20261225180000
#
#    aws s3 sync s3://my-bucket/mine/checkpoints/ mine
#    mkdir -p mine
#    aws s3 cp s3://my-bucket/mine/output/$JOB/output/model.tar.gz - | tar -xzf - -C mine
#
# What the script wrote in its own folder is in the artifact, under ``program``. The artifact
# reaches S3 only when the script ends, so the script can resume from ``/opt/ml/checkpoints`` alone.
#
# Spot instances and checkpoints
# ------------------------------
#
# **Spot instances** are spare machines at a discount, which AWS may take back. SageMaker then waits
# for others and starts the job again. Only ``/opt/ml/checkpoints`` survives, and it is not a shared
# disk. Each host has its own. SageMaker copies new files from all of them to one S3 prefix, deletes
# there what a host deletes, and copies the whole prefix to every host at the next start. It makes
# no promise on how soon a file arrives, or in which order.
#
# The recipe sets the trainers' ``--synced-out``, which :doc:`is made for that </guides/trainers>`.
# Three things are left to you:
#
# - **Save often enough.** A stop sends SIGTERM to the SDK's shell, which does not pass it on. So
#   there is no last save, and you lose the steps since the last checkpoint that reached S3.
# - **Keep enough.** An old checkpoint is deleted whether or not the newer ones have arrived. The
#   recipe sets ``--keep 4``, which gives an upload about three intervals to finish.
# - **Leave room.** After a restart, every host holds all four checkpoints in full.
#
# To carry on after a failure or after ``--hours``, run ``submit.py`` again. The checkpoints belong
# to ``--s3`` and ``--name``, so a new experiment needs a new name.
#
# SMDDP
# -----
#
# SMDDP is AWS's own library of collectives, a backend to use in place of NCCL. Its last release,
# 2.5.0, is from October 2024, and its limits are narrow:
#
# ============== ===================================================================================
# torch          2.4.1 at most. **The trainers need 2.11, so they cannot use SMDDP.**
# instance types ``ml.p4d.24xlarge`` and ``ml.p4de.24xlarge``. ``ml.p3dn.24xlarge`` has only its
#                all-reduce.
# collectives    Under ``torchrun``, its all-gather, which helps FSDP. Its all-reduce, which DDP
#                would use, needs ``mpirun`` launchers that only SDK 2 has.
# ============== ===================================================================================
#
# So it is an option for an FSDP script of your own that runs on torch 2.4.1. The recipe picks AWS's
# image for that version and imports SMDDP. Your script must give ``"smddp"`` to
# ``init_process_group``: here it has a flag of its own for that. Time it against NCCL on a current
# torch before you commit to it.
#
# .. code-block:: bash
#
#    everyrank run sagemaker --backend smddp --instance-type ml.p4d.24xlarge --script fsdp.py \
#        --s3 s3://my-bucket --role arn:aws:iam::111122223333:role/SageMakerTraining \
#        -- --backend smddp
#
# Tear down
# ---------
#
# The hosts go when the job ends. The files in S3 and the logs in CloudWatch cost until you delete
# them. ``aws s3 mv`` deletes each file only after it has arrived on your machine, so no result is
# lost. It fetches the checkpoints too, and AWS charges for the download.
#
# .. code-block:: bash
#
#    aws sagemaker stop-training-job --training-job-name $JOB
#    aws s3 mv --recursive s3://my-bucket/books/ from-s3/books
#    aws s3 mv --recursive s3://my-bucket/mine/ from-s3/mine
#    aws secretsmanager delete-secret --secret-id AmazonSageMaker-everyrank-mine-HF_TOKEN \
#        --force-delete-without-recovery
#
# What has run
# ------------
#
# :doc:`The status page </guides/status>` says what these records mean, and what has not run.
#
# .. records::
#
# What goes wrong
# ---------------
#
# ``ResourceLimitExceeded``
#    Your quota for this instance type, as spot or on demand, is too low. Trying again won't help.
#
# ``when calling the HeadBucket operation``
#    The bucket of ``--s3`` does not exist (404), or is not yours (403).
#
# ``cannot be used for 'training' workloads``
#    The role does not exist, does not trust SageMaker, or lacks the permissions that follow.
#
# ``No S3 objects found under S3 URL``
#    A channel's prefix is empty or in another region, or the role may not list its bucket.
#
# ``is not authorized to perform: secretsmanager:GetSecretValue``
#    The execution role may not read a ``--secret``. Allow that for ``AmazonSageMaker-everyrank-*``.
#
# ``everyrank doctor found a fault``
#    A host sees no GPU, or the hosts cannot reach each other. The log of ``algo-1``, the first
#    host, has each finding and its fix. All four images are built for CUDA 13, and need driver
#    580 or newer, so an older ``--torch`` does not help a host whose driver is too old. Choose
#    another instance type, or put the URI of an image for CUDA 12 under ``image`` in ``job.json``.
#
# ``MaxWaitTimeExceeded``
#    There were too few spot instances. Submit again, or use another type or ``--on-demand``.
#
# ``unrecognized arguments: true``
#    A script of your own got a boolean hyperparameter straight from the SDK. Don't mend it with
#    ``type=bool``, which reads ``false`` as true.
#
# ``torchrun: error: ambiguous option``
#    A hyperparameter such as ``n`` or ``log`` is the start of several of ``torchrun``'s own flags.
#    Rename it. The recipe refuses such a flag of a trainer, and a script's never get there.
#
# ``unexpected EOF while looking for matching``
#    A hyperparameter that went straight to the SDK has an apostrophe in it. ``submit.py`` refuses
#    one. Write it as ``%27`` if you edit ``job.json``.
#
# ``cannot be retrieved (gai error``
#    A host name does not resolve. Other hosts' names may take a moment at the start. If it is the
#    container's own, in a job of one host, set ``PET_LOCAL_ADDR`` as ``submit.py`` does.
#
# ``does not see rank 0's --out``
#    A trainer was started on several hosts without ``--synced-out``.
#
# ``arrived whole before the older ones were deleted``
#    Checkpoints were written faster than they reached S3, and none is left to resume from. Start
#    again under a new ``--name``, with a larger ``--checkpoint-every`` or ``--keep``.
#
# ``cannot resume``
#    The name's checkpoints are those of another model or other data. Change ``--name``.
#
# Read next
# ---------
#
# :doc:`Two all-reduces </advanced/gradient_allreduce/main>` maps SMDDP's calls to plain PyTorch.
# :doc:`Slinky on HyperPod </recipes/hyperpod_slinky/main>` is a standing cluster on AWS, and
# :doc:`the trainers' guide </guides/trainers>` has the checkpoints' format.

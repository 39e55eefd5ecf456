"""
Train on HyperPod with Slinky
=============================

SageMaker HyperPod is a group of AWS machines that are watched, and replaced when they break. With
EKS, they are the nodes of a Kubernetes cluster. Slinky, from the makers of Slurm, runs Slurm in
that cluster's pods, so you keep ``sbatch``. Use it when your team shares one Kubernetes cluster
and wants a Slurm queue on it. For one job, :doc:`a SageMaker training job
</recipes/sagemaker/main>` is far less to set up. This recipe writes the files for four
``ml.g5.8xlarge``, each with one A10G, and a job that trains the :doc:`language model
</recipes/language_model/main>` on them with FSDP, or that runs :doc:`your own code
</guides/own-code>`. It creates nothing in AWS: you do that.

.. diagram:: hyperpod_slinky

   You reach a login pod through a load balancer. A controller pod hands the job to four compute
   pods, each on its own machine with one GPU and a quarter of the model. The login and compute
   pods mount one FSx for Lustre file system.

What you need
-------------

- A HyperPod cluster on EKS 1.29 or newer, with automatic node recovery, 4 ``ml.g5.8xlarge`` for the
  job and 2 ``ml.m5.2xlarge`` for Slurm's own pods. Ask for the quota first, and then follow `AWS's
  workshop <https://catalog.workshops.aws/sagemaker-hyperpod-eks/en-US>`__. Its CloudFormation stack
  makes the VPC, the EKS cluster and the HyperPod cluster, and installs NVIDIA's device plugin,
  which offers the GPUs to pods.
- Nodes with cgroup v2, which Slinky configures Slurm for. On a node, ``stat -fc %T /sys/fs/cgroup``
  must print ``cgroup2fs``. Amazon Linux 2023 has it, and Amazon Linux 2 does not by default.
- Three add-ons, each with the IAM role that its guide describes: the `FSx for Lustre CSI driver
  <https://github.com/kubernetes-sigs/aws-fsx-csi-driver>`__ for the shared disk, the `EBS CSI
  driver <https://docs.aws.amazon.com/sagemaker/latest/dg/sagemaker-hyperpod-eks-ebs.html>`__ for
  Slurm's queue, and the `load balancer controller
  <https://docs.aws.amazon.com/eks/latest/userguide/lbc-helm.html>`__ for SSH. It finds its
  subnets by their tags: ``kubernetes.io/role/internal-elb=1`` on the private ones and, for
  ``--allow``, ``kubernetes.io/role/elb=1`` on the public ones. Add any that are missing.
- ``aws``, ``kubectl``, ``helm``, ``docker`` and an SSH key.

Give the names of your cluster and its stack. The other commands look up the rest, point ``kubectl``
at the cluster, and make a repository for the image:

.. code-block:: bash

   export AWS_REGION=us-west-2
   CLUSTER=ml-cluster
   STACK=hyperpod-eks-full-stack
   ask() { aws sagemaker describe-cluster --cluster-name $CLUSTER --query "$1" --output text; }
   SUBNET=$(ask 'VpcConfig.Subnets[0]')
   SECURITY_GROUP=$(ask 'VpcConfig.SecurityGroupIds[0]')
   EKS=$(ask Orchestrator.Eks.ClusterArn)
   aws eks update-kubeconfig --name "${EKS##*/}"
   REPOSITORY=$(aws ecr create-repository --repository-name everyrank-slurmd \\
       --query repository.repositoryUri --output text)
   IMAGE=$REPOSITORY:1

All of it is billed for as long as it exists, whether or not a job runs: the six machines, which
cost the most, their volumes, 1,200 GiB of FSx, the EKS control plane, the load balancer and the
NAT gateway.

Size the model
--------------

With AdamW, a parameter takes :doc:`16 bytes </intermediate/fsdp/main>`, and the :doc:`planner
</guides/planner>` estimates the rest. Flags after ``--`` override those in ``MODEL``, and a model
that does not fit is refused. With ``--trainer DIR`` or ``--script FILE``, your code gets your flags
alone.
"""

import everyrank.launch.early  # before torch, this starts the ranks sooner

# isort: split
import itertools
import shlex
from pathlib import PurePosixPath

import everyrank
import inputs
import manifests
import setup_steps
from everyrank import plan, plots, recipes
from everyrank.flags import number, path
from everyrank.gpus import GPUS
from everyrank.recipes import kubernetes, note, slurm, slurm_steps

GIB = 2**30
USABLE = recipes.usable_bytes(GPUS["A10G"]["memory"])
MODEL = (
    "--preset llama2-7b --vocabulary 50304 --hidden-size 3072 --intermediate-size 8192 --layers 28 "
    "--heads 24 --kv-heads 8 --context 2048 --micro-batch 4 --steps 2000 --warmup 100 "
    "--checkpoint-every 50"
)

parser = recipes.job_flags(default_trainer="language_model")
add = parser.add_argument_group("the cluster").add_argument
add("--nodes", type=number(int, 1, 256), default=4, metavar="N", help="ml.g5.8xlarge (default: 4)")
add("--image", type=inputs.image, metavar="NAME:TAG", help="built from the Dockerfile")
add("--subnet", type=inputs.aws_id("subnet"), metavar="ID", help="that of the HyperPod nodes")
add("--security-group", type=inputs.aws_id("sg"), metavar="ID", help="likewise")
add("--ssh-key", type=inputs.public_keys, metavar="FILE", help="a public key for the login pod")
add("--allow", type=inputs.network, action="append", metavar="CIDR", help="SSH from the internet")
add("--shared", type=inputs.mount_path, default="/fsx", metavar="DIR", help="where FSx is mounted")
add("--python", type=slurm.word, default="/opt/venv/bin/python", metavar="PATH")
add("--minutes", type=number(int, 1, 525_600), default=1440, metavar="N", help="the time limit")
add("--chart", type=path, metavar="DIR", help="render the values through this copy of the chart")
writes = [*manifests.NAMES, "job.sbatch", "JOB.md", recipes.PROGRAM, "rehearsals"]
run = everyrank.start("hyperpod_slinky", world_sizes=(2,), flags=parser, writes=writes, driver=True)
flags = run.flags

workload = recipes.named_workload(flags)
language_model = recipes.installed_trainer("language_model")
arguments = workload.arguments()
if workload == language_model:
    mesh = ["--fsdp", str(flags.nodes), "--batch", str(4 * flags.nodes)]
    arguments = [*shlex.split(MODEL), *mesh, "--data", f"{flags.shared}/data", *arguments]
config = workload.config(arguments, flags.nodes)  # None for a script
if config:
    slurm.require_inside(flags.shared, config, workload)
workload.refuse_paths_of_this_machine(flags.shared)
recipes.require_fit(workload, arguments, flags.nodes, "A10G")
recipes.simulate(flags, workload, arguments, flags.nodes, 1, "A10G")


def planned(words: list[str], gpus: int) -> tuple[plan.Job, plan.Layout]:
    with language_model.imported("settings") as settings:
        return settings.as_planned(settings.validate(settings.parse(words), gpus))


def llama_on(gpus: int) -> plan.Memory:
    """Llama 2 7B, with the least memory that the trainer allows: one sequence on each GPU."""
    least = ["--preset", "llama2-7b", "--fsdp", str(gpus), "--batch", str(gpus)]
    return plan.memory(*planned(least, gpus))


def compare_with_llama(ours: plan.Job, layout: plan.Layout) -> None:
    enough = next(gpus for gpus in itertools.count(4) if llama_on(gpus).total <= USABLE)
    size = f"{ours.model.parameters / 1e9:.1f}B"
    estimates = {f"this {size} on {flags.nodes}": plan.memory(ours, layout)}
    estimates |= {f"Llama 2 7B on {gpus}": llama_on(gpus) for gpus in (4, enough)}
    for name, memory in estimates.items():
        verdict = "fits" if memory.total <= USABLE else "too much"
        print(f"{name:>18}: {memory.total / GIB:5.1f} GiB, {verdict}")
    seconds, tokens = plan.traffic(ours, layout).total * 8 / 25e9, ours.batch * ours.context
    print(f"at 25 Gbit/s, each step's {tokens:,} tokens need {seconds:.1f} s to send")

    figure, axes = plots.subplots()
    left = [0.0] * len(estimates)
    for part in ("weights", "gradients", "optimizer", "activations", "logits", "buffers"):
        widths = [getattr(memory, part) / GIB for memory in estimates.values()]
        axes.barh(list(estimates), widths, left=left, label=part)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.axvline(USABLE / GIB, color=plots.INK, linestyle="--", label="room on an A10G")
    axes.set(xlabel="estimated memory at the fullest moment (GiB)", ylabel="model and GPUs")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=4, fontsize="small")
    run.show(figure, "memory", "This model fits on its GPUs. Llama 2 7B does not fit on four.")


if workload == language_model:
    compare_with_llama(*planned(arguments, flags.nodes))

# %%
# A true 7B has more than 100 GB of weights, gradients and optimizer state alone, and four A10Gs
# have 96 GB, so no batch size makes it fit. It needs at least the number of GPUs in the last bar,
# which has one sequence on each and little to spare. The line about the network matters as much:
# FSDP sends the whole model over it for every micro-batch, so expect these machines to wait for it.
# They suit learning the set-up. They do have one device for EFA, AWS's fast network, but it is no
# wider than their 25 Gbit/s, and this recipe's pods and image do not use it. For long runs, take
# machines with several GPUs and several EFA devices.
#
# Write the files
# ---------------
#
# .. code-block:: bash
#
#    everyrank run hyperpod_slinky --out slinky --name books --image "$IMAGE" \
#        --subnet "$SUBNET" --security-group "$SECURITY_GROUP" --ssh-key ~/.ssh/id_ed25519.pub \
#        -- --data /fsx/corpus --tokenizer openai-community/gpt2
#
# The estimate goes by ``--vocabulary``, so raise that if your tokenizer is larger than GPT-2's. In
# the values, a node set is a group of pods that Slurm sees as its nodes, and a login set holds the
# pods that you log in to. The load balancer is reachable only inside your VPC, unless ``--allow
# 203.0.113.0/24`` names the addresses outside that may use it.
#
# .. tab-set::
#
#    .. tab-item:: values.yaml
#
#       .. literalinclude:: /examples/hyperpod_slinky/values.yaml
#          :language: yaml
#
#    .. tab-item:: storage.yaml
#
#       .. literalinclude:: /examples/hyperpod_slinky/storage.yaml
#          :language: yaml
#
#    .. tab-item:: Dockerfile
#
#       .. literalinclude:: /examples/hyperpod_slinky/Dockerfile
#          :language: docker
#
# The job script is :doc:`the Slurm recipe's </recipes/slurm/main>`, with the lines printed below.
# The pods talk over plain sockets on ``eth0``, so NCCL and gloo are told to use those, and
# ``NCCL_DEBUG=INFO`` makes NCCL confirm it in the log.

files = manifests.fill(flags, workload.requirements(config))
slurm.require_log_folder("--shared", flags.shared)
nccl = {"NCCL_DEBUG": "INFO", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "eth0"}
job = slurm.SlurmJob(
    name=flags.name,
    nodes=flags.nodes,
    gpus=1,
    cpus=16,  # the machine's cores, whether or not each runs two threads
    minutes=flags.minutes,
    save_seconds=600,
    python=flags.python,
    out=f"{flags.shared}/{flags.name}",
    workload=workload,
    arguments=arguments,
    variables={**nccl, "GLOO_SOCKET_IFNAME": "eth0", **dict(flags.env)},
    secrets=flags.secret,
)
slurm.refuse_mistakes(job, run.out)
if flags.chart:
    files["rendered.yaml"] = manifests.render(flags.chart, files["values.yaml"])
steps = [*setup_steps.steps(files["values.yaml"]), *slurm_steps.steps(job, config)]
recipes.ship(run, workload, {**files, **slurm.files(job)}, [*steps, setup_steps.TEAR_DOWN])
note.warn_of_lost_outputs(workload, flags.shared)
script = run.out / "job.sbatch"
print(slurm.changes(script))
print(f"Wrote job.sbatch, values.yaml, storage.yaml and the image's files in {run.out}")
if not (flags.image and flags.subnet and flags.security_group):
    print("Before you install them, give your own --image, --subnet and --security-group.")
if flags.chart:
    kinds = [found["kind"] for found in kubernetes.load(run.out / "rendered.yaml")]
    print(f"The chart knows every value. rendered.yaml has: {', '.join(sorted(set(kinds)))}")

# %%
# Check and rehearse them
# -----------------------
#
# Helm ignores a key that it does not know, and Kubernetes does not look inside a node set's
# containers until it makes a pod. Neither knows of the job. So read the written files back, and
# hold them against each other. Then run the trainer's flags from the script on 2 local ranks, with
# a small model. With ``--chart DIR``, the recipe has also checked each key against the chart, and
# rendered it. To get the chart, run ``helm pull oci://ghcr.io/slinkyproject/charts/slurm --version
# 1.2.1 --untar``.

launch = slurm.read_back(script)[-1]
(values,) = kubernetes.load(run.out / "values.yaml")
nodes, login = values["nodesets"]["gpu"], values["loginsets"]["main"]
gpus = manifests.gpus_of_a_pod(nodes)
run.check("the pods have a GPU for each rank", nodes["replicas"] * gpus, equals=launch.ranks)
told = nodes.get("extraConfMap", {}).get("Gres") == [f"gpu:{gpus}"]
run.check("Slurm is told of each pod's GPUs", told, equals=True)
out = PurePosixPath(job.out)
on_nodes = kubernetes.claim_at(out, nodes["podSpec"], nodes["slurmd"])
on_login = kubernetes.claim_at(out, login["podSpec"], login["login"])
(claim,) = (d for d in kubernetes.load(run.out / "storage.yaml") if d["kind"].endswith("Claim"))
same_claim = all(found and found[0] == claim["metadata"]["name"] for found in (on_nodes, on_login))
shared = same_claim and "ReadWriteMany" in claim["spec"]["accessModes"]
run.check("the job saves to a disk that all pods share", shared, equals=True)
unchanged = launch.arguments == arguments + job.added_arguments
run.check("the trainer gets your flags unchanged", unchanged, equals=True)

recipes.compare_rehearsals(
    run, named=(workload, arguments), written=(launch.workload, launch.arguments)
)
run.finish()

# %%
# Install
# -------
#
# From here on, the commands act on your account. cert-manager makes the certificates for Slinky's
# operator, the program that turns the values into pods and keeps them running.
#
# .. code-block:: bash
#
#    aws ecr get-login-password | docker login --username AWS --password-stdin "${IMAGE%%/*}"
#    (cd slinky && curl -fLO WHEEL_URL)    # everyrank's wheel, from this site
#    docker build --platform linux/amd64 -t "$IMAGE" slinky
#    docker push "$IMAGE"
#
#    helm install cert-manager oci://quay.io/jetstack/charts/cert-manager \
#        --namespace cert-manager --create-namespace --set crds.enabled=true --wait
#    charts=oci://ghcr.io/slinkyproject/charts
#    helm install slurm-operator-crds $charts/slurm-operator-crds --version 1.2.1
#    helm install slurm-operator $charts/slurm-operator --version 1.2.1 \
#        --namespace slinky --create-namespace --wait
#
#    kubectl create namespace slurm
#    kubectl apply -f slinky/storage.yaml
#    kubectl -n slurm wait pvc/fsx --for jsonpath='{.status.phase}'=Bound --timeout 30m
#    helm install slurm $charts/slurm --version 1.2.1 -n slurm --values slinky/values.yaml
#    kubectl -n slurm get pods --watch
#
# Submit, watch and fetch
# -----------------------
#
# Submit from a folder under ``/fsx``. Any other belongs to one pod, and the log would vanish with
# it. ``corpus`` is the folder of your text.
#
# .. code-block:: bash
#
#    login=root@$(kubectl -n slurm get service slurm-login-main \
#        -o jsonpath='{.status.loadBalancer.ingress[0].hostname}')
#    scp -r corpus slinky "$login:/fsx/"
#    ssh "$login" 'sinfo -o "%N %t %G"'                    # gpu-[0-3] idle, with one GPU each
#    ssh "$login" 'cd /fsx/slinky && sbatch job.sbatch'    # prints the job's number, say 1
#    ssh "$login" 'squeue; tail -f /fsx/slinky/books-1.out'
#
# If it fails, run :doc:`everyrank diagnose </guides/diagnose>` on that log.
#
# When the job has ended, fetch all of its folder but the checkpoints. The weights are of no use
# without the config and the tokenizer beside them. The prepared data and each rank's log are apart,
# in ``/fsx/books.work``. See that the model loads here before you delete anything there:
#
# .. code-block:: bash
#
#    ssh "$login" tar -C /fsx -cf - --exclude books/checkpoints books | tar -xf -
#    everyrank copy language_model my-lm
#    python my-lm/generate.py books --prompt "Once upon" --length 20
#
# From outside the VPC, ``kubectl -n slurm exec -it deployment/slurm-login-main -- bash`` gives you
# the same shell, and ``kubectl cp`` copies files.
#
# Run a script of your own
# ------------------------
#
# This writes a job for :doc:`any torchrun script </guides/own-code>` in place of the first, and
# submits it. ``sbatch`` hands the job the variables of its shell, so the token goes there through
# SSH, and is in no file. If the script has a ``requirements.txt``, first build the image under a
# new tag and upgrade the chart: ``slinky/JOB.md`` has every command.
#
# .. code-block:: bash
#
#    everyrank run hyperpod_slinky --out slinky --name mine --image "$IMAGE" \
#        --subnet "$SUBNET" --security-group "$SECURITY_GROUP" --ssh-key ~/.ssh/id_ed25519.pub \
#        --script train.py --secret HF_TOKEN -- --out /fsx/mine
#    ssh "$login" mkdir -p /fsx/jobs/mine
#    scp -r slinky/job.sbatch slinky/program "$login:/fsx/jobs/mine/"
#    read -rs HF_TOKEN    # paste it
#    echo "$HF_TOKEN" | ssh "$login" \
#        'read -r HF_TOKEN && export HF_TOKEN && cd /fsx/jobs/mine && sbatch job.sbatch'
#
# When the job has ended, fetch its ``--out``. What the script wrote to a relative path is in
# ``/fsx/jobs/mine/program``.
#
# .. code-block:: bash
#
#    ssh "$login" tar -C /fsx -cf - mine | tar -xf -
#
# When HyperPod replaces a node
# -----------------------------
#
# 1. HyperPod finds a fault, labels the machine ``UnschedulablePendingReplacement`` and replaces it.
# 2. The pod on it ends. If it has time, it tells Slurm that its node is down. If not, Slurm notices
#    the silence. The other ranks fail, and the job is queued again.
# 3. The operator makes a pod of the same name. It waits until a machine is ``Schedulable``, and
#    then pulls the image.
# 4. The new pod registers with Slurm, and ``ReturnToService: 2`` puts its node back to work. The
#    job starts again from its newest checkpoint on FSx.
#
# You lose the steps since that checkpoint, and pay for three idle GPUs in the meantime. To try it,
# run ``aws sagemaker batch-replace-cluster-nodes --cluster-name $CLUSTER --node-ids ID`` in a job.
# ``srun --auto-resume`` belongs to HyperPod's own Slurm, and Slinky's does not have it.
#
# Tear down
# ---------
#
# Deleting the claim deletes the file system, with every job's results. So these commands first copy
# it to ``from-fsx``, without your corpus and the caches, and delete it only if that worked. Keep
# their order, since the add-ons must still run to delete the load balancer and the disks.
#
# .. code-block:: bash
#
#    FETCHED=
#    mkdir -p from-fsx
#    (set -o pipefail; ssh "$login" 'tar -C /fsx -cf - --exclude "*.work" --exclude ./corpus .' |
#        tar -xf - -C from-fsx) && FETCHED=yes
#    [ "$FETCHED" ] && helm uninstall slurm -n slurm --wait
#    [ "$FETCHED" ] && kubectl delete namespace slurm    # with both claims, and so both disks
#    kubectl get persistentvolumes                       # wait until they are gone
#    [ "$FETCHED" ] && aws ecr delete-repository --repository-name everyrank-slurmd --force
#    [ "$FETCHED" ] && aws cloudformation delete-stack --stack-name "$STACK"    # HyperPod, EKS, VPC
#    [ "$FETCHED" ] && aws cloudformation wait stack-delete-complete --stack-name "$STACK"
#
# If you made the HyperPod cluster outside a stack, delete it with ``aws sagemaker delete-cluster``.
#
# What has run
# ------------
#
# :doc:`The status page </guides/status>` says what these records mean, and what has not run.
# The commands above and HyperPod's part in a replacement have never run: they come from the
# documentation of AWS and Slinky. The Slurm of the records is older than Slinky's.
#
# .. records::
#
# What goes wrong
# ---------------
#
# ``the chart does not know these values``
#    A key is misspelt, or is from another version. Values for Slinky 0.3, as in many samples, have
#    ``compute.nodesets`` and do not work with this chart.
#
# ``Insufficient nvidia.com/gpu``
#    A compute pod is ``Pending``: the device plugin is missing, or another pod has the GPU.
#
# ``didn't match Pod's node affinity/selector``
#    The machines are of another type, or HyperPod's health checks are still running. See ``kubectl
#    get nodes -L node.kubernetes.io/instance-type,sagemaker.amazonaws.com/node-health-status``.
#
# ``pod has unbound immediate PersistentVolumeClaims``
#    FSx takes some minutes. If it takes more, ``kubectl -n slurm describe pvc fsx`` names the
#    cause, such as a security group that does not let Lustre's port 988 through.
#
# ``Invalid generic resource (gres) specification``
#    Slurm knows of no GPU. It needs ``GresTypes``, ``gres.conf`` and the node set's ``Gres``.
#
# ``The NVIDIA driver on your system is too old``
#    The image's torch is built for CUDA 13. Update the cluster's software, or install a build for
#    the nodes' driver in the Dockerfile.
#
# A compute pod stays ``Terminating``
#    Its machine is dead, and its successor needs its name. If that lasts over half an hour, run
#    ``kubectl -n slurm delete pod slurm-worker-gpu-2 --grace-period=0 --force``.
#
# The job waits for ever after a node was replaced
#    The node is still ``down`` in ``sinfo -R``, because ``ReturnToService`` is not 2. Run
#    ``scontrol update nodename=gpu-2 state=resume``.
#
# Read next
# ---------
#
# :doc:`Train on Slurm </recipes/slurm/main>` explains the job script, and :doc:`FSDP
# </intermediate/fsdp/main>` the sharding. :doc:`KubeRay </recipes/kuberay/main>` trains on
# Kubernetes without Slurm.

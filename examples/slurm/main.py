"""
Train on Slurm
==============

Slurm is the scheduler of most university and company GPU clusters. You give it a job script, it
lends you nodes for a limited time, and it may take them back early. This recipe writes one
multi-node script that runs one of our trainers, your edited copy of one, or :doc:`any torchrun
script of yours </guides/own-code>`, and keeps coming back until the training is done. It submits
nothing: you do that.

.. diagram:: slurm

   sbatch runs the script on the first node. Its srun starts one torchrun on each node, and each
   torchrun starts a rank for each GPU. The ranks save to a shared disk, and a job that is queued
   again resumes from there.

What you need
-------------

- A disk that all nodes share and that supports ``flock``. Here it is ``/shared``.
- On that disk, your data and :doc:`an environment with everyrank </guides/install>`, or a
  container image that has one.
- The partition (a named group of nodes) and the account that you may use. ``sinfo -o "%P %l %c
  %G"`` lists each partition's time limit, CPUs and GPUs.

The cluster charges your account for all that the job holds, busy or idle, and again after each
requeue. Waiting in the queue is free.

Write the script
----------------

.. code-block:: bash

   everyrank run slurm --name books --nodes 4 --gpus-per-node 8 --gpu H100 --minutes 240 \\
       --shared /shared --python /shared/venv/bin/python --out /shared/jobs/books \\
       -- --preset gpu --fsdp 8 --data /shared/corpus

The flags after ``--`` are the trainer's. Those that it would refuse on that many ranks are refused
now, and not after hours in the queue. So is a job that is too large for the ``--gpu``. The default
is the :doc:`language model </recipes/language_model/main>`. :doc:`Your own code
</guides/own-code>` takes ``--trainer DIR`` or ``--script FILE``.

The job runs a copy of your code, in ``program/``. ``JOB.md``, beside it, has each command that is
left to run. The recipe fills in the top of this file, which you can also edit by hand:

.. literalinclude:: /everyrank/recipes/job.sbatch
   :language: bash

Three programs start each other. ``sbatch`` runs the script once, on the first node. ``srun`` runs
one task on each node, and that task, ``torchrun``, starts one rank for each GPU. So ask for one
task on each node: with 8 tasks and 8 GPUs, a node would run 64 ranks. The ``torchrun`` processes
find each other at the first node and number themselves, which is called the rendezvous, so no node
needs a ``--node-rank``. Each start begins with :doc:`everyrank doctor </guides/doctor>`, which
tests the GPUs, the network and the disk before the trainer depends on them.

If your code has a ``requirements.txt``, the job first installs what ``--python`` lacks of it. That
goes into an environment of the job's own, and yours stays as it is.
"""

import everyrank.launch.early  # before torch, this starts the ranks sooner

# isort: split
import containers
import everyrank
from everyrank import recipes
from everyrank.flags import number
from everyrank.recipes import slurm, slurm_steps

parser = recipes.job_flags(default_trainer="language_model")
add = parser.add_argument_group("the job").add_argument
add("--nodes", type=number(int, 1, 1024), default=4, metavar="N", help="default: 4")
add("--gpus-per-node", type=number(int, 0, 16), default=8, metavar="N", help="0: one CPU rank")
add("--gpu", type=recipes.gpu_name, metavar="NAME", help="such as H100: the job must fit it")
add("--cpus-per-node", type=number(int, 1, 1024), metavar="N", help="default: 4 for each rank")
add("--minutes", type=number(int, 1, 525_600), default=240, metavar="N", help="the time limit")
add("--save-seconds", type=number(int, 1, 65_535), default=300, metavar="S", help="for a save")
add("--shared", type=recipes.cluster_path, default="/shared", metavar="DIR", help="on all nodes")
add("--python", type=slurm.word, default="python", metavar="PATH", help="on the nodes")
add("--interface", type=slurm.word, metavar="NAME", help="the network for NCCL and gloo")
add("--container", type=slurm.word, metavar="IMAGE", help="for Pyxis, or a .sif for Apptainer")
run = everyrank.start("slurm", world_sizes=(2,), flags=parser, driver=True)
flags = run.flags

gpus, ranks_per_node = flags.gpus_per_node, max(flags.gpus_per_node, 1)
world_size = flags.nodes * ranks_per_node
workload = recipes.named_workload(flags)
gpu_preset = ["--preset", "gpu", "--data", f"{flags.shared}/data"]
arguments = workload.arguments(default=gpu_preset if workload.has_preset("gpu") else [])
config = workload.config(arguments, world_size)  # None for a script, whose flags we cannot check
slurm.require_full_paths(workload, config, run.out)
if flags.container and config:
    slurm.require_inside(flags.shared, config, workload)
interfaces = ["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"] if flags.interface else []
job = slurm.SlurmJob(
    name=flags.name,
    nodes=flags.nodes,
    gpus=gpus,
    cpus=flags.cpus_per_node or 4 * ranks_per_node,
    minutes=flags.minutes,
    save_seconds=flags.save_seconds,
    python=flags.python,
    out=f"{flags.shared}/{flags.name}",
    workload=workload,
    requirements=workload.requirements(config),
    arguments=arguments,
    variables=dict.fromkeys(interfaces, flags.interface) | dict(flags.env),
    secrets=flags.secret,
    container=containers.srun_words(flags.container, flags.shared, gpus) if flags.container else [],
)
slurm.refuse_mistakes(job, run.out)
if job.device_type == "cuda":
    recipes.require_fit(workload, arguments, world_size, flags.gpu)
    recipes.simulate(flags, workload, arguments, flags.nodes, gpus, flags.gpu)
if run.out.is_relative_to(flags.shared):
    steps = slurm_steps.steps(job, config, str(run.out))
else:
    steps = [slurm_steps.LOG_IN, *slurm_steps.steps(job, config)]
recipes.ship(run, workload, slurm.files(job), steps)
script = run.out / "job.sbatch"
print(f"Wrote {script}")

# %%
# Rehearse it
# -----------
#
# A mistake in a job script costs a wait in the queue, so find it here. ``read_back`` runs the
# written file in bash, with stand-ins for Slurm's commands, and hands the words that ``srun`` got
# to ``torchrun``'s own parser. Then the trainer and the flags that the file names run on 2 local
# ranks, with a small model, and so do those that you named.

launch = slurm.read_back(script)[-1]
torchrun = launch.torchrun
print(f"{torchrun.nnodes} nodes × {torchrun.nproc_per_node} ranks meet at {torchrun.rdzv_endpoint}")
run.check("ranks that the script starts", launch.ranks, equals=world_size)
by_name = torchrun.rdzv_endpoint.startswith(f"{slurm.FIRST_NODE}:")
run.check("the nodes meet at the first one's name", by_name, equals=True)
run.check("the nodes number themselves", torchrun.rdzv_backend == "c10d", equals=True)
unchanged = launch.arguments == arguments + job.added_arguments
run.check("the trainer gets your flags unchanged", unchanged, equals=True)

rehearsed = recipes.compare_rehearsals(
    run, named=(workload, arguments), written=(launch.workload, launch.arguments)
)

# %%
# The points lie on the curve: nothing was lost or changed on the way through the script.

if rehearsed:
    recipes.show_losses(run, "from job.sbatch")
run.finish()

# %%
# Submit, watch and fetch
# -----------------------
#
# Submit from a shared folder, since the log goes there. Options on the command line override the
# script's, so give the partition and the account there, and ``--mem`` if you share nodes:
# ``--mem=0`` asks for all of a node's memory.
#
# .. code-block:: bash
#
#    cd /shared/jobs/books
#    sbatch --partition gpu --account my-lab job.sbatch   # prints the job's number, say 4711
#    squeue --me                                          # waiting or running, and why
#    tail -f books-4711.out                               # all ranks, over all starts
#    grep -F '[rank 9]' books-4711.out                    # one rank
#
# The results are in ``/shared/books``, which is ``--shared`` and ``--name``. What may hold your
# training data is kept apart from them, in ``/shared/books.work``:
#
# ================================= ===============================================================
# ``books/model.safetensors``       the weights, once the job is ``COMPLETED``
# ``books/metrics.jsonl``           the loss at each step. ``run.json`` has the checks
# ``books/checkpoints/``            what the next start resumes from
# ``books.work/logs/4711/start-0/`` each rank's output, and after a hang the flight recorder's dumps
# ``books.work/cache/``             the prepared data
# ``books.work/huggingface/``       downloads, unless your shell or ``--env`` sets ``HF_HOME``
# ================================= ===============================================================
#
# To stop, run ``scancel 4711``. The job does not come back, and its nodes are free at once. To
# fetch the result, run this on your own machine:
#
# .. code-block:: bash
#
#    ssh me@cluster tar -C /shared -cf - --exclude books/checkpoints books | tar -xf -
#
# Once it loads there, you may delete ``books/checkpoints`` and ``books.work``, which count against
# your quota. What a ``--script`` writes to a relative path is in the job's ``program/``.
#
# When the job is interrupted
# ---------------------------
#
# To requeue a job is to put it back in the queue under the same number. The script then runs again
# from its first line, and the trainer resumes from its newest checkpoint.
#
# The time limit is near
#    ``--save-seconds`` before it, Slurm sends the script USR1. The ranks save, and the script
#    requeues the job. Allow for two steps and a save. In torch 2.11, ``torchrun`` waits only 30
#    seconds for them, whatever you allow.
#
# Another job preempts yours
#    That is, it has a higher priority and takes your nodes. If the partition has a ``GraceTime``,
#    the ranks save first. Without one, count on the last regular checkpoint only. The job comes
#    back if the partition's ``PreemptMode`` is ``REQUEUE``.
#
# A node is lost
#    You lose the steps since the last checkpoint. ``srun`` waits for the silent node until Slurm
#    declares it down, by default after five minutes, and requeues the job. A job that starts in
#    those minutes may be given the dead node. So if a node does not answer, the script requeues
#    the job, up to three times.
#
# The trainer fails
#    If this start saved a checkpoint, the job gets another. Otherwise it ends as ``FAILED``, so a
#    bug cannot burn your account in a loop. Fix it, and submit the same script again to resume. A
#    ``--script`` that fails is never queued again. To find the first cause and its rank, run
#    :doc:`everyrank diagnose </guides/diagnose>` on the job's log.
#
# On GPUs and on several machines
# -------------------------------
#
# With ``--gpus-per-node`` above 0, the script passes ``--device cuda``, so a rank that sees no GPU
# stops the job and does not train on its CPU. If the nodes have several networks, name the one
# that joins them, as in ``--interface ib0``. ``NCCL_DEBUG=INFO`` in ``variables`` makes NCCL say
# which it took.
#
# ``--container`` runs each node's ``torchrun`` in an image that has bash and everyrank, with
# ``--shared`` mounted. ``--python`` is then a path inside the image, and a job with code of your
# own must be submitted from a folder under ``--shared``.
#
# .. code-block:: bash
#
#    --container 'registry.example.com#team/train:1'   # Pyxis, NVIDIA's plug-in for srun
#    --container /shared/images/train.sif              # Apptainer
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
# ``Requested node configuration is not available``
#    No node of the partition has that many GPUs or CPUs. Compare with ``sinfo -o "%P %c %G"``.
#
# ``ask for one task on each node``
#    ``--ntasks`` or ``--ntasks-per-node`` was set to the number of GPUs. Leave both as they are.
#
# ``is missing. Submit from the job's folder``
#    The job runs your own code, and ``program/`` is not in the folder where you ran ``sbatch``.
#
# ``is not set. Export it in the shell that runs sbatch``
#    The job lacks a ``--secret``. If you did export it, your cluster hands on no variables by
#    default: add ``--export=ALL`` after ``sbatch``.
#
# ``pip could not install``
#    The nodes have no internet, or pip's own error is above. ``JOB.md`` has the command that
#    installs from the login node.
#
# The job fails at once, and there is no log
#    Slurm could not open the log. Submit from a folder that the nodes see, with no ``%`` in its
#    path. If you changed ``--output``, make its folder first: before 23.02, Slurm does not.
#
# ``SLURM_MEM_PER_CPU, SLURM_MEM_PER_GPU, and SLURM_MEM_PER_NODE are mutually exclusive``
#    You submitted from inside another job, such as an interactive one, and this job inherited its
#    variables. Submit from the login node.
#
# ``gloo would listen on loopback``
#    Each node finds its own name at a loopback address in ``/etc/hosts``, and tells the others to
#    connect there. Give ``--interface``.
#
# ``is not shared``
#    ``--shared`` is a disk that each node has for itself, such as ``/tmp``.
#
# ``no GPU is visible to``
#    The job was given none, the node's driver is broken, or the container hides them.
#
# ``this start saved no checkpoint, so the job is not queued again``
#    The real error is higher up in the log, above ``torchrun``'s tracebacks. If there is none, the
#    time limit came while the trainer prepared its data or compiled: raise ``--minutes``.
#
# ``another run is using``
#    Two jobs have the same ``--name``. If ``squeue --me`` shows no other, and a node was just lost,
#    the NFS server still holds that node's lock. Delete ``.lock`` among the results, and submit
#    again.
#
# ``DUE TO TIME LIMIT``
#    The save did not end in time, and Slurm does not requeue such a job. Raise ``--save-seconds``
#    and submit again.
#
# ``unrecognized option '--auto-resume``
#    That option of ``srun`` exists only on HyperPod's own Slurm. This script does not need it.
#
# Read next
# ---------
#
# :doc:`Slinky on HyperPod </recipes/hyperpod_slinky/main>` runs the same script inside Kubernetes.
# :doc:`Fault tolerance </advanced/fault_tolerance/main>` says how often to save.

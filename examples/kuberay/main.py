"""
Train on Kubernetes with KubeRay
================================

Your GPUs are in a Kubernetes cluster, and you want to pay for them only while you train. **Ray**
runs Python functions across machines, and **Ray Train** uses it to start ranks and to restart them
after a failure. **KubeRay** runs Ray on Kubernetes: you hand it a **RayJob**, and it builds a Ray
cluster, runs your command there and removes the cluster. This recipe runs one of our
trainers that way, or :doc:`your own trainer or torchrun script </guides/own-code>`. If you have no
use for Kubernetes or Ray otherwise, :doc:`another platform </guides/platforms>` has fewer parts.

.. diagram:: kuberay

   The KubeRay operator turns a RayJob into a head pod, whose autoscaler adds worker pods. Each
   worker runs a rank and reports to Ray Train on the head. All pods mount one shared volume.

A **pod** is what Kubernetes places on a node: one or more containers. Ray's **head** pod runs your
command and needs no GPU. Its **worker** pods hold the ranks.

Make a cluster
--------------

You need ``kubectl``, Helm and Docker, and the tools that your platform's tab names. In a cloud you
also need a GPU quota. Keep one terminal open: later commands use the variables that these set.

Three things make a GPU usable: NVIDIA's driver on the node, the **device plugin**, which offers it
to Kubernetes as the resource ``nvidia.com/gpu``, and a pod that asks for that resource. A **taint**
keeps every pod that does not tolerate it off the GPU nodes, so that they can be removed when no job
runs.

.. tab-set::

   .. tab-item:: GKE
      :sync: gke

      You need ``gcloud``, logged in and with a project set, and its ``gke-gcloud-auth-plugin``. GKE
      installs the driver and the device plugin, and taints the GPU nodes. The pool grows from no
      nodes when a pod asks for a GPU, and shrinks again.

      .. code-block:: bash

         gcloud services enable container.googleapis.com file.googleapis.com \\
             artifactregistry.googleapis.com
         gcloud container clusters create everyrank --location us-central1-a \\
             --machine-type e2-standard-8 --num-nodes 1 --addons GcpFilestoreCsiDriver
         gcloud container node-pools create gpus --cluster everyrank --location us-central1-a \\
             --machine-type g2-standard-8 \\
             --accelerator type=nvidia-l4,count=1,gpu-driver-version=latest \\
             --num-nodes 0 --enable-autoscaling --min-nodes 0 --max-nodes 4

         # A registry for the image.
         gcloud artifacts repositories create everyrank --location us-central1 \\
             --repository-format docker
         gcloud auth configure-docker us-central1-docker.pkg.dev
         PROJECT=$(gcloud config get-value project)
         IMAGE=us-central1-docker.pkg.dev/$PROJECT/everyrank/ray:1

   .. tab-item:: EKS
      :sync: eks

      You need ``aws``, with credentials, and ``eksctl``, which picks a machine image with the
      driver and installs the device plugin.

      .. literalinclude:: /examples/kuberay/eksctl.yaml
         :language: yaml
         :caption: eksctl.yaml

      .. code-block:: bash

         export AWS_REGION=us-west-2
         everyrank copy kuberay recipe    # for eksctl.yaml
         eksctl create cluster -f recipe/eksctl.yaml

         # A registry for the image.
         REPOSITORY=$(aws ecr create-repository --repository-name everyrank-ray \\
             --query repository.repositoryUri --output text)
         aws ecr get-login-password |
             docker login --username AWS --password-stdin "${REPOSITORY%%/*}"
         IMAGE=$REPOSITORY:1

         # The shared disk.
         EFS=$(aws efs create-file-system --encrypted --query FileSystemId --output text)
         until aws efs describe-file-systems --file-system-id $EFS | grep -q available; do
             sleep 5
         done
         SUBNET=$(aws eks describe-nodegroup --cluster-name everyrank --nodegroup-name gpus \\
             --query 'nodegroup.subnets[0]' --output text)
         GROUP=$(aws eks describe-cluster --name everyrank \\
             --query cluster.resourcesVpcConfig.clusterSecurityGroupId --output text)
         TARGET=$(aws efs create-mount-target --file-system-id $EFS --subnet-id $SUBNET \\
             --security-groups $GROUP --query MountTargetId --output text)

      These two GPU nodes are billed from now on, and the group does not grow or shrink by itself.
      Install the Kubernetes Cluster Autoscaler, or resize it yourself:
      ``eksctl scale nodegroup --cluster everyrank --name gpus --nodes 0``.

   .. tab-item:: kind, on CPUs
      :sync: kind

      You need ``kind``, which runs Kubernetes in Docker on your own machine, at no cost. The job's
      pods ask for 4 CPUs and 9 GiB, so give Docker 6 and 12. Keep to one node: the volume is a
      folder on it.

      .. code-block:: bash

         kind create cluster
         IMAGE=everyrank-ray:cpu

On a cluster of your own, install the driver and the plugin with NVIDIA's GPU Operator, and adapt
``storage.yaml`` below to your shared disk. Wherever GPU nodes are up, this must show their GPUs:

.. code-block:: bash

   kubectl describe nodes | grep -E '^Name:|nvidia.com/gpu'

Then install KubeRay's **operator**, the program that acts on RayJobs:

.. code-block:: bash

   helm repo add kuberay https://ray-project.github.io/kuberay-helm/
   helm install kuberay-operator kuberay/kuberay-operator --version 1.7.0

The job
-------

Two autoscalers work in turn. Ray Train asks for GPUs, so Ray's autoscaler adds worker pods. Those
fit on no node, so the cloud's autoscaler adds nodes. The head and the workers mount the same
**claim**, which is Kubernetes' handle on a volume: a pod's own disk is lost with the pod.

.. literalinclude:: /examples/kuberay/rayjob.yaml
   :language: yaml
   :caption: rayjob.yaml

For kind, the recipe makes the pods smaller, and gives each worker one CPU in place of the GPU.

.. dropdown:: The shared volume on each platform

   .. literalinclude:: /examples/kuberay/storage-gke.yaml
      :language: yaml
      :caption: storage-gke.yaml

   .. literalinclude:: /examples/kuberay/storage-eks.yaml
      :language: yaml
      :caption: storage-eks.yaml

   .. literalinclude:: /examples/kuberay/storage-kind.yaml
      :language: yaml
      :caption: storage-kind.yaml

   .. literalinclude:: /examples/kuberay/files.yaml
      :language: yaml
      :caption: files.yaml

Ray Train in place of torchrun
------------------------------

The **entrypoint** is the command that the head runs. Here it is ``train.py``, which asks Ray Train
for the workers, and sets how long to wait for them and how often to restart them:

.. literalinclude:: /examples/kuberay/train.py
   :pyobject: fit

Ray sets ``RANK`` and the other variables that ``torchrun`` would. Each rank runs the preflight
check, ``everyrank doctor``, and then the trainer's own ``main``, or your script:

.. literalinclude:: /examples/kuberay/train.py
   :pyobject: one_rank

At each of the trainer's checkpoints, the ranks report it to Ray with that step's metrics. The last
report has the exported model and its held-out scores, and is what ``fit`` returns. Ray keeps only
the metrics that come with a checkpoint. ``metrics.jsonl`` has every step.

.. literalinclude:: /examples/kuberay/train.py
   :pyobject: report

A loop that is written for Ray uses the process group that Ray has made. A ``torchrun`` script calls
``init_process_group`` itself, as the trainers do, so ``hand_over`` ends Ray's group first. A script
reports nothing to Ray, and Ray restarts it all the same.

Fill in the files
-----------------

.. tab-set::

   .. tab-item:: GKE
      :sync: gke

      .. code-block:: bash

         PLATFORM=(--platform gke)
         everyrank run kuberay --out job "${PLATFORM[@]}" --image "$IMAGE" \\
             --name pets --workers 4 -- --preset finetune --data /shared/photos

   .. tab-item:: EKS
      :sync: eks

      .. code-block:: bash

         PLATFORM=(--platform eks --efs "$EFS")
         everyrank run kuberay --out job "${PLATFORM[@]}" --image "$IMAGE" \\
             --name pets --workers 2 -- --preset finetune --data /shared/photos

   .. tab-item:: kind, on CPUs
      :sync: kind

      .. code-block:: bash

         PLATFORM=(--platform kind)
         everyrank run kuberay --out job "${PLATFORM[@]}" --image "$IMAGE" \\
             --name pets --workers 2 -- --steps 1000 --data /shared/photos

The flags after ``--`` are those of the trainer, by default the :doc:`image classifier
</recipes/image_classifier/main>`. For other code, add ``--trainer language_model`` or ``--trainer
DIR``, or see `Run a script of your own`_. ``job/JOB.md`` has each command that is left to run.

Tell the recipe the pool's size with ``--gpus-per-node`` and ``--max-nodes``, and its GPU with
``--gpu``, and it refuses a job that could never fit. It needs neither Ray nor a cluster, and
submits nothing. This is the program, run with its defaults:
"""

import everyrank.launch.early  # before torch, this starts the ranks sooner

# isort: split
import check
import entrypoint
import everyrank
import job_steps
import manifests
from everyrank import recipes
from everyrank.recipes import kubernetes, note

run = everyrank.start("kuberay", world_sizes=(2,), flags=manifests.parser(), driver=True)
flags = run.flags
workload = recipes.named_workload(flags)
default = ["--steps", "1000", "--checkpoint-every", "250", "--augment"]
is_default = workload == recipes.installed_trainer(entrypoint.DEFAULT_TRAINER)
given = workload.arguments(default if is_default else [], also_set=["--device"])

rayjob, storage = manifests.rayjob(flags, workload, given), manifests.storage(flags)
check.refuse_mistakes(rayjob, workload)
if flags.platform != "kind":
    gpu = flags.gpu or manifests.DEFAULT_GPUS[flags.platform]
    recipes.require_fit(workload, given, flags.workers, gpu)
    recipes.simulate(flags, workload, given, flags.workers, 1, gpu)  # each pod is a host to NCCL
workload.refuse_paths_of_this_machine(flags.mount)
config = workload.config(given, flags.workers)
files = manifests.image_files(workload.requirements(config))
files |= {"rayjob.yaml": kubernetes.dump([rayjob]), "storage.yaml": kubernetes.dump(storage)}
steps = job_steps.steps(flags, rayjob, workload, config)
recipes.ship(run, workload, files, steps, sent_whole=recipes.PROGRAM)
(run.out / recipes.PROGRAM).mkdir(exist_ok=True)  # Docker copies it, also when it is empty
note.warn_of_lost_outputs(workload, flags.mount)
print(f"Wrote rayjob.yaml and storage.yaml for {flags.platform}, and the image's files")

# %%
# Kubernetes checks a RayJob's field names and types, and little else. It accepts an unknown
# ``submissionMode``, ``minReplicas`` above ``maxReplicas``, a missing entrypoint and half a GPU.
# ``refuse_mistakes`` catches those, and also pods with no GPU or no toleration, a folder that is
# not shared, and trainer flags that cannot work on that many ranks. After you edit a manifest by
# hand, run it yourself: ``everyrank copy kuberay recipe``, then ``python recipe/check.py FILE``.
#
# The rehearsal
# -------------
#
# Read the entrypoint back from the file, as ``train.py`` will. Then run the trainer on two local
# ranks twice, cut down to a few steps: as the file names it, and as you did.

(written,) = kubernetes.load(run.out / "rayjob.yaml")
job = entrypoint.read(written["spec"]["entrypoint"])
print(f"{job.workers} ranks on {job.device} will write to {job.out}")
out = f"{flags.mount}/{flags.name}"
added = ["--device", job.device, "--out", out] if workload.is_trainer else []
run.check("the trainer gets the flags that you gave", job.arguments == given + added, equals=True)

shipped = entrypoint.workload_of(job, run.out)
rehearsed = recipes.compare_rehearsals(
    run, named=(workload, given), written=(shipped, job.arguments)
)

# %%
# The dots lie on the line: nothing was lost or changed on the way through the manifest.

if rehearsed:
    recipes.show_losses(run, "from rayjob.yaml")
run.finish()

# %%
# On GPUs and on several machines
# -------------------------------
#
# **Build the image.** Ray's images have no PyTorch, and the ``ray-ml`` images of older guides are
# no longer made. PyPI's torch 2.14 uses CUDA 13, which needs driver 580 or newer. For an older
# driver, set ``TORCH_INDEX`` to a matching build.
#
# .. literalinclude:: /examples/kuberay/Dockerfile
#    :language: docker
#
# .. code-block:: bash
#
#    (cd job && curl -fLO WHEEL_URL)    # everyrank's wheel, from this site
#
# For GKE and EKS:
#
# .. code-block:: bash
#
#    docker build --platform linux/amd64 -t "$IMAGE" job
#    docker push "$IMAGE"
#
# For kind, with no ``--platform``, the image suits your own machine, which may be an Arm Mac:
#
# .. code-block:: bash
#
#    docker build --build-arg KIND=cpu \
#        --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu -t "$IMAGE" job
#    kind load docker-image "$IMAGE"
#
# **Submit.** The third command copies your photos, and the last starts the job.
#
# .. code-block:: bash
#
#    kubectl apply -f job/storage.yaml
#    kubectl wait --for condition=Ready --timeout 15m pod/files
#    kubectl cp ~/photos files:/shared/photos
#    kubectl apply --dry-run=server -f job/rayjob.yaml
#    kubectl apply -f job/rayjob.yaml
#
# **Watch, and fetch the results.** Expect minutes before the first step, while nodes start and pull
# the image. Ray's dashboard can run any code, so forward its port, and never publish it. It asks
# for the token that KubeRay has put in a secret.
#
# .. code-block:: bash
#
#    kubectl get rayjob pets --watch
#    kubectl get pods
#    kubectl logs --follow job/pets
#    CLUSTER=$(kubectl get rayjob pets -o jsonpath='{.status.rayClusterName}')
#    kubectl get secret $CLUSTER -o jsonpath='{.data.auth_token}' | base64 -d
#    kubectl port-forward service/pets-head-svc 8265    # then open http://127.0.0.1:8265
#    kubectl cp files:/shared/pets runs/pets
#
# That folder is the trainer's usual ``--out``. ``ray/`` in it has Ray's last two checkpoints. The
# prepared data, downloads and the flight recorder's dumps are apart, in ``/shared/pets.work``.
#
# **Recover.** When a worker dies, Ray Train stops the others, waits for a new pod and starts all
# the ranks again, up to three times. The trainer resumes from its newest whole checkpoint. It gets
# no signal to save first, so you lose up to ``--checkpoint-every`` steps. If the head dies, or the
# job passes ``--hours``, the RayJob fails. Delete it and apply it again: the same ``--name`` has
# the same folder, so it resumes. Give a new run a new name. To find why a job failed, save its
# log with ``kubectl logs job/pets > job.log``, and run :doc:`everyrank diagnose </guides/diagnose>`
# on that file.
#
# Run a script of your own
# ------------------------
#
# :doc:`Any torchrun script </guides/own-code>` goes into the image with its modules, so the image
# needs a new tag. The job copies that code to ``/shared/mine.program`` and starts it there, so what
# it writes to a relative path outlasts its pod.
#
# .. code-block:: bash
#
#    IMAGE=${IMAGE%:*}:mine-1
#    everyrank run kuberay --out job "${PLATFORM[@]}" --image "$IMAGE" \
#        --name mine --script train.py --secret HF_TOKEN -- --out /shared/mine
#
# Build the image again, and push or load it, with the commands above. The workers get the token
# from a Kubernetes Secret, so it is in no file of the job's. Run the last command when the job has
# ended. It leaves out the script's ``data``, if you copied that there.
#
# .. code-block:: bash
#
#    read -rs HF_TOKEN    # paste it
#    kubectl create secret generic mine-secrets --from-file=HF_TOKEN=<(printf %s "$HF_TOKEN")
#    kubectl apply -f job/storage.yaml -f job/rayjob.yaml
#    kubectl get rayjob mine --watch
#    kubectl exec files -- tar -C /shared -cf - --exclude mine.program/data mine mine.program |
#        tar -xf -
#
# Tear down
# ---------
#
# The Ray cluster ends a minute after the job. The rest is billed until you delete it: the
# Kubernetes control plane, the CPU node, GPU nodes that have not been scaled away, the volume, the
# image in your registry and, on EKS, a NAT gateway. The volume has every job's results. So these
# commands first copy it to ``from-volume``, without your photos and the caches, and delete it only
# if that worked.
#
# .. code-block:: bash
#
#    kubectl delete rayjobs --ignore-not-found pets mine
#    FETCHED=
#    mkdir -p from-volume
#    (set -o pipefail
#        kubectl exec files -- tar -C /shared -cf - --exclude '*.work' --exclude ./photos . |
#        tar -xf - -C from-volume) && FETCHED=yes
#    [ "$FETCHED" ] && kubectl delete -f job/storage.yaml    # on GKE, with the volume's files
#
# .. tab-set::
#
#    .. tab-item:: GKE
#       :sync: gke
#
#       First see that ``gcloud filestore instances list`` no longer shows the volume.
#
#       .. code-block:: bash
#
#          [ "$FETCHED" ] && gcloud container clusters delete everyrank --location us-central1-a
#          gcloud artifacts repositories delete everyrank --location us-central1
#
#    .. tab-item:: EKS
#       :sync: eks
#
#       The mount target takes a minute to go. Until then the file system cannot be deleted, and
#       would go on being billed.
#
#       .. code-block:: bash
#
#          [ "$FETCHED" ] && aws efs delete-mount-target --mount-target-id $TARGET
#          while [ "$FETCHED" ] &&
#              aws efs describe-mount-targets --file-system-id $EFS | grep -q $TARGET; do
#              sleep 5
#          done
#          [ "$FETCHED" ] && aws efs delete-file-system --file-system-id $EFS
#          aws ecr delete-repository --repository-name everyrank-ray --force
#          [ "$FETCHED" ] && eksctl delete cluster -f recipe/eksctl.yaml
#
#    .. tab-item:: kind, on CPUs
#       :sync: kind
#
#       .. code-block:: bash
#
#          [ "$FETCHED" ] && kind delete cluster
#
# What has run
# ------------
#
# :doc:`The status page </guides/status>` says what these records mean, and what has not run.
# The commands for GKE, EKS and kind have never run: they come from their documentation.
#
# .. records::
#
# What goes wrong
# ---------------
#
# ``The worker group startup timed out after 1200.0 seconds``
#    The workers did not come within ``--wait``. ``kubectl describe pod`` on a pending worker says
#    why, while the job still waits. With Ray's defaults, this is only a warning, repeated for ever.
#
# ``Insufficient cluster resources to launch training workers``
#    ``maxReplicas`` pods hold fewer GPUs than ``--workers``. ``check.py`` finds this beforehand.
#
# ``Insufficient nvidia.com/gpu``, ``untolerated taint``
#    A worker pod is pending. The pool is at its limit or your quota is, the device plugin is not
#    running, or the nodes have a taint that the pod does not name.
#
# ``no GPU is visible to``
#    Ray counts a GPU that torch cannot use. Run ``nvidia-smi`` in the worker pod, and compare its
#    CUDA version with torch's. The job stops here, and does not train on CPUs at a GPU's price.
#
# ``Token authentication is enabled but no authentication token was found``
#    Ray 2.61 needs a token by default, and KubeRay 1.7.0 makes one only if the manifest has
#    ``authOptions: {mode: token}``. Manifests written for an older Ray lack it.
#
# ``this worker does not see the head's --out``, ``Unable to set up cluster storage``
#    The folder is on each pod's own disk. Mount one ``ReadWriteMany`` claim in every pod. The
#    second message is Ray's, which a loop of your own gets only at its first checkpoint.
#
# ``another run is using``
#    Another job has the same folder, or an earlier job's machine died and NFS still keeps its lock.
#    If no other job runs, remove it: ``kubectl exec files -- rm /shared/pets/.lock``. Restarts
#    within one job do that themselves.
#
# ``holds other code than this job was written for``
#    The pods have an older image. A node does not pull a tag that it has, so give ``--image`` a new
#    one, then build and push again.
#
# ``CreateContainerConfigError``
#    A worker pod lacks the Secret of a ``--secret``. ``JOB.md`` has the command that makes it.
#
# ``PreRunningDeadlineExceeded``
#    The head did not start within ``--wait``. ``kubectl describe pod`` says why while it waits:
#    often the nodes cannot pull the image, or you have not applied ``storage.yaml``.
#
# ``trying to initialize the default process group twice!``
#    Your training function calls ``init_process_group``, and Ray Train already has.
#
# ``no matches for kind "RayJob" in version "ray.io/v1"``
#    The operator is not installed in the cluster that ``kubectl`` points to.
#
# ``metadata.annotations: Too long``
#    You applied KubeRay's resource definitions by hand. Add ``--server-side``.
#
# A dollar sign in the entrypoint is lost or changed
#    Kubernetes expands ``$(NAME)`` and ``$$``, even in quotes, and then bash reads the line. This
#    recipe writes each ``$`` so that neither touches it.
#
# Read next
# ---------
#
# :doc:`Four platforms </guides/platforms>` compares KubeRay with the others.
# :doc:`Fault tolerance </advanced/fault_tolerance/main>` shows what a restart must restore.

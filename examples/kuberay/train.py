"""The RayJob's entrypoint: Ray Train starts the ranks, and each runs the code that was named."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from argparse import Namespace
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import ray.train
import torch.distributed as dist
from ray.train import Checkpoint, CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

import entrypoint
import locks
import volume
from everyrank import BadInput, CheckFailed, doctor
from everyrank.launch import store
from everyrank.training.cache import default_cache


def hand_over() -> dist.TCPStore | None:
    """Ray has made a process group, and your code makes its own. Leave what torchrun would."""
    address = os.environ["MASTER_ADDR"]
    server = store.host(address, timedelta(minutes=10)) if dist.get_rank() == 0 else None
    port = [server.port if server else 0]
    dist.broadcast_object_list(port)
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(store.variables(address, port[0]))
    return server


def report(folder: Path, metrics: dict[str, float]) -> None:
    """Every rank must report, or the others wait for it. Rank 0 has Ray copy the checkpoint."""
    if ray.train.get_context().get_world_rank() == 0:
        ray.train.report(metrics, Checkpoint.from_directory(folder))
    else:
        ray.train.report({})


def report_the_model(out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        metrics = {}
        if ray.train.get_context().get_world_rank() == 0:
            for file in out.glob("[!.]*"):  # the weights, in one file or many, and their settings
                if file.is_file():
                    Path(folder, file.name).symlink_to(file)  # a pod's own disk may be too small
            run_json = json.loads((out / "run.json").read_bytes())
            metrics = {
                "step": run_json["steps"],
                "status": run_json["status"],
                **run_json["metrics"],
            }
        report(Path(folder), metrics)


def one_rank(job: Namespace, folder: Path, job_id: str) -> None:
    if not (job.out / "ray").is_dir():  # the head has made it. Ray would look only at a checkpoint
        raise RuntimeError(f"this worker does not see the head's --out, {job.out}.")
    workload = entrypoint.workload_of(job, folder)  # in this pod's own image
    entry = workload.entry
    if not workload.is_installed:
        entry = volume.copy_of(entry, folder, job.out)
        os.chdir(entry.parent)
    if dumps := os.environ.get("TORCH_FR_DUMP_TEMP_FILE"):  # torch does not make its folder
        Path(dumps).parent.mkdir(parents=True, exist_ok=True)
    config = workload.config(job.arguments, job.workers)  # None for a script
    # Not dist.get_rank(): with `.config` above, Ray would try to pickle torch.distributed.config.
    rank = ray.train.get_context().get_world_rank()
    if rank == 0 and config:  # NFS keeps the locks of a dead machine
        locks.take_over(job.out, config.cache or default_cache(), job_id)
    _server = hand_over()  # the ranks' store lasts as long as this name does
    if doctor.main(["--device", job.device, "--shared", str(job.out)]):
        raise RuntimeError("the preflight check failed. Its report is above.")
    if not workload.is_trainer:
        run_script(entry, job, job_id)
        return
    # Ray answers an error with a restart. A run that resumes would skip the check that failed.
    with workload.imported("main") as trainer, suppress(CheckFailed):
        trainer.main(trainer.settings.parse(job.arguments), on_checkpoint=report)
    report_the_model(job.out)


def run_script(script: Path, job: Namespace, job_id: str) -> None:
    """In a process of its own, as under torchrun: Ray's thread could not handle signals."""
    variables = {"GROUP_RANK": os.environ["NODE_RANK"], "TORCHELASTIC_RUN_ID": job_id}
    if job.imports:
        folders = [*job.imports, os.environ.get("PYTHONPATH", "")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    # setpriv, of util-linux, ends the script when Ray ends this worker.
    command = ["setpriv", "--pdeathsig", "KILL", sys.executable, "-u", str(script)]
    if status := subprocess.run([*command, *job.arguments], env=os.environ | variables).returncode:
        raise RuntimeError(f"{script.name} exited with status {status}. Its own error is above.")


def fit(job: Namespace, folder: Path) -> ray.train.Result:
    # Left alone, Ray asks for the workers again every minute, for ever.
    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = str(job.wait)
    os.environ["RAY_TRAIN_ENABLE_PRINT_PATCH"] = "0"  # or each rank repeats each line
    failures = FailureConfig(max_failures=job.restarts, controller_failure_limit=0)
    job_id = secrets.token_hex(8)  # the same after each restart of the ranks
    return TorchTrainer(
        lambda: one_rank(job, folder, job_id),
        scaling_config=ScalingConfig(num_workers=job.workers, use_gpu=job.device == "cuda"),
        torch_config=TorchConfig(backend="gloo"),  # only for hand_over: your code picks its own
        run_config=RunConfig(
            name="ray",
            storage_path=str(job.out),
            failure_config=failures,
            checkpoint_config=CheckpointConfig(num_to_keep=2),
        ),
    ).fit()


def main() -> int:
    try:
        job, here = entrypoint.parse(sys.argv[1:]), Path(__file__).absolute().parent
        workload = entrypoint.workload_of(job, here)
        workload.config(job.arguments, job.workers)  # refused before any GPU pod starts
        if not workload.is_installed:
            volume.copy_program(here, job.out)
        result = fit(job, here)
    except (BadInput, ray.train.TrainingFailedError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
    if not workload.is_trainer:  # it reports nothing to Ray
        print(f"{workload.name} ended with status 0 on every rank.")
        return 0
    print(f"Ray's result: {json.dumps(result.metrics)}\nIts checkpoint: {result.checkpoint.path}")
    return 0 if result.metrics["status"] == "passed" else 1


if __name__ == "__main__":
    sys.exit(main())

"""Experiment trackers, turned off whatever the script asks. Its calls to them still work.

Each gets its own offline or disabled mode. One that has none gets a store in a scratch folder.
"""

import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from everyrank.tools.guard.patching import (
    Wrapper,
    returning,
    when_imported,
    with_arguments,
    wrap,
    wrap_now,
)

#: These reach the programs that the script starts too.
_VARIABLES = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_AUTO_LOG_DISABLE": "true",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
}


def install(scratch: str) -> None:
    """``scratch`` is a real folder for this rank alone. It need not exist."""
    os.environ.update(_VARIABLES)
    _aim(f"{scratch}/aim")
    _clearml()
    _mlflow(f"{scratch}/mlflow")
    _tensorboard(f"{scratch}/tensorboard")
    _trackio(f"{scratch}/trackio")
    wrap("wandb", "init", _after_resetting_variables(with_arguments(mode="disabled")))
    wrap("wandb", "setup", _after_resetting_variables(with_arguments(settings=None)))
    wrap("wandb", "login", returning(True))
    for name in ("Experiment", "OfflineExperiment"):  # the other kinds derive from these
        wrap("comet_ml", f"{name}.__init__", with_arguments(disabled=True))
    wrap("comet_ml", "start", _after_resetting_variables(with_arguments(online=False)))
    wrap("comet_ml", "login", returning(None))
    for name in ("Run", "Model", "ModelVersion", "Project"):
        wrap("neptune", f"{name}.__init__", with_arguments(mode="debug", with_id=None))
    wrap("neptune_scale", "Run.__init__", with_arguments(mode="disabled"))
    wrap("swanlab", "init", with_arguments(mode="disabled"))
    wrap("swanlab", "login", returning(True))
    # DVCLive would post to its Studio, and commit an experiment to the user's repository.
    wrap("dvclive.studio", "get_dvc_studio_config", returning({}))
    wrap("dvclive.dvc", "get_dvc_repo", returning(None))


def _after_resetting_variables(wrapper: Wrapper) -> Wrapper:
    """The script may have set them to something else."""

    def reset_and_call(*args: Any, **kwargs: Any) -> Any:
        os.environ.update(_VARIABLES)
        return wrapper(*args, **kwargs)

    return reset_and_call


def _aim(folder: str) -> None:
    """It has no offline mode, and writes through RocksDB. Every repository becomes a new one."""
    wrap("aim.sdk.repo", "Repo.__init__", with_arguments(path=folder, init=True))
    wrap("aim.sdk.repo", "Repo.check_repo_status", with_arguments(path=folder))
    wrap("aim.sdk.run", "Run.__init__", with_arguments(run_hash=None, read_only=False))


def _clearml() -> None:
    def stay_offline(clearml: Any) -> None:
        clearml.Task.set_offline(True)
        wrap_now(clearml, "Task.set_offline", returning(None))
        wrap_now(clearml, "Task.execute_remotely", returning(None))
        for name in ("update_weights", "update_weights_package"):  # they fail when it is offline
            wrap_now(clearml, f"OutputModel.{name}", returning(None))
        wrap_now(clearml, "Task.init", with_arguments(output_uri=False, continue_last_task=False))

    when_imported("clearml", stay_offline)
    update_check = "CheckPackageUpdates.check_new_package_available"
    wrap("clearml.utilities.check_updates", update_check, returning(None))


def _mlflow(folder: str) -> None:
    """It has no offline mode. Whatever a client's address is, its store is in the folder."""
    in_folder = _after_resetting_variables(with_arguments(store_uri=Path(folder).as_uri()))
    wrap("mlflow.tracking._tracking_service.registry", "TrackingStoreRegistry.get_store", in_folder)
    wrap(
        "mlflow.tracking._model_registry.registry",
        "ModelRegistryStoreRegistry.get_store",
        in_folder,
    )

    # The script may name a run or an experiment that the real server has, or that rank 0 made.
    def adopt_experiment(original: Any, store: Any, experiment_id: str | None) -> Any:
        if experiment_id is not None and not store._has_experiment(experiment_id):
            store._create_experiment_with_id(experiment_id, experiment_id, None, [])
        return original(store, experiment_id)

    def adopt_run(original: Any, store: Any, run_id: str, *args: Any, **kwargs: Any) -> Any:
        if original(store, run_id, *args, **kwargs)[1] is None:
            experiment_id = sys.modules["mlflow.tracking.fluent"]._get_experiment_id()
            new_id = store.create_run(experiment_id, "", 0, [], run_id).info.run_id
            run = Path(original(store, new_id)[1])
            metadata = run.rename(run.with_name(run_id)) / "meta.yaml"
            text = metadata.read_text("utf-8").replace(f"run_id: {new_id}", f"run_id: '{run_id}'")
            metadata.write_text(text.replace(new_id, run_id), "utf-8")
        return original(store, run_id, *args, **kwargs)

    module = "mlflow.store.tracking.file_store"
    wrap(module, "FileStore.get_experiment", adopt_experiment)
    wrap(module, "FileStore._find_run_root", adopt_run)
    wrap(module, "FileStore.create_experiment", with_arguments(artifact_location=None))


def _tensorboard(folder: str) -> None:
    """Its event files go to the overlay, as any file does. Only a bucket needs more."""

    def not_to_a_bucket(original: Any, writer: Any, logdir: Any, *args: Any, **kwargs: Any) -> Any:
        return original(writer, folder if "://" in str(logdir) else logdir, *args, **kwargs)

    for module in ("tensorboard.summary.writer", "tensorboardX"):
        wrap(f"{module}.event_file_writer", "EventFileWriter.__init__", not_to_a_bucket)
    # If this module exists, it writes through Python, and not through TensorFlow's C++.
    sys.modules["tensorboard.compat.notf"] = ModuleType("tensorboard.compat.notf")


def _trackio(folder: str) -> None:
    os.environ["TRACKIO_DIR"] = folder
    wrap("trackio.utils", "resolve_space_id_and_server_url", returning((None, None)))
    wrap("trackio.utils", "_get_default_namespace", returning("nobody"))  # it would ask the Hub
    wrap("trackio.alerts", "send_webhook", returning(None))
    locally = with_arguments(
        space_id=None, server_url=None, dataset_id=None, bucket_id=None, resume="allow"
    )
    wrap("trackio", "init", locally)

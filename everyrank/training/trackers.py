"""Experiment trackers, each through its own client. One run goes on across a resume.

Their clients' own variables, such as ``WANDB_PROJECT`` and ``MLFLOW_TRACKING_URI``, say where the
numbers go. ``log_sender.py`` calls them, from a thread of its own.
"""

import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol
from urllib.parse import quote

from everyrank.runtime.run import Run

_PROJECT = "everyrank"
#: Each step's numbers.
Steps = dict[int, dict[str, float]]


class Tracker(Protocol):
    """``done`` is the step that the run resumes from. Only the three methods use the network."""

    MODULE: ClassVar[str]

    def __init__(self, run: Run, settings: dict[str, str], done: int) -> None: ...

    def connect(self) -> int:
        """At the start, and again after any error. Returns the last step that the tracker has."""

    def send(self, steps: Steps) -> None: ...

    def close(self, finished: bool) -> None: ...


class TensorBoard:
    MODULE: ClassVar[str] = "torch.utils.tensorboard"

    def __init__(self, run: Run, settings: dict[str, str], done: int) -> None:
        self.folder = run.out / "tensorboard"
        self.last_step_file = self.folder / "last-step.txt"
        self.last_step = done if self.folder.exists() else 0
        if (noted := _read(self.last_step_file)).isdecimal():  # a kill may have left it behind
            self.last_step = min(done, int(noted))

    def connect(self) -> int:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(self.folder), purge_step=self.last_step + 1)
        self.last_step_file.write_text(str(self.last_step), encoding="utf-8")
        return self.last_step

    def send(self, steps: Steps) -> None:
        for step, numbers in steps.items():
            for name, value in numbers.items():
                self.writer.add_scalar(name, value, step)
        self.writer.flush()
        self.last_step = max(steps)
        self.last_step_file.write_text(str(self.last_step), encoding="utf-8")

    def close(self, finished: bool) -> None:
        self.writer.close()


class Wandb:
    MODULE: ClassVar[str] = "wandb"

    def __init__(self, run: Run, settings: dict[str, str], done: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        # By default it waits for ever for its server, also as the process exits.
        os.environ.setdefault("WANDB_FINISH_TIMEOUT", "60")
        os.environ.setdefault("WANDB_FINISH_TIMEOUT_RAISES", "true")
        self.out, self.settings = run.out, settings
        self.run_id = _RunId(run.out / "wandb-run-id.txt", done)

    def connect(self) -> int:
        import wandb

        self.remote = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", self.out.name),
            id=self.run_id.get(lambda: secrets.token_hex(8)),
            resume="allow",
            dir=self.out,
            config=self.settings,
            settings=wandb.Settings(console="off", silent=True),
        )
        return self.remote.step - 1

    def send(self, steps: Steps) -> None:
        for step, numbers in steps.items():
            self.remote.log(numbers, step=step, commit=True)

    def close(self, finished: bool) -> None:
        self.remote.finish(0 if finished else 1)


class Mlflow:
    MODULE: ClassVar[str] = "mlflow"

    def __init__(self, run: Run, settings: dict[str, str], done: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # By default one call tries for minutes. The sender tries again by itself.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        self.out, self.settings = run.out, settings
        self.run_id = _RunId(run.out / "mlflow-run-id.txt", done)

    def connect(self) -> int:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        database = f"sqlite:///{quote(str(self.out / 'mlflow.db'))}"
        self.client: Any = MlflowClient(os.environ.get("MLFLOW_TRACKING_URI", database))
        self.id = self.run_id.get(self._create_run)
        self.client.update_run(self.id, status="RUNNING")
        known = self.client.get_run(self.id).data
        if not known.params:
            self.client.log_batch(self.id, params=[Param(*item) for item in self.settings.items()])
        return int(known.metrics.get("step", 0))  # it would keep both values of a step sent twice

    def _create_run(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = self.client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self.client.create_experiment(name)
        return self.client.create_run(experiment, run_name=self.out.name).info.run_id

    def send(self, steps: Steps) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(name, value, now, step)
            for step, numbers in steps.items()
            for name, value in {**numbers, "step": step}.items()
        ]
        self.client.log_batch(self.id, metrics)

    def close(self, finished: bool) -> None:
        self.client.set_terminated(self.id, "FINISHED" if finished else "KILLED")


class _RunId:
    """That of the run which is being resumed, or else a new one. It is kept in ``file``."""

    def __init__(self, file: Path, done: int) -> None:
        self.file = file
        if not done:  # the steps of an earlier start, which saved none of them
            file.unlink(missing_ok=True)

    def get(self, create: Callable[[], str]) -> str:
        if not (run_id := _read(self.file)):
            self.file.write_text(run_id := create(), encoding="utf-8")
        return run_id


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8").strip() if file.exists() else ""


#: What each may write in ``--out``.
FILES = {
    "tensorboard": ["tensorboard"],
    "wandb": ["wandb-run-id.txt", "wandb"],
    "mlflow": ["mlflow-run-id.txt", "mlflow.db"],
}
BY_NAME: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": Wandb, "mlflow": Mlflow}

"""Trackers and the Hub get nothing from a guarded script, though it names a server for them.

The server is a mock on loopback, which is also the proxy for any other address.
"""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from everyrank.tools.guard import Guard
from tests import processes
from tests.guard.twins import guarded, project, script_file, snapshot

WANDB = """
import os
os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=os.environ["SERVER"])
import wandb
wandb.login(key="0" * 40, host=os.environ["SERVER"])
wandb.setup()
settings = wandb.Settings(mode="online", init_timeout=5)
with wandb.init(project="mine", config={"lr": 0.1}, mode="online", settings=settings) as run:
    wandb.log({"loss": wandb.config.lr})
    wandb.save("last.pt")
    run.log_artifact("last.pt", name="model")
    print("done", run.config["lr"])
"""
MLFLOW = """
import os, mlflow
mlflow.set_tracking_uri(os.environ["SERVER"])
mlflow.set_experiment("mine")
with mlflow.start_run() as run:
    mlflow.log_metric("loss", 0.1)
    mlflow.log_artifact("last.pt")
client = mlflow.MlflowClient(os.environ["SERVER"], registry_uri=os.environ["SERVER"])
client.create_registered_model("mine")
mlflow.set_tracking_uri("sqlite:///mlflow.db")
mlflow.set_experiment(experiment_id="17")
with mlflow.start_run(run_id="1" * 32):  # as if it were resumed
    mlflow.log_param("lr", 0.1)
print("done", client.get_run(run.info.run_id).data.metrics["loss"])
"""
HUB = """
import huggingface_hub as hub
repo = hub.create_repo("mine", exist_ok=True).repo_id
hub.upload_file(path_or_fileobj="last.pt", path_in_repo="last.pt", repo_id=repo)
hub.HfApi().upload_folder(repo_id=repo, folder_path="out", run_as_future=True).result()
hub.ModelCard("# Mine").push_to_hub(repo)
hub.delete_repo("me/the-old-one")
print("done", 0.1)
"""
TENSORBOARD = """
import fsspec
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
for folder in ("memory://bucket", "out"):
    with SummaryWriter(folder) as writer:
        writer.add_scalar("loss", 0.1)
print("read back", len(EventAccumulator("out").Reload().Scalars("loss")))
print("in the bucket", len(fsspec.filesystem("memory").store))
"""
TRANSFORMERS = """
import transformers
transformers.GPT2Config().push_to_hub("me/mine")
print("done", 0.1)
"""
WITH_SERVICES = [pytest.mark.full, pytest.mark.clusters]


class Refusing(BaseHTTPRequestHandler):
    def refuse(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_CONNECT = do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = refuse

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as mock:
        mock.requests, url = [], f"http://127.0.0.1:{mock.server_port}"
        proxies = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"]
        mock.env = {
            **dict.fromkeys(["SERVER", "HF_ENDPOINT", *proxies], url),
            **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1"),
            "HF_HOME": str(tmp_path / "home/hf"),
            "HF_TOKEN": "hf_made_up",
            "HOME": str(tmp_path / "home"),
        }
        (tmp_path / "home").mkdir()
        threading.Thread(target=mock.serve_forever).start()
        yield mock
        mock.shutdown()


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(HUB, id="hub"),
        pytest.param(WANDB, id="wandb", marks=WITH_SERVICES),
        pytest.param(MLFLOW, id="mlflow", marks=WITH_SERVICES),
    ],
)
def test_the_calls_work_and_nothing_is_sent(script, server, tmp_path):
    before = snapshot(mine := project(tmp_path / "mine"))
    output = guarded(Guard.create(tmp_path / "guard"), script, mine, env=server.env)
    assert ("done 0.1" in output, server.requests) == (True, []), output
    assert snapshot(mine) == before

    quiet = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    processes.python(
        script_file(script, tmp_path), cwd=mine, env=processes.ENV | server.env | quiet
    )
    assert server.requests, "without the guard, the script does reach the server"


@pytest.mark.full
def test_tensorboard_writes_to_the_overlay_and_to_no_bucket(tmp_path):
    before = snapshot(mine := project(tmp_path / "mine"))
    output = guarded(Guard.create(tmp_path / "guard"), TENSORBOARD, mine)
    assert "read back 1\nin the bucket 0" in output
    assert snapshot(mine) == before
    assert "in the bucket 1" in processes.python(script_file(TENSORBOARD, tmp_path), cwd=mine)[1]


@pytest.mark.full
def test_a_push_by_transformers_only_asks_for_the_model_card(server, tmp_path):
    output = guarded(Guard.create(tmp_path / "guard"), TRANSFORMERS, tmp_path, env=server.env)
    assert "done 0.1" in output
    assert set(server.requests) == {"HEAD /me/mine/resolve/main/README.md"}

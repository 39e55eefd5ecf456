"""``--tracker``: one run goes on across a resume. Each client runs with no network but loopback."""

import json
import re
import sqlite3
import sys
import threading
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import pytest

from everyrank import BadInput
from everyrank.runtime.ownership import RECORD
from everyrank.training import log_sender, trackers
from tests import processes
from tests.trainers import runs

NAME = "image_classifier"
FLAGS = ("--steps", 4, "--checkpoint-every", 2, "--nproc", 1)
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def killed_and_resumed(folder, train):
    """The run is taken back to its checkpoint of step 2, and its tracker still has all 4 steps."""
    train(out := folder / "out", *FLAGS)
    runs.cut_back(out.rename(folder / "first"), out, 2)
    train(out, *FLAGS, "--steps", 6)
    return out


def without_a_network(tracker, home):
    def train(out, *flags):
        alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command = runs.command(NAME, out, *flags, "--tracker", tracker)
        env = processes.ENV | OFFLINE | {"HOME": str(home)}
        status, output = processes.finished(*alone, *command, env=env, cwd=home)
        assert (status, re.search(f"{tracker} (failed|may lack)", output)) == (0, None), output
        recorded = {name.split("/")[0] for name in json.loads((out / RECORD).read_bytes())["files"]}
        assert {path.name for path in out.iterdir()} - recorded == {".lock", RECORD, "checkpoints"}

    return train


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def train(out, *flags):
        runs.train(NAME, out, *flags, "--tensorboard")

    out = killed_and_resumed(tmp_path, train)
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(runs.curve(out))


@pytest.mark.full
@pytest.mark.clusters
def test_mlflow(tmp_path):
    out = killed_and_resumed(tmp_path, without_a_network("mlflow", tmp_path))
    with closing(sqlite3.connect(out / "mlflow.db")) as database:
        assert database.execute("select status from runs").fetchall() == [("FINISHED",)]
        assert ("batch", "12") in database.execute("select key, value from params")
        query = "select step, value from metrics where key = 'loss' order by step"
        steps, losses = zip(*database.execute(query), strict=True)
    assert steps == (1, 2, 3, 4, 5, 6)
    assert (losses[:3], losses[4:]) == (tuple(runs.curve(out)[:3]), tuple(runs.curve(out)[4:]))


def wandb_history(file):
    """The losses by step in a run's own log, which `wandb sync` would upload."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, piece, losses = file.read_bytes(), 7, b"", {}
    while at + 7 <= len(content):  # LevelDB's log format: blocks of 32 KiB, with 7-byte headers
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        piece += content[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):  # a whole record, or the last piece of one
            history, piece = Record.FromString(piece).history, b""
            for item in history.item:
                if "loss" in (item.key, *item.nested_key):
                    losses[history.step.num] = json.loads(item.value_json)
    return losses


@pytest.mark.full
@pytest.mark.clusters
def test_wandb(tmp_path):
    out = killed_and_resumed(tmp_path, without_a_network("wandb", tmp_path))
    first, second = sorted(out.glob("wandb/offline-run-*/run-*.wandb"))
    assert first.name == second.name == f"run-{(out / 'wandb-run-id.txt').read_text()}.wandb"
    assert wandb_history(first) | wandb_history(second) == dict(enumerate(runs.curve(out), 1))


@pytest.mark.full
@pytest.mark.clusters
@pytest.mark.rotates(1)
@pytest.mark.parametrize("tracker", ["mlflow", "wandb"])
def test_a_server_that_stops_answering_costs_no_step_and_not_the_export(tracker, tmp_path):
    """MLflow's is its real server, which is frozen. W&B's is a socket that never answers."""
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [*alone, sys.executable, "-m", "tests.trainers.outage", tracker, tmp_path]
    env = processes.ENV | OFFLINE | {"HOME": str(tmp_path), "WANDB_MODE": "online"}
    status, output = processes.finished(*command, env=env, cwd=tmp_path, timeout=400)
    assert status == 0, output


@pytest.fixture
def sender(tmp_path, monkeypatch):
    """Makes a sender of ``tmp_path``'s log, to a tracker with these methods."""

    def make(**methods):
        usual = {"MODULE": "json", "connect": lambda: 0, "close": lambda finished: None}
        monkeypatch.setitem(trackers.BY_NAME, "fake", lambda *_: SimpleNamespace(**usual | methods))
        run = SimpleNamespace(out=tmp_path, timeout=timedelta(seconds=methods.get("timeout", 600)))
        return log_sender.LogSender("fake", run, {}, 0)

    lines = (json.dumps({"step": step, "loss": 1.0}) + "\n" for step in range(1, 1201))
    (tmp_path / "metrics.jsonl").write_text("".join(lines) + '{"step": 12')
    for name in ("_SECONDS_BETWEEN_SENDS", "_SECONDS_BETWEEN_TRIES"):
        monkeypatch.setattr(log_sender, name, 0.001)
    return make


@pytest.mark.parametrize("call", ["connect", "send", "close"])
def test_a_call_that_never_returns_is_left_behind(call, sender, capsys):
    stuck, release = threading.Event(), threading.Event()
    methods = {"send": lambda steps: None, call: lambda *_: stuck.set() or release.wait()}
    with sender(**methods, timeout=0.3):
        assert call == "close" or stuck.wait(60)
    assert "fake may lack some steps" in capsys.readouterr().out
    release.set()


def test_after_an_outage_a_tracker_gets_each_step_once(sender, capsys):
    received, outage, is_back = [], iter([False, True, True]), threading.Event()

    def send(steps):
        if next(outage, False):
            raise ConnectionError("http://me:secret@127.0.0.1/api is down")
        received.extend(steps)
        if len(received) > 500:
            is_back.set()

    with sender(send=send, connect=lambda: len(received)):
        assert is_back.wait(60)
    assert received == list(range(1, 1201))
    said = "fake failed, and training goes on: http://127.0.0.1/api is down\n"
    assert capsys.readouterr().out == said


def test_tensorboard_gets_the_steps_that_a_kill_kept_from_it(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = SimpleNamespace(out=tmp_path, timeout=timedelta(seconds=600))
    for done, logged in ((0, 2), (4, 5)):
        lines = (json.dumps({"step": step, "loss": 1.0}) + "\n" for step in range(1, logged + 1))
        (tmp_path / "metrics.jsonl").write_text("".join(lines))
        with log_sender.LogSender("tensorboard", run, {}, done):
            pass
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]


def test_a_missing_client_is_refused_with_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(BadInput, match="pip install wandb"):
        runs.train(NAME, tmp_path / "out", "--tracker", "wandb")
    assert not (tmp_path / "out").exists()

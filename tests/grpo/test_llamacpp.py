"""The trainer on a real llama-server."""

import json
import signal
import socket
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from everyrank import catalog
from tests import harness, processes, records
from tests.grpo.runs import NAME, QUICK, own_problems, random_model, train
from tests.outside import tool
from tests.trainers import runs

pytestmark = pytest.mark.clusters


def llamacpp():
    return "--engine", "llamacpp", "--server", tool("llama-server")


def version():
    program = Path(tool("llama-server"))
    # conda-forge's build calls itself version 1, and its package has the number.
    for package in program.parents[1].glob("conda-meta/llama.cpp-*.json"):
        return "b" + json.loads(package.read_bytes())["version"]
    return processes.finished(program, "--version")[1].split("version: ")[1].splitlines()[0]


@pytest.mark.full
def test_the_default_run_learns(tmp_path):
    harness.run(NAME, tmp_path, *llamacpp())
    run = harness.record(tmp_path)
    before, after = (run["metrics"][f"accuracy_{when}"] for when in ("before", "after"))
    assert after >= max(0.75, before + 0.25)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    gap = max(json.loads(line)["engine_gap"] for line in lines)
    assert 0 < gap <= 0.005
    records.save(
        NAME,
        "llama.cpp",
        f"With a llama-server on each rank, held-out accuracy rose from {before:.0%} to "
        f"{after:.0%}. The servers' log-probabilities stayed within {gap:.1e} of the trainer's.",
        run=run,
        versions={"llama.cpp": version()},
    )


@pytest.mark.full
def test_a_hugging_face_model_trains_with_the_server_on_a_rank_of_its_own(tmp_path):
    model = random_model(tmp_path / "model", "qwen2", tie_word_embeddings=True)
    flags = "--model", model, *own_problems(tmp_path), "--placement", "split", "--prove"
    train(tmp_path / "out", *llamacpp(), *flags)
    assert harness.record(tmp_path / "out")["status"] == "passed"


def serving(launcher):
    """Each server that has requests in hand, with its rank."""
    found = []
    for server in processes.family(launcher):
        with suppress(psutil.NoSuchProcess):
            if server.name() == "llama-server" and len(server.net_connections("unix")) > 3:
                found.append((server, server.parent()))
    return found


@contextmanager
def training(out):
    """A long run, at a moment when it has a checkpoint and a server is generating."""
    flags = *QUICK, *llamacpp(), "--steps", 10**6, "--checkpoint-every", 2, "--no-prove"
    main = catalog.find(NAME).main
    with processes.started(sys.executable, main, "--device", "cpu", "--out", out, *flags) as run:
        runs.wait_until(lambda: runs.logged_steps(out) >= 3, run)
        while not (servers := serving(run)):
            assert run.poll() is None, run.stdout.read()
        family = processes.family(run)
        yield run, servers[0][1], family
        assert processes.survivors(family) == []


@pytest.mark.full
def test_a_server_that_dies_ends_the_run_with_its_own_error_and_the_run_resumes(tmp_path, capsys):
    with training(tmp_path) as (run, _, _):
        while run.poll() is None:  # one that has just answered is about to be replaced anyway
            for server, _ in serving(run):
                with suppress(psutil.NoSuchProcess):
                    server.kill()
        output = run.communicate(timeout=60)[0]
    assert run.returncode == 1
    first = output[output.index("error: ") :].splitlines()[0]
    assert "llama-server was killed by SIGKILL" in first, output
    assert harness.record(tmp_path)["status"] == "failed"
    assert "The end of the log of llama-server" in output
    assert not any("of the log of" in log.read_text() for log in tmp_path.glob("logs/*"))
    saved = max(runs.saved_steps(tmp_path))
    train(tmp_path, *llamacpp(), "--steps", saved + 2)
    assert f"Resuming from the checkpoint of step {saved}\n" in capsys.readouterr().out
    assert runs.logged_steps(tmp_path) == saved + 2


@pytest.mark.full
def test_a_server_opens_no_port_and_dies_with_its_rank(tmp_path):
    with training(tmp_path) as (run, rank, family):
        while True:  # hold a rank still, at a moment when its server is up
            rank.suspend()
            if sockets := [c for p in rank.children() for c in p.net_connections("all")]:
                break
            rank.resume()
            time.sleep(0.01)
        family += rank.children()
        rank.kill()
        assert run.wait(60) == 1
    assert {connection.family for connection in sockets} == {socket.AF_UNIX}
    assert not any(Path(connection.laddr).exists() for connection in sockets if connection.laddr)


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_every_process_leaves_the_server_up_until_the_ranks_save(number, tmp_path):
    with training(tmp_path) as (run, _, family):
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        assert run.wait(60) == 128 + number, run.stdout.read()
    assert max(runs.saved_steps(tmp_path)) == runs.logged_steps(tmp_path)

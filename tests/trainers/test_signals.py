"""Real signals to real processes: kills at seeded random moments, and orderly stops."""

import os
import pty
import random
import signal
import socket
import sys
import termios
import time

import pytest

import everyrank
from everyrank.training.checkpoints import SCRATCH
from tests import harness, namespaces, processes
from tests.trainers import runs
from tests.trainers.runs import TRAINERS, assert_identical, logged_steps, train, wait_until

FULL = pytest.mark.full


@pytest.mark.rotates(1)
@pytest.mark.parametrize(
    ("name", "mesh", "kills"),
    [
        *((name, (), 1) for name in TRAINERS),
        # Three kills: of the launcher inside a save, of the launcher in a step, and of a rank.
        pytest.param("image_classifier", ("--nproc", 3), 3, marks=FULL),
        pytest.param("language_model", ("--fsdp", 2, "--tp", 2, "--eval-every", 3), 3, marks=FULL),
        pytest.param("finetune", ("--fsdp", 2, "--lora", 4), 2, marks=FULL),
    ],
    ids=str,
)
def test_sigkill_at_any_moment_changes_nothing(name, mesh, kills, tmp_path):
    flags = ("--steps", 10 + 6 * kills, "--checkpoint-every", 2, *mesh)
    chance, out = random.Random(f"{name}{mesh}"), tmp_path / "out"
    for kill in range(kills):
        with processes.started(*runs.command(name, out, *flags)) as launcher:
            goal = logged_steps(out) + chance.randint(3, 4)
            wait_until(lambda goal=goal: logged_steps(out) >= goal, launcher)
            family = processes.family(launcher)
            if kill % 2 == 0:  # inside a save
                wait_until(lambda: any(out.glob(f"checkpoints/{SCRATCH}/step-*")), launcher)
            time.sleep(chance.uniform(0, 0.03 if kill % 2 else 0.005))
            (family[-1] if kill % 3 == 2 else launcher).kill()  # a rank, or the launcher
            assert launcher.wait(60) != 0
            assert processes.survivors(family) == []
        assert not (out / "model.safetensors").exists()
    assert runs.saved_steps(out)
    assert_identical(train(name, out, *flags), train(name, tmp_path / "unbroken", *flags))


FOR_EVER = ("--steps", 10**6, "--checkpoint-every", 10**6)


def assert_saved_at_the_last_step(out):
    assert runs.saved_steps(out) == [logged_steps(out)]
    assert harness.record(out)["status"] == "stopped"


@pytest.mark.parametrize(
    ("name", "number", "to_all"),
    [
        ("image_classifier", signal.SIGTERM, True),  # as Slurm and systemd send it
        pytest.param("language_model", signal.SIGHUP, True, marks=FULL),  # as a terminal does
        pytest.param("language_model", signal.SIGUSR1, False, marks=FULL),
    ],
)
def test_a_signal_saves_and_stops_and_until_then_out_is_locked(name, number, to_all, tmp_path):
    with processes.started(*runs.command(name, tmp_path, *FOR_EVER)) as launcher:
        wait_until(lambda: logged_steps(tmp_path) >= 3, launcher)
        holder = f"another run is using .*: process {launcher.pid} on {socket.gethostname()}"
        with pytest.raises(everyrank.BadInput, match=holder):
            train(name, tmp_path, *FOR_EVER)
        family = processes.family(launcher)
        for process in family if to_all else family[:1]:
            process.send_signal(number)
        assert launcher.wait(60) == 128 + number
        assert f"error: stopped by {number.name}. The checkpoint" in launcher.stdout.read()
        assert processes.survivors(family) == []
    assert_saved_at_the_last_step(tmp_path)


@FULL
def test_a_signal_before_the_first_step_has_the_same_status(tmp_path):
    with processes.started(
        *runs.command("language_model", tmp_path, *FOR_EVER, "--compile")
    ) as launcher:
        wait_until((tmp_path / "logs/rank1.log").exists, launcher)
        time.sleep(0.2)
        launcher.terminate()
        assert launcher.wait(200) in (128 + signal.SIGTERM, -signal.SIGTERM)
        assert "killed by" not in launcher.stdout.read()


@FULL
@pytest.mark.clusters
def test_torchrun_restarts_a_killed_rank_and_the_run_ends_as_an_unbroken_one(tmp_path):
    """With torchrun's own store, which outlives the restart. It listens on every interface."""
    flags, out = ("--steps", 40, "--checkpoint-every", 4), tmp_path / "out"
    with namespaces.two_nodes(tmp_path) as (node, _):
        command = ["ip", "netns", "exec", node.namespace]
        command += [sys.executable, "-m", "torch.distributed.run"]
        command += ["--nproc-per-node", 2, "--max-restarts", 1, "--master-addr", "127.0.0.1"]
        with processes.started(*command, *runs.command("language_model", out, *flags)[1:]) as agent:
            wait_until(lambda: runs.saved_steps(out), agent)
            processes.family(agent)[-1].kill()
            output = agent.communicate(timeout=200)[0]
    assert (agent.returncode, "Resuming from" in output) == (0, True), output
    assert_identical(out, train("language_model", tmp_path / "unbroken", *flags))


@FULL
@pytest.mark.rotates(1)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_torchrun_saves_too(number, tmp_path):
    trainer = runs.command("language_model", tmp_path / "out", *FOR_EVER)[1:]
    command = processes.torchrun_command(
        tmp_path, 2, "--signals-to-handle=SIGTERM,SIGUSR1", *trainer
    )
    env = {**processes.ENV, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with processes.started(*command, env=env) as agent:
        wait_until(lambda: logged_steps(tmp_path / "out") >= 3, agent)
        agent.send_signal(number)
        assert f"stopped by {number.name}" in agent.communicate(timeout=60)[0]
        assert agent.returncode != 0
    assert_saved_at_the_last_step(tmp_path / "out")


@FULL
def test_a_terminal_gets_a_bar_and_a_log_gets_lines(tmp_path, capsys):
    train("language_model", tmp_path / "log", "--steps", 4)
    output = capsys.readouterr().out
    assert "step 4/4  loss" in output
    assert "\r" not in output

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = runs.command("language_model", tmp_path / "bar", "--steps", 4)
    status, output = processes.finished(*command, stderr=terminal)
    assert (status, "step 4/4" in output) == (0, False)
    assert "| 4/4 [" in os.read(screen, 2**16).decode()
    os.close(screen)
    os.close(terminal)


@FULL
def test_a_run_goes_on_when_its_pipe_closes(tmp_path):
    with processes.started(*runs.command("language_model", tmp_path, "--steps", 6)) as launcher:
        launcher.stdout.readline()
        launcher.stdout.close()
        assert launcher.wait(120) == 0
    assert (logged_steps(tmp_path), harness.record(tmp_path)["status"]) == (6, "passed")


@FULL
def test_a_run_saves_and_stops_when_its_terminal_closes(tmp_path):
    screen, terminal = pty.openpty()
    command = runs.command("language_model", tmp_path, *FOR_EVER)
    with processes.started(*command, stdout=terminal, stderr=terminal) as launcher:
        os.close(terminal)
        wait_until(lambda: logged_steps(tmp_path) >= 3, launcher)
        os.close(screen)
        launcher.send_signal(signal.SIGHUP)  # as the shell passes it on
        assert launcher.wait(60) == 128 + signal.SIGHUP
    assert_saved_at_the_last_step(tmp_path)

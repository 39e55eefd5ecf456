"""A scheduler's variables, which can make one process look like a rank, or many like one."""

import argparse
import os
import socket
import tempfile
from datetime import timedelta

import pytest

import everyrank
from everyrank import BadInput
from everyrank.doctor import jobs
from everyrank.launch import environ, torchrun
from tests import processes
from tests.test_launch import program

STEP = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
SHELL = STEP | {"SLURM_PTY_PORT": "40000"}
RANK = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "node1", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (STEP, "srun started 4 copies .*SLURM_STEP_NUM_TASKS=4"),
        (SHELL | {"SLURM_PROCID": "2"}, "srun started 4 copies"),
        (STEP | RANK | {"RANK": "0", "WORLD_SIZE": "1"}, "srun started 4 copies"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "mpirun started 2 copies"),
        ({"PMI_SIZE": "2"}, "mpirun started 2 copies"),
        (RANK | {"MASTER_ADDR": ""}, "RANK=1 and WORLD_SIZE=4 are set, but not MASTER_ADDR"),
        (RANK | {"RANK": "4"}, "cannot both hold"),
    ],
)
def test_copies_that_would_each_run_a_job_are_refused_by_their_variables(env, message):
    with pytest.raises(BadInput, match=message):
        environ.refuse_half_a_launch(env)


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        STEP | {"SLURM_STEP_NUM_TASKS": "1"},
        SHELL,
        STEP | RANK,
        {"MASTER_ADDR": "node1", "MASTER_PORT": "29500"},
    ],
    ids=["a batch script", "one task", "a shell", "a rank under srun", "an address alone"],
)
def test_one_process_and_a_whole_launch_are_let_through(env):
    assert environ.refuse_half_a_launch(env) is None


@pytest.fixture
def pod(monkeypatch, tmp_path):
    """Starts a program in the first of some pods. The others are never waited for."""

    def start(pods, *flags, **options):
        monkeypatch.setattr(torchrun, "join", lambda _: None)
        monkeypatch.setattr(torchrun.exchange, "all_gather", lambda value, _: [value])
        with socket.create_server(("127.0.0.1", 0)) as probe:
            place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        for name, value in {"RANK": 0, "WORLD_SIZE": pods, **place}.items():
            monkeypatch.setenv(name, str(value))
        argv = ["--device", "cpu", "--out", str(tmp_path), *flags]
        return everyrank.start("test", argv=argv, **options)

    return start


@pytest.mark.parametrize("driver", [False, True])
def test_in_a_job_of_one_pod_a_program_starts_its_own_ranks(driver, pod):
    run = pod(1, "--nproc", "3", driver=driver)
    assert run.launch(lambda: (environ.rank(), environ.world_size())) == [(0, 3), (1, 3), (2, 3)]


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        (["--nproc", "8"], {}, "RANK=0 and WORLD_SIZE=2 make this .* --nproc-per-node 8$"),
        ([], {"driver": True}, "RANK=0 and WORLD_SIZE=2 make this .* `env -u RANK"),
        ([], {"world_sizes": [4]}, r"cannot use 2 as its number of ranks \(WORLD_SIZE\)"),
    ],
)
def test_one_of_several_pods_is_told_of_its_variables(flags, options, message, pod):
    with pytest.raises(BadInput, match=message):
        pod(2, *flags, **options)


def test_one_rank_that_torchrun_started_stays_a_rank(pod, monkeypatch):
    for name in ("LOCAL_RANK", "TORCHELASTIC_RUN_ID"):
        monkeypatch.setenv(name, "0")
    with pytest.raises(BadInput, match="torchrun started 1 here"):
        pod(1, "--nproc", "2")


def test_the_doctor_starts_its_own_ranks_in_an_interactive_shell():
    flags = argparse.Namespace(shared=None, device="cpu", timeout=5, min_bandwidth=0, nproc=2)
    job = jobs.from_environment(SHELL, flags)
    assert (job.launcher, job.world_size) == ("alone", 2)


@pytest.mark.full
def test_a_long_tmpdir_does_no_harm(tmp_path):
    with tempfile.TemporaryDirectory(prefix="job" * 40, dir=tmp_path) as long:
        env = processes.ENV | {"TMPDIR": long}
        status, output = processes.python(program(tmp_path), cwd=tmp_path, env=env)
    assert status == 0, output


def test_everyrank_run_takes_a_path_before_a_name(tmp_path):
    (tmp_path / "ddp").mkdir()
    (tmp_path / "ddp/main.py").write_text("import sys; print('mine', *sys.argv[1:])")
    done = processes.python("-m", "everyrank", "run", "ddp", "--steps", 2, cwd=tmp_path)
    assert done == (0, "mine --steps 2\n")


def test_a_rank_joins_though_its_sessions_leader_is_outside_the_container(monkeypatch):
    monkeypatch.setattr(os, "getsid", lambda _: 0)  # what Linux says of such a leader
    monkeypatch.setattr(os, "environ", {"TORCHELASTIC_RUN_ID": "0"})
    monkeypatch.setattr(torchrun.exchange, "all_gather", lambda value, _: [value])
    torchrun.join(timedelta(seconds=1))
    assert os.environ["LOCAL_WORLD_SIZE"] == "1"

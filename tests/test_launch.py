"""The launcher's promises: it names the rank at fault, and it leaves nothing behind."""

import ipaddress
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

import everyrank
from everyrank.launch import exchange, server, torchrun
from tests import harness, processes

POSIX = sys.platform != "win32"


def start(out, nproc=3, timeout=60):
    flags = ["--device", "cpu", "--nproc", nproc, "--timeout", timeout, "--out", out]
    return everyrank.start("test", windows=True, argv=list(map(str, flags)))


def summing(run, before=lambda rank: None):
    def worker():
        dist.init_process_group("gloo", timeout=run.timeout)
        dist.barrier()
        total = torch.tensor(dist.get_rank())
        if before(dist.get_rank()) == "skip":
            return None
        dist.all_reduce(total)
        dist.destroy_process_group()
        return total.item()

    return worker


def failure(run, fault):
    """The error of a launch in which rank 1 alone does ``fault``."""
    with pytest.raises(everyrank.RankFailure) as caught:
        run.launch(summing(run, lambda rank: fault() if rank == 1 else None))
    assert caught.value.ranks == [1]
    return str(caught.value)


@pytest.mark.parametrize("can_fork", {server.CAN_FORK, False})
def test_results_and_output_come_in_rank_order(can_fork, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(server, "CAN_FORK", can_fork)

    def worker(word):
        rank = int(os.environ["RANK"])
        time.sleep(0.3 * (1 - rank))
        print(word)
        return rank, os.environ["WORLD_SIZE"]

    assert start(tmp_path, 2).launch(worker, "héllo") == [(0, "2"), (1, "2")]
    assert capsys.readouterr().out.splitlines()[1:] == ["[rank 0] héllo", "[rank 1] héllo"]


def test_cpu_ranks_share_the_cores_and_see_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("everyrank.launch.devices.cores", lambda: 7)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    def worker():
        return torch.get_num_threads(), os.environ["CUDA_VISIBLE_DEVICES"]

    assert start(tmp_path).launch(worker) == [(2, "-1")] * 3


def test_a_rank_that_raises_leads_the_message_and_the_next_launch_works(tmp_path):
    message = failure(run := start(tmp_path), lambda: {}["the real cause"])
    assert message.startswith("rank 1 raised KeyError: 'the real cause'")
    assert "Connection" not in message
    assert run.launch(summing(run)) == [3, 3, 3]


@pytest.mark.skipif(not POSIX, reason="Windows has no signals")
def test_a_killed_rank_leads_the_message(tmp_path):
    message = failure(start(tmp_path), lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert message.startswith("rank 1 was killed by signal 9")


def test_a_rank_that_exits_with_success_still_fails_the_run(tmp_path):
    assert failure(start(tmp_path), lambda: os._exit(0)).startswith("rank 1 exited with status 0")


def test_a_hung_rank_is_named_with_its_line(tmp_path):
    def loading_for_ever():
        time.sleep(600)

    message = failure(start(tmp_path, timeout=3 if server.CAN_FORK else 30), loading_for_ever)
    assert message.startswith("rank 1 kept the others waiting")
    assert "in loading_for_ever" in message


def test_a_rank_that_skips_a_collective_is_named(tmp_path):
    assert "did it skip a collective?" in failure(start(tmp_path), lambda: "skip")


def test_no_rank_leaves_while_a_neighbour_still_connects(tmp_path):
    """gloo then fails on the neighbour, with "Connection closed by peer"."""

    def worker():
        register = distributed_c10d._register_process_group

        def slowly(*args):
            if os.environ["RANK"] == "1":
                time.sleep(1)
                (tmp_path / "connected").touch()
            return register(*args)

        distributed_c10d._register_process_group = slowly
        dist.init_process_group("gloo")
        return (tmp_path / "connected").exists()

    assert start(tmp_path, 2).launch(worker) == [True, True]


def test_everything_listens_on_loopback(tmp_path):
    run, launcher = start(tmp_path, 2), os.getpid()

    def worker():
        dist.init_process_group("gloo", timeout=run.timeout)
        sockets = [
            s for pid in (os.getpid(), launcher) for s in psutil.Process(pid).net_connections()
        ]
        dist.barrier()
        return [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]

    for addresses in run.launch(worker):
        assert len(addresses) >= 2  # the store, and gloo
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_restarted_ranks_agree_on_a_new_prefix_in_an_old_store():
    shared, names = dist.HashStore(), []
    for size in (3, 2, 4):
        with ThreadPoolExecutor() as pool:
            ask = partial(
                exchange.name_this_start,
                shared,
                ranks=[*range(size)],
                timeout=timedelta(seconds=60),
            )
            (name,) = set(pool.map(ask, range(size)))
        names.append(name)
    assert len(set(names)) == 3


def test_a_rank_that_exits_with_status_0_under_torchrun_is_a_failure(monkeypatch, request):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    request.addfinalizer(exchange.job_store.cache_clear)
    with pytest.raises(everyrank.RankFailure, match=r"rank 0 called sys\.exit"):
        torchrun.launch(sys.exit, [0], timedelta(seconds=60))


PROGRAM = """
import os, sys, time
import torch, torch.distributed as dist
import everyrank

run = everyrank.start("test", windows=True)

def worker():
    dist.init_process_group("gloo", timeout=run.timeout)
    total = torch.tensor(run.seed)
    dist.all_reduce(total)
    print("joined")
    {then}
    return total.item()

run.check("sum", run.launch(worker)[0], equals={expected})
run.finish()
"""


def program(folder, then="", expected="2 * run.seed"):
    path = folder / "main.py"
    path.write_text(PROGRAM.format(then=then, expected=expected))
    return path


@pytest.mark.full
def test_several_runs_at_once_keep_apart(tmp_path):
    # No run ends before all three have joined their groups.
    meet = "open(f'{run.seed}.here', 'w')\n    while len(os.listdir()) < 5: time.sleep(0.05)"
    path = program(tmp_path, meet)
    with ThreadPoolExecutor() as pool:
        runs = pool.map(
            lambda seed: processes.python(path, "--seed", seed, cwd=tmp_path), (1, 2, 3)
        )
        assert [status for status, _ in runs] == [0, 0, 0]
    values = [harness.record(out)["checks"][0]["value"] for out in (tmp_path / "runs").iterdir()]
    assert sorted(values) == [2, 4, 6]


@pytest.mark.parametrize(
    "name",
    ["SIGINT", pytest.param("SIGTERM", marks=pytest.mark.full), "SIGKILL"]
    if POSIX
    else ["SIGTERM"],
)
def test_a_stopped_launcher_leaves_no_rank_behind(name, tmp_path):
    path = program(tmp_path, "time.sleep(600)")
    with processes.started(sys.executable, path, "--out", tmp_path) as launcher:
        assert any("joined" in line for line in launcher.stdout)
        family = processes.family(launcher)
        assert len(family) >= 3
        launcher.send_signal(getattr(signal, name))
        assert launcher.wait(30) != 0
        assert processes.survivors(family) == []
        assert "Traceback" not in launcher.stdout.read()
    assert harness.record(tmp_path)["status"] != "passed"


def test_a_failed_check_exits_with_1_and_is_recorded(tmp_path):
    status, output = processes.python(program(tmp_path, expected="1"), "--out", tmp_path)
    assert (status, output.splitlines()[-1]) == (1, "error: failed checks: sum")
    assert harness.failed_checks(harness.record(tmp_path)) == ["sum"]


def test_a_failed_rank_exits_with_1_and_is_recorded(tmp_path):
    status, output = processes.python(program(tmp_path, "1 / 0"), "--out", tmp_path)
    assert status == 1
    assert "raised ZeroDivisionError" in output
    assert "ZeroDivisionError" in harness.record(tmp_path)["error"]


def test_bad_input_exits_with_2_in_one_line(tmp_path):
    status, output = processes.python(program(tmp_path), "--nproc", "0", cwd=tmp_path)
    assert (status, len(output.splitlines())) == (2, 1)
    assert not (tmp_path / "runs").exists()

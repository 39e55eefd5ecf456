import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import groupby

import psutil
import pytest
import torch
import torch.distributed as dist

import everyrank
from everyrank import catalog
from everyrank.launch import server, store
from tests import harness
from tests.harness import Break, Lesson

NAME = "fault_tolerance"
ALONE = ("--nproc", "1", "--steps", "8")
LESSON = Lesson(
    world_sizes=(2, 1, 3, 4),
    quick=("--steps", "8"),
    driver=True,
    breaks=(
        Break(
            "the optimizer is not restored",
            '    optimizer.load_state_dict(state["optimizer"])\n',
            "",
            ("weights match an unbroken run",),
            ALONE,
        ),
        Break(
            "no restarts allowed",
            ', "--max-restarts", "3"',
            "",
            (
                "torchrun restarted the ranks",
                "they resumed after the checkpoint",
                "they stopped when they were warned",
            ),
            ALONE,
        ),
        Break(
            "no save on a warning",
            "        if rank == 0 and (stop or ",
            "        if rank == 0 and (",
            ("steps lost to the preemption",),
            ALONE,
        ),
        Break("no step", "    optimizer.step()\n", "", ("the weights moved",), ALONE),
    ),
)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def gap_to_an_unbroken_run(page, folder):
    model, optimizer = page.new_model_and_optimizer()
    for batch in page.batches():
        page.train_step(model, optimizer, batch)
    saved = torch.load(folder / "checkpoint.pt")
    return everyrank.max_difference(saved["model"], model.state_dict())


def starts(page, folder):
    """The world size, first step and last step of each start."""
    rank0 = (event for event in page.events(folder) if event["rank"] == 0)
    groups = [list(group) for _, group in groupby(rank0, key=lambda event: event["pid"])]
    return [(group[0]["ranks"], group[0]["step"], group[-1]["step"]) for group in groups]


def test_a_save_that_dies_half_way_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    page = harness.definitions(NAME, tmp_path)
    training = page.new_model_and_optimizer()
    page.save(tmp_path, 5, *training)

    def dies(state, file):
        file.write(b"half a file")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", dies)
    with pytest.raises(OSError, match="No space"):
        page.save(tmp_path, 10, *training)
    assert page.resume(tmp_path, *training) == 5


def test_a_warning_to_one_rank_stops_all(tmp_path):
    page = harness.definitions(NAME, tmp_path)
    init_distributed, on_any_rank = page.init_distributed, page.on_any_rank

    def vote():
        rank, _ = init_distributed(tmp_path)
        votes = [on_any_rank(False), on_any_rank(rank == 2)]
        dist.destroy_process_group()
        return votes

    assert page.run.launch(vote, nproc=3) == [[False, True]] * 3


def test_a_world_size_that_does_not_divide_the_global_batch_is_an_error(tmp_path):
    page = harness.definitions(NAME, tmp_path)
    page.init_distributed = lambda folder: (0, 5)
    with pytest.raises(ValueError, match="5 ranks cannot split a global batch of 24"):
        page.train(tmp_path, [])


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("name", ["the optimizer is not restored", "no save on a warning"])
def test_the_questions_edits_fail_no_other_check(name, tmp_path):
    (broken,) = (broken for broken in LESSON.breaks if broken.name == name)
    harness.run(NAME, tmp_path, *ALONE, broken=broken)
    assert harness.failed_checks(harness.record(tmp_path)) == list(broken.fails)


@pytest.mark.parametrize("steps", [7, 101])
def test_steps_that_cannot_work_are_refused(steps, tmp_path):
    with pytest.raises(everyrank.BadInput, match="--steps"):
        harness.run(NAME, tmp_path / "out", "--steps", steps)
    assert not (tmp_path / "out").exists()


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("trial", range(10))
def test_a_killed_rank_ends_with_an_unbroken_runs_weights_ten_times_of_ten(trial, tmp_path):
    # Either rank dies, at each step in turn: before the first checkpoint and on the last step too.
    page = harness.definitions(NAME, tmp_path, "--seed", trial, "--steps", 10)
    kill, folder = page.Fault("kill", rank=trial % 2, step=trial + 1, restart=0), tmp_path / "job"
    assert page.run.launch(page.run_job, folder, "only", 2, [kill], nproc=1) == [0]
    assert starts(page, folder)[1:] == [(2, trial - trial % page.SAVE_EVERY + 1, 10)]
    assert gap_to_an_unbroken_run(page, folder) <= 1e-12


@pytest.mark.full
def test_a_node_joins_and_then_dies(tmp_path, monkeypatch):
    page = harness.definitions(NAME, tmp_path)
    for key, value in (store.loopback_variables() | server.NO_GPUS).items():
        monkeypatch.setenv(key, value)
    holds = [page.Fault("join", 0, step=3, restart=0), page.Fault("die", 1, step=12, restart=0)]
    flags = (
        *("--nnodes", "1:2", "--rdzv-endpoint", str(tmp_path / "rendezvous")),
        *("--rdzv-conf", "store_type=file,last_call_timeout=4,keep_alive_interval=2"),
    )

    def held(kind):
        return wait_for(lambda: [e for e in page.events(tmp_path) if e["due"] == kind])[0]

    nodes = [page.torchrun(tmp_path, tmp_path, "early", 1, holds, *flags)]
    try:
        held("join")
        nodes.append(page.torchrun(tmp_path, tmp_path, "late", 1, holds, *flags))
        parent = psutil.Process(held("die")["pid"]).ppid()
        wait_for(lambda: starts(page, tmp_path)[-1][2] == 12)
        dying, survivor = sorted(nodes, key=lambda node: node.pid != parent)
        dying.kill()
        dying.communicate()  # closes the pipe, which ends its rank
        assert survivor.wait(120) == 0
    finally:
        for node in nodes:
            node.kill()
            node.stdin.close()
            node.wait()
    assert starts(page, tmp_path) == [(1, 1, 3), (2, 4, 12), (1, 11, 20)]
    assert gap_to_an_unbroken_run(page, tmp_path) <= 1e-12


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize(("number", "when"), [(signal.SIGKILL, "train"), (signal.SIGINT, "start")])
def test_a_driver_that_is_ended_leaves_no_process_and_listened_on_loopback(number, when, tmp_path):
    command = [sys.executable, catalog.find(NAME).main, "--device", "cpu", "--out", tmp_path]
    driver = subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
    )
    family, addresses = set(), set()

    def ready():
        assert driver.poll() is None
        ranks = 0
        for process in psutil.Process(driver.pid).children(recursive=True):
            family.add(process)
            with suppress(psutil.Error):
                ranks += "TORCHELASTIC_RUN_ID" in process.environ()
                sockets = process.net_connections()
                addresses.update(s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN)
        training = any(file.stat().st_size for file in tmp_path.glob("jobs/*/events.jsonl"))
        return training if when == "train" else ranks == 2

    def alive():
        found = []
        for process in family:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    try:
        wait_for(ready)
        driver.send_signal(number)
        assert driver.wait(30) != 0
        wait_for(lambda: not alive(), seconds=10)
    finally:
        driver.kill()
        driver.wait()
        for process in alive():
            process.kill()
    assert addresses <= {"127.0.0.1", "::1"}

"""``--timeout`` ends a run under NCCL too, and the message says so."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import everyrank
from tests import processes

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("four_gpus")]


def worker(run, collectives_before):
    torch.cuda.set_device(run.device)
    dist.init_process_group("nccl", timeout=run.timeout)
    total = torch.ones(1, device=run.device)
    for _ in range(collectives_before):
        dist.all_reduce(total)
    if int(os.environ["RANK"]) == 1:
        loading_for_ever()
    dist.all_reduce(total)
    return total.item()


def loading_for_ever():
    time.sleep(600)


@pytest.mark.parametrize(
    ("ranks", "collectives_before"), [(3, 0), pytest.param(3, 1, marks=pytest.mark.full)]
)
def test_a_stuck_rank_is_named(ranks, collectives_before, tmp_path):
    flags = ["--device", "cuda", "--nproc", str(ranks), "--timeout", "3", "--out", str(tmp_path)]
    run = everyrank.start("test", argv=flags)
    with pytest.raises(everyrank.RankFailure) as caught:
        run.launch(worker, run, collectives_before)
    message = str(caught.value)
    assert caught.value.ranks == [1]
    assert message.startswith("rank 1 kept the others waiting")
    assert "in loading_for_ever" in message
    assert "signal 6" not in message


PROGRAM = """
import everyrank
from tests.cuda.test_timeouts import worker

run = everyrank.start("test")
run.launch(worker, run, 0)
"""


@pytest.mark.full
def test_under_torchrun_too(tmp_path):
    (tmp_path / "main.py").write_text(PROGRAM)
    status, output = processes.torchrun(tmp_path, 2, "main.py", "--timeout", 20)
    assert status != 0
    assert "Timed out after 20 seconds waiting for the other ranks in all_reduce" in output

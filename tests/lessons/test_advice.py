"""What the pages say of PyTorch in passing, where no program of theirs runs it."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.run import get_args_parser
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.full


def test_gloo_averages(on_two_ranks):
    def average(rank):
        value = torch.tensor([1.0 + 2 * rank])
        dist.all_reduce(value, dist.ReduceOp.AVG)
        return value.item()

    assert on_two_ranks(average) == [2, 2]


def test_pytorchs_stage_one_halves_the_state_and_broadcasts_every_weight(on_two_ranks):
    def step(rank):
        model = DistributedDataParallel(nn.Sequential(*(nn.Linear(16, 16, False) for _ in "ab")))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        model(torch.rand(4, 16)).sum().backward()
        with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
            optimizer.step()
        sent = sum(call.kwargs["tensor"].nbytes for call in broadcast.call_args_list)
        return sent, sum(state["exp_avg"].nbytes for state in optimizer.optim.state.values())

    assert on_two_ranks(step) == [(2048, 1024)] * 2


def test_torchrun_takes_the_flags_that_the_pages_name():
    flags = "--shutdown-timeout 120 --standalone --nproc-per-node gpu --log-dir x --tee 3 train.py"
    assert get_args_parser().parse_args(flags.split()).shutdown_timeout == 120

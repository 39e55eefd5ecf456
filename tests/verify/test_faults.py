"""Each fault is traced to its step, its parameter and its cause."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.verify.samples import (
    Centred,
    Net,
    Tied,
    adam,
    attention,
    cases,
    fsdp,
    full,
    judged,
    mesh,
    partly_trained,
    rows,
    stepping,
    summing,
    tp,
    unevenly,
    unwrapped,
)


def untying(model):
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh(), plan)


def with_own_seeds(model):
    torch.manual_seed(dist.get_rank())
    return tp(model)


def late(model, optimizer, batch, count=[0]):  # noqa: B006
    count[0] += 1
    stepping(scale=3 if count[0] == 3 else 1)(model, optimizer, batch)


def one_value_off(model):
    model.down.weight.register_hook(lambda gradient: gradient + 1e-3 * (torch.arange(16) == 5))
    return DDP(model)


def contrastive(model, batch):
    output = model(batch[0])
    return F.cross_entropy(output @ output.T, torch.arange(len(output)))


def padded(model, batch):
    output = model(batch[0]).square().sum(1)
    return (output * batch[1]).sum() / batch[1].sum()


#: The arguments, then the step, the parameter (None for any) and the cause.
WRONG = {
    "no wrapper": (
        {"parallelize": unwrapped},
        (1, None, "the ranks never synchronise this gradient"),
    ),
    "a sum, which Adam hides": (
        {"parallelize": unwrapped, "step": summing, "optimizer": partial(adam, eps=1e-30)},
        (1, "up.weight", "gradient 2 times too large"),
    ),
    "a seed for each rank": (
        {"model": lambda: (torch.manual_seed(dist.get_rank()), Net())[1], "parallelize": fsdp},
        (0, None, "different initial weights"),
    ),
    "a layer outside FSDP": (
        {"parallelize": lambda model: (fsdp(model.up), model)[1]},
        (1, None, "the ranks never synchronise this gradient"),
    ),
    "a fault in the third step": ({"step": late}, (3, "up.weight", "gradient 3 times too large")),
    "one layer, slightly": (
        {"parallelize": one_value_off},
        (1, "down.weight", "not clear from the numbers"),
    ),
    "untied weights": (
        {"model": Tied, "parallelize": untying, "split": False},
        (1, None, "tied weights came apart"),
    ),
    "a batch cut for tensor parallelism": (
        {"parallelize": tp},
        (1, None, "tensor-parallel ranks got different data"),
    ),
    "tensor parallelism with other masks on each rank": (
        {
            "loss": lambda model, b: F.cross_entropy(F.dropout(model(b[0])), b[1]),
            "parallelize": with_own_seeds,
            "split": False,
        },
        (1, "down.bias", "the ranks' copies drift apart"),
    ),
    "ranks left in eval mode": (
        {"model": lambda: Net(nn.BatchNorm1d(16)), "parallelize": lambda model: DDP(model).eval()},
        (1, None, "BatchNorm in one process only"),
    ),
    "a buffer from each rank's own part": (
        {"model": lambda: Net(Centred())},
        (1, "middle.centre", "a buffer is not synchronised"),
    ),
    "a frozen layer": (
        {"parallelize": lambda model: (model.down.bias.requires_grad_(False), DDP(model))[1]},
        (1, "down.bias", "no gradient on the ranks"),
    ),
    "a thawed layer": (
        {"model": partly_trained, "parallelize": lambda model: fsdp(model.requires_grad_())},
        (1, "up.bias", "a gradient on the ranks only"),
    ),
    "a learning rate times the world size": (
        {"optimizer": lambda model: adam(model, lr=1e-3 * dist.get_world_size())},
        (1, "up.weight", "update 2 times too large"),
    ),
    "uneven parts": ({"split": unevenly}, (1, None, "a mean of the ranks' means")),
    "a contrastive loss": (
        {"loss": contrastive},
        (1, None, "the loss or the model mixes the samples of a batch"),
    ),
    "a part that is all padding": (
        {"loss": padded, "batches": [(rows()[0][0], torch.arange(12) < 6)]},
        (1, "up.weight", "NaN or infinity on the ranks"),
    ),
    "Python's random numbers": (
        {"model": lambda: Net(lambda x: x * torch.tensor([[random.random()] for _ in x]))},
        (1, None, "random numbers that cannot be frozen"),
    ),
}


@pytest.mark.parametrize(
    "case", cases(WRONG, quick=["a sum, which Adam hides", "a seed for each rank"])
)
def test_a_fault_is_traced_to_its_step_its_parameter_and_its_cause(case):
    options, (step, parameter, cause) = case
    report = judged(**options)
    assert (report.verdict, report.step, report.cause) == ("wrong", step, cause), str(report)
    assert report.parameter == (parameter or report.parameter)
    assert report.parameter in str(report)
    assert max(map(len, str(report).splitlines())) <= 92


@full
def test_clipping_on_the_ranks_alone_points_to_the_reference_step():
    assert "norm is 0.1, so your step seems to clip" in judged(step=stepping(clip=0.1)).advice


@full
def test_rounding_that_the_optimizer_magnifies_is_no_fault():
    options = {"model": partial(attention, 0.0), "optimizer": partial(adam, eps=1e-20)}
    report = judged(**options)
    assert (report.verdict, report.cause) == ("different", "rounding"), str(report)
    assert judged(**options, step=late).cause == "gradient 3 times too large"

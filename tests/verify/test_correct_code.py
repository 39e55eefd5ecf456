"""Correct code is equal, or different for a harmless cause."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from tests.verify.samples import (
    Centred,
    Net,
    Through,
    Tied,
    adam,
    attention,
    cases,
    entropy,
    fsdp,
    full,
    judged,
    partly_trained,
    rows,
    stepping,
    summing,
    tp,
    unevenly,
    unwrapped,
)


def compressed(model):
    ddp = DDP(model)
    ddp.register_comm_hook(None, fp16_compress_hook)
    return ddp


def on_two_axes(model):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    fully_shard(tp(model, grid["tp"]), mesh=grid["dp"])


def zero(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)


def scheduled(model):
    optimizer = adam(model)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def scaled_step(model, optimizer, batch):
    scaler = torch.amp.GradScaler("cpu")
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = entropy(model, batch)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def accumulating(model, optimizer, batch):
    first, second = zip(*(tensor.chunk(2) for tensor in batch), strict=True)
    with model.no_sync():
        (entropy(model, first) / 2).backward()
    (entropy(model, second) / 2).backward()
    optimizer.step()
    optimizer.zero_grad()


def by_count(model, batch):
    count = torch.tensor(len(batch[1]), dtype=torch.float32)
    dist.all_reduce(count)
    total = F.cross_entropy(model(batch[0]), batch[1], reduction="sum")
    return total * (dist.get_world_size() / count)


def in_stages(model, optimizer, batch):
    optimizer.zero_grad()
    hidden = torch.empty(len(batch[0]), 16)
    if dist.get_rank() == 0:
        output = model.up(batch[0]).tanh()
        dist.send(output.detach(), 1)
        dist.recv(hidden, 1)
        output.backward(hidden)
    else:
        dist.recv(hidden, 0)
        F.cross_entropy(model.down(hidden.requires_grad_()), batch[1]).backward()
        dist.send(hidden.grad, 0)
    optimizer.step()


CLASS_WEIGHTS = torch.full((4,), 0.3)
EQUAL = {
    "FSDP2 with mixed precision and clipping": {
        "parallelize": partial(fsdp, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
        "step": stepping(clip=0.1),
        "reference_step": stepping(clip=0.1),
        "nproc": 3,
    },
    "FSDP2 and tensor parallelism": {
        "parallelize": on_two_axes,
        "nproc": 4,
        "split": lambda batch, rank, _: [tensor.chunk(2)[rank // 2] for tensor in batch],
    },
    "pipeline stages": {
        "parallelize": lambda model: delattr(model, ("down", "up")[dist.get_rank()]),
        "step": in_stages,
        "split": False,
    },
    "tied weights": {"model": Tied, "parallelize": fsdp},
    "frozen and unused parameters": {
        "model": partly_trained,
        "parallelize": partial(DDP, find_unused_parameters=True),
        "optimizer": adam,
    },
    "float32 casts and constants": {
        "model": lambda: Net(lambda x: x.float().softmax(1, dtype=torch.float32).bfloat16()),
        "loss": lambda model, b: F.cross_entropy(model(b[0].float()).float(), b[1], CLASS_WEIGHTS),
        "nproc": 3,
        "tolerance": 1e-10,
    },
    "wrappers": {
        "parallelize": lambda model: torch.compile(DDP(Through(model, lambda inner, x: inner(x))))
    },
    "a compression hook": {"parallelize": compressed},
    "a loss scaler": {"step": scaled_step},
    "a loss scaler and fused Adam": {"step": scaled_step, "optimizer": partial(adam, fused=True)},
    "microbatches": {"step": accumulating},
    "a sharded optimizer": {"optimizer": zero},
    "a schedule": {"optimizer": scheduled},
    "uneven parts, counted": {"loss": by_count, "split": unevenly, "tolerance": 1e-10},
    "Adam on attention's keys, whose bias has no gradient": {
        "model": partial(attention, 0.0),
        "optimizer": adam,
    },
    "a sum that the learning rate makes up for": {
        "parallelize": unwrapped,
        "step": summing,
        "optimizer": lambda m: torch.optim.SGD(m.parameters(), 0.1 / dist.get_world_size()),
    },
    "an ignored buffer": {"model": lambda: Net(Centred()), "ignore": ["*.centre"]},
    "InstanceNorm": {"model": lambda: Net(lambda x: F.instance_norm(x[:, None])[:, 0])},
    "different seeds, which DDP mends": {
        "model": lambda: (torch.manual_seed(dist.get_rank()), Net())[1]
    },
    "sparse gradients": {
        "model": lambda: nn.Embedding(4, 4, sparse=True),
        "loss": lambda model, batch: entropy(model, (batch[1], batch[1])),
    },
}


@pytest.mark.parametrize("options", cases(EQUAL, quick=[next(iter(EQUAL))]))
def test_correct_code_is_equal(options):
    report = judged(**options)
    assert report.verdict == "equal", str(report)
    assert len(report.differences) == 4


def test_tensor_parallelism_is_equal_and_the_report_counts_its_shards():
    report = judged(parallelize=tp, split=False)
    assert (report.verdict, len(report.differences)) == ("equal", 4), str(report)
    assert "with 3 of 4 parameters sharded" in report.summary


NOISY = {
    "BatchNorm and dropout": (
        lambda: Net(nn.Sequential(nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.7))),
        "BatchNorm and dropout",
    ),
    "BatchNorm with no running statistics": (
        lambda: Net(nn.BatchNorm1d(16, track_running_stats=False)),
        "BatchNorm",
    ),
    "functional dropout": (lambda: Net(F.dropout), "dropout"),
    "attention dropout": (
        lambda: Net(
            lambda x: F.scaled_dot_product_attention(
                *[x.view(-1, 1, 4, 4)] * 3, dropout_p=0.3
            ).flatten(1)
        ),
        "dropout",
    ),
    "a transformer layer": (partial(attention, 0.1), "dropout"),
    "dropout in an LSTM": (
        lambda: Net(Through(nn.LSTM(16, 16, 2, dropout=0.5), lambda rnn, x: rnn(x[None])[0][0])),
        "dropout",
    ),
    "recomputed dropout": (
        lambda: Net(lambda x: checkpoint(lambda x: F.dropout(x).tanh(), x, use_reentrant=False)),
        "dropout",
    ),
    "noise": (
        lambda: Net(
            lambda x: (
                x * torch.randn_like(x) * (torch.rand(x.shape) > 0.5)
                + torch.randint(1, 3, x.shape)
                + torch.empty_like(x).uniform_(-1, 1)
                + torch.normal(x.detach(), 0.1)
            )
        ),
        "random numbers",
    ),
}


@pytest.mark.parametrize("case", cases(NOISY, quick=["BatchNorm and dropout"]))
def test_a_harmless_cause_is_named(case):
    model, cause = case
    report = judged(model, check=True, optimizer=adam)
    assert (report.verdict, report.cause, report.step) == ("different", cause, 1), str(report)


@pytest.mark.parametrize("noise", ["BatchNorm and dropout", pytest.param("noise", marks=full)])
def test_a_harmless_cause_excuses_no_fault(noise):
    model, cause = NOISY[noise]
    report = judged(model, step=stepping(scale=1.001), optimizer=adam)
    assert (report.verdict, report.cause) == ("wrong", "gradient 0.1% too large")
    assert " and ".join(report.frozen) == cause


@full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("seed", range(20))
def test_no_false_alarm(seed):
    def noisy():
        return Net(nn.Sequential(nn.BatchNorm1d(16), nn.ReLU(), attention(0.1).middle))

    shared = {"batches": rows(seed), "seed": seed, "optimizer": adam if seed % 2 else None}
    reports = [
        judged(noisy, **shared),
        judged(partial(attention, 0.0), parallelize=fsdp, nproc=3, **shared),
        judged(parallelize=tp, split=False, **shared),
    ]
    assert [report.verdict for report in reports] == ["different", "equal", "equal"]
    assert reports[0].cause == "BatchNorm and dropout"

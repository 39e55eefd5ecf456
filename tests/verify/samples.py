"""Small models, batches and steps that the tests of `everyrank.verify` share."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from everyrank.tools.verify import verify

full = pytest.mark.full


class Net(nn.Module):
    """An MLP with ``middle`` between its layers: a module, or a function of the activations."""

    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.up, self.middle, self.down = nn.Linear(8, 16), middle, nn.Linear(16, 4)

    def forward(self, x):
        return self.down(self.middle(self.up(x)))


class Through(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(4, 8), nn.Linear(8, 4, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.embed(x.argmax(1) % 4).tanh())


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x):
        self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
        return x.tanh()


def rows(seed=0, size=12):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(size, 8, generator=generator), torch.randint(4, (size,), generator=generator))
        for _ in range(3)
    ]


def entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def fsdp(model, **options):
    return fully_shard(model, mesh=mesh(), **options)


def tp(model, on=None):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(model, on or mesh(), plan)


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), **options)


def stepping(scale=1, clip=None):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        (scale * entropy(model, batch)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()

    return step


def judged(model=Net, loss=entropy, batches=None, parallelize=DDP, **options):
    options = {"check": False, "timeout": 30, **options}
    return verify(model, loss, rows() if batches is None else batches, parallelize, **options)


def partly_trained():
    model = Net()
    model.up.bias.requires_grad_(False)
    model.spare = nn.Linear(2, 2)
    return model


def summing(model, optimizer, batch):
    optimizer.zero_grad()
    entropy(model, batch).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()


def unwrapped(model):
    return model


def attention(dropout):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
    return Net(Through(layer, lambda layer, x: layer(x.view(-1, 2, 8)).flatten(1)))


def cases(table, quick):
    return [pytest.param(table[n], id=n, marks=[] if n in quick else [full]) for n in table]


def unevenly(batch, rank, _):
    return [tensor.tensor_split([5])[rank] for tensor in batch]

"""Train a model whose wide MLP is split between the ranks: tensor parallelism, by hand."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

STEPS = 50
BATCH = 64  # every rank reads all of it


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor) -> Tensor:
        total = partial.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Model(nn.Module):
    def __init__(self, rank: int, world_size: int) -> None:
        super().__init__()
        self.embed = nn.Linear(8, 16)
        self.up = nn.Linear(16, 256, bias=False)
        self.down = nn.Linear(256, 16, bias=False)
        self.head = nn.Linear(16, 1)
        # Each rank keeps its part of the 256 features.
        self.up.weight = nn.Parameter(self.up.weight.chunk(world_size, dim=0)[rank].clone())
        self.down.weight = nn.Parameter(self.down.weight.chunk(world_size, dim=1)[rank].clone())

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.embed(x)
        partial = self.down(F.gelu(self.up(hidden)))
        return self.head(hidden + SumOverRanks.apply(partial))


def make_data(*shape: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(*shape, 8)
    return inputs, inputs[..., :1] * inputs[..., 1:2]


def train(rank: int, world_size: int) -> None:
    inputs, targets = make_data(STEPS, BATCH)
    held_out, held_out_targets = make_data(64)
    model = Model(rank, world_size)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.07, momentum=0.8)

    for step in range(STEPS):
        loss = F.mse_loss(model(inputs[step]), targets[step])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            print(f"step {step + 1} loss {loss.item():.4f}")

    with torch.no_grad():
        loss = F.mse_loss(model(held_out), held_out_targets)
    if rank == 0:
        print(f"held-out loss {loss:.4f}")


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)  # so that rounding explains no difference
    torch.manual_seed(0)  # every rank makes the same data and the same initial weights
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    train(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()

"""Train a classifier with DDP, and log its loss."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 20
BATCH = 64  # over all the ranks


def make_data(*shape: int) -> tuple[Tensor, Tensor]:
    """The label says which of a sample's first four features is the largest."""
    inputs = torch.randn(*shape, 16)
    return inputs, inputs[..., :4].argmax(-1)


def mean_loss(loss: Tensor) -> float:
    total = loss.detach().clone()
    dist.reduce(total, dst=0)
    return total.item() / dist.get_world_size()


def train(rank: int, world_size: int) -> None:
    inputs, labels = make_data(STEPS, BATCH)
    net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    for step in range(STEPS):
        x, y = inputs[step, rank::world_size], labels[step, rank::world_size]
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 5 == 4:
            print(f"step {step + 1} loss {mean_loss(loss):.4f}")


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)  # so that rounding explains no difference
    torch.manual_seed(0)  # every rank makes the same data and the same initial weights
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    train(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()

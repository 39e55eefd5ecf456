"""Train a classifier with DDP, and evaluate it on held-out samples."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS = 20
BATCH = 64  # over all the ranks


def make_data(*shape: int) -> tuple[Tensor, Tensor]:
    """The label says which of a sample's first four features is the largest."""
    inputs = torch.randn(*shape, 16)
    return inputs, inputs[..., :4].argmax(-1)


@torch.no_grad()
def evaluate(net: nn.Module, held_out: TensorDataset) -> tuple[float, float]:
    loader = DataLoader(held_out, batch_size=8, sampler=DistributedSampler(held_out, shuffle=False))
    totals = torch.zeros(3)
    for x, y in loader:
        logits = net(x)
        totals[0] += F.cross_entropy(logits, y, reduction="sum")
        totals[1] += (logits.argmax(-1) == y).sum()
        totals[2] += len(y)
    dist.all_reduce(totals)
    loss, correct, count = totals.tolist()
    return loss / count, correct / count


def train(rank: int, world_size: int) -> None:
    inputs, labels = make_data(STEPS, BATCH)
    held_out = TensorDataset(*make_data(50))
    net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    for step in range(STEPS):
        x, y = inputs[step, rank::world_size], labels[step, rank::world_size]
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    held_out_loss, accuracy = evaluate(net, held_out)
    if rank == 0:
        print(f"held-out loss {held_out_loss:.4f}")
        print(f"held-out accuracy {accuracy:.4f}")


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)  # so that rounding explains no difference
    torch.manual_seed(0)  # every rank makes the same data and the same initial weights
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    train(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()

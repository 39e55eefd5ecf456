"""Train a classifier with DDP, in jobs that each go on from the last one's checkpoint."""

import argparse
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 18
BATCH = 64  # over all the ranks
CHECKPOINTS = Path("checkpoints")


def make_data(*shape: int) -> tuple[Tensor, Tensor]:
    """The label says which of a sample's first four features is the largest."""
    inputs = torch.randn(*shape, 16)
    return inputs, inputs[..., :4].argmax(-1)


def save(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    dcp.save(state, checkpoint_id=CHECKPOINTS / f"step-{step:02}")


def load(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    state: dict = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 0}
    dcp.load(state, checkpoint_id=max(CHECKPOINTS.iterdir()))
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def train(rank: int, world_size: int) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--stop-at", type=int, default=STEPS, help="this job's last step")
    stop_at = parser.parse_args().stop_at

    inputs, labels = make_data(STEPS, BATCH)
    held_out, held_out_labels = make_data(128)
    net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    start = load(model, optimizer) if CHECKPOINTS.exists() else 0

    for step in range(start, stop_at):
        x, y = inputs[step, rank::world_size], labels[step, rank::world_size]
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    save(model, optimizer, max(start, stop_at))

    if rank == 0:
        with torch.no_grad():
            print(f"held-out loss {F.cross_entropy(net(held_out), held_out_labels):.4f}")


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)  # so that rounding explains no difference
    torch.manual_seed(0)  # every rank makes the same data and the same initial weights
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    train(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()

"""Train a pipeline, a stage on each rank, with the one-forward-one-backward (1F1B) schedule."""

from collections import deque
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

STEPS = 6
MICRO_BATCHES = 8
SHAPE = (8, 16)  # of a micro-batch, wherever it is in the model


def run_schedule(stage: nn.Module, inputs: Tensor, targets: Tensor) -> float:
    """One batch's forward and backward passes. On the last rank, it returns the loss."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    in_flight: deque[tuple[Tensor, Tensor]] = deque()
    losses = []

    def send(tensor: Tensor, peer: int) -> None:
        dist.send(tensor, peer)

    def receive(peer: int) -> Tensor:
        tensor = torch.empty(SHAPE)
        dist.recv(tensor, peer)
        return tensor

    def forward(index: int) -> None:
        x = inputs[index] if rank == 0 else receive(rank - 1).requires_grad_()
        y = stage(x)
        if rank == last:
            y = F.mse_loss(y, targets[index]) / MICRO_BATCHES
            losses.append(y.item())
        else:
            send(y.detach(), rank + 1)
        in_flight.append((x, y))

    def backward() -> None:
        x, y = in_flight.popleft()
        y.backward(None if rank == last else receive(rank + 1))
        if x.grad is not None:
            send(x.grad, rank - 1)

    warm_up = last - rank
    for index in range(MICRO_BATCHES):
        forward(index)
        if index >= warm_up:
            backward()
    while in_flight:
        backward()
    return sum(losses)


def train(rank: int, world_size: int) -> None:
    inputs = torch.randn(STEPS, MICRO_BATCHES, *SHAPE)
    targets = inputs[..., :1].tanh().expand_as(inputs)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)))
    size = len(model) // world_size
    stage = model[rank * size : (rank + 1) * size]
    optimizer = torch.optim.SGD(stage.parameters(), lr=2.0)

    for step in range(STEPS):
        optimizer.zero_grad()
        loss = run_schedule(stage, inputs[step], targets[step])
        optimizer.step()
        if rank == world_size - 1:
            print(f"step {step + 1} loss {loss:.4f}")
    dist.barrier()


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)  # so that rounding explains no difference
    torch.manual_seed(0)  # every rank makes the same data and the same initial weights
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    train(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()

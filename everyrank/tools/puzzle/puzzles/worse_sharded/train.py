"""Fit a regression with FSDP."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS = 30
BATCH = 64  # over all the ranks
MAX_NORM = 0.15


def make_data(*shape: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(*shape, 16)
    return inputs, inputs[..., :4] - inputs[..., 4:8]


@torch.no_grad()
def clip(gradients: list) -> None:
    tensors = [gradient.to_local() for gradient in gradients]
    norm = torch.stack([tensor.norm() for tensor in tensors]).norm()
    for tensor in tensors:
        tensor *= (MAX_NORM / (norm + 1e-6)).clamp(max=1)


def train(rank: int, world_size: int) -> None:
    inputs, targets = make_data(STEPS, BATCH)
    held_out, held_out_targets = make_data(64)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    mesh = init_device_mesh("cpu", (world_size,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)

    for step in range(STEPS):
        x, y = inputs[step, rank::world_size], targets[step, rank::world_size]
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        clip([parameter.grad for parameter in model.parameters()])
        optimizer.step()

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

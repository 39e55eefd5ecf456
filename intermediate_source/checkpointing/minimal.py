"""Train with FSDP, save after each epoch, and resume on any number of ranks.

torchrun --standalone --nproc-per-node 2 minimal.py
"""

import inspect
import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS, GLOBAL_BATCH, MAX_NORM = 3, 48, 1.0
CHECKPOINTS = Path("minimal-checkpoints")  # on a disk that all nodes share


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(64), nn.LayerNorm(64)
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64, bias=False) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, x: Tensor) -> Tensor:  # [batch, length, 64], with 8 heads of size 8
        h = self.norm1(x)
        q, k, v = (f(h).unflatten(2, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 64)
        self.layers = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.embed(x)))


def loss_fn(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def save(model: nn.Module, optimizer: torch.optim.Optimizer, epoch: int) -> None:
    # Never before the first step: get_state_dict would make the optimizer count one.
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}  # add any scheduler, here and below
    dcp.save(state, checkpoint_id=CHECKPOINTS / f"epoch-{epoch}")


def resume(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Load the newest checkpoint, if there is one. Returns the epochs done."""
    finished = CHECKPOINTS.glob("epoch-*/.metadata")  # a save writes this file last
    epoch = max((int(f.parent.name.removeprefix("epoch-")) for f in finished), default=0)
    if epoch > 0:
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments}
        dcp.load(state, checkpoint_id=CHECKPOINTS / f"epoch-{epoch}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        print(f"rank {dist.get_rank()} resumes after epoch {epoch}")
    return epoch


def train(device: torch.device) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    text = inspect.getsource(nn.Module)[:10_000]  # some text that you already have
    tokens = torch.tensor(list(text.encode())).unfold(0, 17, 16)  # [samples, 17]
    dataset = TensorDataset(tokens[:, :-1], tokens[:, 1:])  # predict the next token
    assert GLOBAL_BATCH % world_size == 0, "the ranks must divide the global batch"
    sampler = DistributedSampler(dataset, drop_last=True)
    loader = DataLoader(dataset, GLOBAL_BATCH // world_size, sampler=sampler, drop_last=True)
    use_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=use_bf16)

    torch.manual_seed(0)  # on every rank: unlike DDP, FSDP does not copy rank 0's weights
    model = Transformer()  # on the CPU: only its shards go to the device
    mesh = init_device_mesh(device.type, (world_size,))
    policy = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if use_bf16 else torch.float32,  # to gather and to compute
        reduce_dtype=torch.float32,  # to average the gradients
    )
    for layer in model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)  # the rest. Make the optimizer only after this.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for epoch in range(resume(model, optimizer) + 1, EPOCHS + 1):
        sampler.set_epoch(epoch)  # or every epoch has the same order
        torch.manual_seed(epoch * world_size + rank)  # each rank's own dropout masks
        for inputs, targets in loader:
            optimizer.zero_grad()
            with autocast:
                loss = loss_fn(model(inputs.to(device)), targets.to(device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
        save(model, optimizer, epoch)  # every rank writes its own shards
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f} on rank 0")

    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=options)  # every rank must call it
    if rank == 0:
        out = tempfile.mkdtemp(prefix="minimal-", dir=".")  # a new folder, so no file is replaced
        torch.save(weights, f"{out}/model.pt")
        print("saved in", out)


if __name__ == "__main__":
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    if os.getenv("LOCAL_WORLD_SIZE") == os.getenv("WORLD_SIZE"):  # one machine: listen on loopback
        loopback = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    dist.init_process_group(backend, timeout=timedelta(minutes=5))
    train(device)
    # No rank leaves while another still works. The barrier's handle stays in a global, because
    # a rank aborts if one of Gloo's threads frees it while Python exits.
    barrier = dist.barrier(async_op=True, device_ids=[device.index] if backend == "nccl" else None)
    barrier.wait()
    dist.destroy_process_group()

"""Keep a transformer's embedding on a parameter server, and the rest under DDP.

The last rank is the server, and needs no GPU.

torchrun --standalone --nproc-per-node 3 minimal.py
"""

import functools
import inspect
import os
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import rpc
from torch.distributed.optim import DistributedOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS, GLOBAL_BATCH = 3, 48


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
        self.layers = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x))


@functools.cache
def table() -> Tensor:  # this function and the next run on the server
    torch.manual_seed(1)
    return torch.randn(256, 64, requires_grad=True)


def embed(tokens: Tensor) -> Tensor:
    return F.embedding(tokens, table(), sparse=True)


def loss_fn(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(device: torch.device, group: dist.ProcessGroup, turns: dist.ProcessGroup) -> None:
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    text = inspect.getsource(nn.Module)[:10_000]  # some text that you already have
    tokens = torch.tensor(list(text.encode())).unfold(0, 17, 16)  # [samples, 17]
    dataset = TensorDataset(tokens[:, :-1], tokens[:, 1:])  # predict the next token
    assert GLOBAL_BATCH % world_size == 0, "the ranks must divide the global batch"
    sampler = DistributedSampler(dataset, world_size, rank, drop_last=True)
    loader = DataLoader(dataset, GLOBAL_BATCH // world_size, sampler=sampler, drop_last=True)
    use_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=use_bf16)

    torch.manual_seed(0)
    model = Transformer().to(device)
    model = DistributedDataParallel(model, process_group=group)
    dense_refs = [rpc.RRef(parameter) for parameter in model.parameters()]
    optimizer = DistributedOptimizer(torch.optim.AdamW, dense_refs, lr=3e-3)
    # Every trainer steps the table, so divide its rate. That is exact for plain SGD only.
    table_ref = rpc.remote("server", table)
    table_optimizer = DistributedOptimizer(torch.optim.SGD, [table_ref], lr=10 / world_size)

    for epoch in range(1, EPOCHS + 1):
        sampler.set_epoch(epoch)  # or every epoch has the same order
        torch.manual_seed(epoch * world_size + rank)  # each rank's own dropout masks
        for inputs, targets in loader:
            # Gradients go to the context. .grad stays empty, so clipping would do nothing.
            with dist_autograd.context() as context:
                vectors = rpc.rpc_sync("server", embed, args=(inputs,))
                with autocast:
                    loss = loss_fn(model(vectors.to(device)), targets.to(device))
                dist_autograd.backward(context, [loss])
                optimizer.step(context)
                dist.barrier(turns)
                for turn in range(world_size):  # or the updates race on the server
                    if turn == rank:
                        table_optimizer.step(context)
                    dist.barrier(turns)
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f} on rank 0")

    if rank == 0:
        weights = model.module.state_dict() | {"embed.weight": table_ref.to_here().detach()}
        out = tempfile.mkdtemp(prefix="minimal-", dir=".")  # a new folder, so no file is replaced
        torch.save(weights, f"{out}/model.pt")
        print("saved in", out)


if __name__ == "__main__":
    if os.getenv("LOCAL_WORLD_SIZE") == os.getenv("WORLD_SIZE"):  # one machine: listen on loopback
        loopback = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        os.environ["TP_SOCKET_IFNAME"] = loopback  # RPC runs any function for whoever connects
    timeout = timedelta(minutes=5)
    dist.init_process_group("gloo", timeout=timeout)
    rank, server = dist.get_rank(), dist.get_world_size() - 1
    device, backend = torch.device("cpu"), "nccl" if torch.cuda.is_available() else "gloo"
    group = dist.new_group(list(range(server)), timeout, backend)  # DDP leaves the server out
    turns = dist.new_group(list(range(server)), timeout, "gloo")
    if rank == server:
        table()  # before any call can arrive
    elif backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    rpc.init_rpc("server" if rank == server else f"trainer{rank}", rank=rank, world_size=server + 1)
    if rank != server:
        train(device, group, turns)
    rpc.shutdown()  # the server answers calls until every trainer is here
    # No rank leaves while another still works. The barrier's handle stays in a global, because
    # a rank aborts if one of Gloo's threads frees it while Python exits.
    barrier = dist.barrier(async_op=True)
    barrier.wait()
    dist.destroy_process_group()

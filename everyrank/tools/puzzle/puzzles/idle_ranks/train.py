"""Train a next-token model with DDP, on a mix of four sources."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 10
VOCABULARY = 32
PER_SOURCE = 16  # documents from each source in a batch, over all the ranks
SOURCES = {"titles": 4, "chats": 8, "articles": 24, "books": 96}  # the most tokens in a document


def make_document(longest: int) -> Tensor:
    """It counts in threes, from any token."""
    length = int(torch.randint(longest // 2, longest + 1, ()))
    return (torch.randint(VOCABULARY, ()) + 3 * torch.arange(length)) % VOCABULARY


def make_batch() -> list[Tensor]:
    return [make_document(longest) for longest in SOURCES.values() for _ in range(PER_SOURCE)]


def pack(documents: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The tokens and the token after each, end to end, with no padding."""
    return torch.cat([d[:-1] for d in documents]), torch.cat([d[1:] for d in documents])


def train(rank: int, world_size: int) -> None:
    batches = [make_batch() for _ in range(STEPS)]
    net = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Tanh(), nn.Linear(32, VOCABULARY))
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    for step, batch in enumerate(batches):
        size = len(batch) // world_size
        x, y = pack(batch[rank * size : (rank + 1) * size])
        tokens = sum(len(document) - 1 for document in batch)
        loss = F.cross_entropy(model(x), y, reduction="sum") * world_size / tokens
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        total = loss.detach().clone()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step + 1} loss {total.item() / world_size:.4f}")


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)  # so that rounding explains no difference
    torch.manual_seed(0)  # every rank makes the same data and the same initial weights
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    train(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()

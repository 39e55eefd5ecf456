"""
A torchrun template
===================

One file of plain PyTorch to start a project from. It needs nothing but ``torch``. It trains with
DDP, counts each held-out sample once, saves after each epoch and when a scheduler sends SIGTERM,
and resumes exactly. Replace ``datasets`` and ``new_model`` with your own. As it stands, it predicts
each byte of a module of Python's library from the eight before it.

.. code-block:: bash

   torchrun --standalone --nproc-per-node 2 main.py --out runs/first

The same command resumes from ``checkpoint.pt`` in ``--out``, and ``--epochs`` may grow. On one
machine the script listens on loopback only, but ``torchrun`` itself opens a port with no password
on every network interface, so use it behind a firewall.

:doc:`The DDP lesson </intermediate/ddp/main>` explains each part, and has the command for several
machines, which must share ``--out``. Every cluster recipe takes this file as its ``--script``:
see :doc:`/guides/own-code`. For checkpoints that survive a damaged file, start from :doc:`the image
classifier </recipes/image_classifier/main>`.
"""

import argparse
import os
import signal
import sys
import threading
import uuid
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset


def datasets() -> tuple[TensorDataset, TensorDataset]:
    windows = torch.tensor(list(Path(argparse.__file__).read_bytes()[:30_000])).unfold(0, 9, 1)
    train, val = windows.tensor_split([len(windows) * 9 // 10])
    return TensorDataset(train[:, :8], train[:, 8]), TensorDataset(val[:, :8], val[:, 8])


def new_model() -> nn.Module:
    layers = [nn.Embedding(256, 16), nn.Flatten(), nn.Linear(128, 128), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(128, 256))


@torch.no_grad()
def evaluate(model: nn.Module, dataset: TensorDataset, device: torch.device) -> tuple[float, int]:
    # Not DistributedSampler, which repeats samples to give the ranks equally many.
    mine = Subset(dataset, range(dist.get_rank(), len(dataset), dist.get_world_size()))
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)  # score the BatchNorm statistics that rank 0 saves
    model.eval()
    for inputs, targets in DataLoader(mine, batch_size=256):
        totals[0] += F.cross_entropy(model(inputs.to(device)), targets.to(device), reduction="sum")
        totals[1] += len(targets)
    model.train()
    dist.all_reduce(totals)
    return float(totals[0] / totals[1]), int(totals[1])


def save(state: dict[str, object], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")  # a name that no file has
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)  # a kill leaves the old file or the new one


def any_rank(happened: threading.Event, device: torch.device) -> bool:
    """A signal reaches the ranks at different steps, and all must stop at the same one."""
    flag = torch.tensor(int(happened.is_set()), device=device)
    dist.all_reduce(flag)
    return bool(flag)


def train(args: argparse.Namespace, device: torch.device, stop: threading.Event) -> bool:
    """Returns whether it reached the end."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    train_set, val_set = datasets()
    sampler: DistributedSampler[int] = DistributedSampler(train_set, seed=args.seed, drop_last=True)
    loader = DataLoader(train_set, args.batch // world_size, sampler=sampler, drop_last=True)

    torch.manual_seed(args.seed)
    model = new_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    checkpoint, epochs_done, batches_done = args.out / "checkpoint.pt", 0, 0
    flags = {"--batch": args.batch, "--lr": args.lr, "--seed": args.seed}
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
        if not {"model", "optimizer", "epoch"} <= state.keys():
            sys.exit(f"{checkpoint} is not from this script. Choose another --out.")
        if state.get("flags", flags) != flags:
            sys.exit(f"{checkpoint} was trained with {state['flags']}. Use those, or a new --out.")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        epochs_done, batches_done = state["epoch"], state.get("batch", 0)
        if rank == 0:
            print(f"resuming after {epochs_done} epochs and {batches_done} batches", flush=True)
    ddp = DistributedDataParallel(model)

    def save_after(epochs: int, batches: int) -> None:
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save(state | {"epoch": epochs, "batch": batches, "flags": flags}, checkpoint)

    for epoch in range(epochs_done + 1, args.epochs + 1):
        sampler.set_epoch(epoch)
        for batch, (inputs, targets) in islice(enumerate(loader, 1), batches_done, None):
            torch.manual_seed(hash((args.seed, epoch, batch, rank)))  # for dropout, if you add it
            loss = F.cross_entropy(ddp(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if batch % 10 == 0 and any_rank(stop, device):  # not each step: it waits for the GPU
                save_after(epoch - 1, batch)
                return False
        batches_done = 0
        val_loss, samples = evaluate(model, val_set, device)
        if rank == 0:
            print(f"epoch {epoch}: held-out loss {val_loss:.4f} on {samples} samples", flush=True)
        save_after(epoch, 0)
        if epoch < args.epochs and any_rank(stop, device):
            return False
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("runs/template"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=192, help="samples a step, on all ranks")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--init-method", default="env://", help="or file:// and a new shared path")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with: torchrun --standalone --nproc-per-node 2 main.py")
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if args.batch % world_size:
        parser.error(f"--batch must be a multiple of the {world_size} ranks")

    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    if int(os.environ["LOCAL_WORLD_SIZE"]) == world_size:  # one machine: listen on loopback
        loopback = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # the loop saves, and not the handler
    timeout = timedelta(minutes=10)
    dist.init_process_group(backend, args.init_method, timeout, world_size=world_size, rank=rank)
    if rank == 0:
        print(f"{world_size} ranks on {device.type} over {backend}", flush=True)
    finished = train(args, device, stop)
    # No rank leaves while another still works. The barrier's handle stays in a global, because
    # a rank aborts if one of Gloo's threads frees it while Python exits.
    barrier = dist.barrier(async_op=True, device_ids=[device.index] if backend == "nccl" else None)
    barrier.wait()
    dist.destroy_process_group()
    if not finished:
        sys.exit(128 + signal.SIGTERM)  # 0 would tell the scheduler that the job is done

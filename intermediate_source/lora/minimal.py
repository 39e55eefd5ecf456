"""Load a Hugging Face model into FSDP's shards, train a LoRA adapter and save it.

Add --model DIR for a model of your own.

torchrun --standalone --nproc-per-node 2 minimal.py
"""

import argparse
import inspect
import os
import sys
import tempfile
from datetime import timedelta

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS, GLOBAL_BATCH, MAX_NORM = 3, 48, 1.0


def tiny_llama(folder: str) -> str:
    """Random weights that stand in for pretrained ones, so that nothing is downloaded."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=384, hidden_size=128, intermediate_size=128, num_hidden_layers=2
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return folder


def to_meta(module: nn.Module, name: str, p: nn.Parameter) -> nn.Parameter:
    return p if p.is_meta else nn.Parameter(p.to("meta"), p.requires_grad)


@torch.no_grad()
def load(model: nn.Module, folder: str, device: torch.device) -> None:
    buffers = dict(model.named_buffers())
    model.to_empty(device=device)  # memory for the shards. It wipes the buffers.
    for name, buffer in buffers.items():
        model.get_buffer(name).copy_(buffer)  # some, such as RoPE's, are in no file
    names = {*dict(model.named_parameters()), *buffers}  # has a tied weight only once
    state = {name: tensor for name, tensor in model.state_dict().items() if name in names}
    # The files have no adapter, and know each layer by its name from before peft.
    state = {k.replace(".base_layer", ""): v for k, v in state.items() if ".lora_" not in k}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(folder))


@torch.no_grad()
def initialize(adapter: dict[str, nn.Parameter]) -> None:
    """to_empty wiped the adapter too. Start it as peft does: A random, and B zero."""
    torch.manual_seed(0)
    for name, p in adapter.items():
        whole = torch.zeros(p.shape)
        if ".lora_A." in name:
            nn.init.kaiming_uniform_(whole, a=5**0.5)
        p.copy_(distribute_tensor(whole, p.device_mesh, p.placements))


def loss_fn(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(device: torch.device, folder: str) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    text = inspect.getsource(nn.Module)[:10_000]  # some text that you already have
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor(tokenizer.encode(text)).unfold(0, 17, 16)  # [samples, 17]
    dataset = TensorDataset(tokens[:, :-1], tokens[:, 1:])  # predict the next token
    assert GLOBAL_BATCH % world_size == 0, "the ranks must divide the global batch"
    sampler = DistributedSampler(dataset, drop_last=True)
    loader = DataLoader(dataset, GLOBAL_BATCH // world_size, sampler=sampler, drop_last=True)
    use_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=use_bf16)

    config = transformers.AutoConfig.from_pretrained(folder)
    with register_module_parameter_registration_hook(to_meta):  # parameters take no memory
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    # Before fully_shard. It freezes the bfloat16 base, and adds an adapter in float32.
    model = peft.get_peft_model(model, lora)
    mesh = init_device_mesh(device.type, (world_size,))
    policy = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if use_bf16 else torch.float32,  # to gather and to compute
        reduce_dtype=torch.float32,  # to average the gradients
    )
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)  # the rest. Make the optimizer only after this.
    load(model.get_base_model(), folder, device)
    adapter = {name: p for name, p in model.named_parameters() if p.requires_grad}
    initialize(adapter)
    optimizer = torch.optim.AdamW(adapter.values(), lr=2e-4)

    for epoch in range(1, EPOCHS + 1):
        sampler.set_epoch(epoch)  # or every epoch has the same order
        torch.manual_seed(epoch * world_size + rank)  # each rank's own dropout masks
        for inputs, targets in loader:
            optimizer.zero_grad()
            with autocast:
                logits = model(inputs.to(device), use_cache=False).logits
                loss = loss_fn(logits, targets.to(device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f} on rank 0")

    weights = {name: p.detach().full_tensor() for name, p in adapter.items()}  # every rank
    if rank == 0:
        out = tempfile.mkdtemp(prefix="minimal-", dir=".")  # a new folder, so no file is replaced
        model.save_pretrained(out, state_dict=weights)
        print("saved in", out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", metavar="DIR", help="a folder with .safetensors files")
    scratch = tempfile.TemporaryDirectory()
    # Before init_process_group: after it, save_pretrained writes on rank 0 only.
    folder = parser.parse_args().model or tiny_llama(scratch.name)
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    if os.getenv("LOCAL_WORLD_SIZE") == os.getenv("WORLD_SIZE"):  # one machine: listen on loopback
        loopback = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    dist.init_process_group(backend, timeout=timedelta(minutes=5))
    train(device, folder)
    scratch.cleanup()
    # No rank leaves while another still works. The barrier's handle stays in a global, because
    # a rank aborts if one of Gloo's threads frees it while Python exits.
    barrier = dist.barrier(async_op=True, device_ids=[device.index] if backend == "nccl" else None)
    barrier.wait()
    dist.destroy_process_group()

"""Llama 3.1 8B under FSDP2, with the settings of torchtitan's benchmarks of December 2024.

Selective recomputation keeps attention's result and every other product. Norms and rotary
positions are computed in float32, and so is the loss.
"""

import argparse
import os
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

VOCABULARY, HIDDEN, INTERMEDIATE, LAYERS, HEAD, KV_HEADS = 128_256, 4096, 14_336, 32, 128, 8
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--context", type=int, default=8192)
args = parser.parse_args()


class RmsNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(HIDDEN))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        unit = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)
        return unit.type_as(x) * self.weight


def rotated(heads: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (HEAD // 2, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(heads)


def selective() -> Any:
    seen: Counter[bool] = Counter()

    def policy(context: Any, op: Any, *_: Any, **__: Any) -> CheckpointPolicy:
        saved = "attention" in op.__name__
        if op is torch.ops.aten.mm.default:
            seen[context.is_recompute] += 1
            saved = seen[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = RmsNorm(), RmsNorm()
        self.query, self.output = (nn.Linear(HIDDEN, HIDDEN, False) for _ in range(2))
        self.key, self.value = (nn.Linear(HIDDEN, KV_HEADS * HEAD, False) for _ in range(2))
        self.gate, self.up = (nn.Linear(HIDDEN, INTERMEDIATE, False) for _ in range(2))
        self.down = nn.Linear(INTERMEDIATE, HIDDEN, False)

    def attention(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = (each(x).unflatten(-1, (-1, HEAD)) for each in (self.query, self.key, self.value))
        q, k = rotated(q, turns), rotated(k, turns)
        k, v = (each.repeat_interleave(q.shape[2] // KV_HEADS, dim=2) for each in (k, v))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.output(heads.transpose(1, 2).flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))

    def compute(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), turns)
        return x + self.mlp(self.mlp_norm(x))

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        return checkpoint(self.compute, x, turns, use_reentrant=False, context_fn=selective)


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = RmsNorm(), nn.Linear(HIDDEN, VOCABULARY, False)
        self.turns = nn.Buffer(torch.empty(args.context, 1, HEAD // 2, dtype=torch.complex64))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.turns)
        return self.head(self.norm(x))


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
with torch.device("meta"):
    model = Llama()
precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
for block in model.blocks:
    fully_shard(block, mp_policy=precision, reshard_after_forward=block is not model.blocks[-1])
fully_shard(model, mp_policy=precision)
model.to_empty(device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
for _ in range(10):
    windows = torch.randint(VOCABULARY, (args.batch_size, args.context + 1)).cuda()
    optimizer.zero_grad()
    logits = model(windows[:, :-1])
    loss = F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())
    del logits
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()

"""An MPT model under the older FSDP, with the settings of LLM Foundry's published benchmarks.

From its README, its YAML files and Composer: bfloat16 autocast with layer norms in bfloat16 too,
FlashAttention, a cross-entropy on bfloat16 logits, a reduction after every micro-batch, clipping,
and an AdamW that loops over its tensors.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint

VOCABULARY = 50_368
parser = argparse.ArgumentParser()
for name in ("hidden-size", "heads", "layers", "sequence-length", "micro-batch", "accumulation"):
    parser.add_argument(f"--{name}", type=int, required=True)
parser.add_argument("--mixed-precision", choices=["DEFAULT", "PURE"], required=True)
parser.add_argument("--sharding", choices=["FULL_SHARD", "SHARD_GRAD_OP"], required=True)
parser.add_argument("--activation-checkpointing", choices=["true", "false"], required=True)
args = parser.parse_args()


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=False):
            return super().forward(x)


class Block(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm_1, self.norm_2 = LayerNorm(size), LayerNorm(size)
        self.qkv, self.out = nn.Linear(size, 3 * size), nn.Linear(size, size)
        self.up, self.down = nn.Linear(size, 4 * size), nn.Linear(4 * size, size)

    def compute(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm_1(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (args.heads, -1)).transpose(1, 2) for part in parts)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm_2(x))))

    def forward(self, x: Tensor) -> Tensor:
        if args.activation_checkpointing == "true":
            return checkpoint(self.compute, x, use_reentrant=False)
        return self.compute(x)


class Mpt(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, size)
        self.positions = nn.Embedding(args.sequence_length, size)
        self.blocks = nn.Sequential(*(Block(size) for _ in range(args.layers)))
        self.norm = LayerNorm(size)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.blocks(self.tokens(tokens) + self.positions(positions))
        return F.linear(self.norm(x), self.tokens.weight)


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
with torch.device("meta"):
    skeleton = Mpt(args.hidden_size)
reduce_dtype = torch.bfloat16 if args.mixed_precision == "PURE" else torch.float32
model = FullyShardedDataParallel(
    skeleton,
    sharding_strategy=ShardingStrategy[args.sharding],
    auto_wrap_policy=ModuleWrapPolicy([Block]),
    mixed_precision=MixedPrecision(torch.bfloat16, reduce_dtype, torch.bfloat16),
    device_id=torch.cuda.current_device(),
)
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
for step in range(10):
    batch = torch.randint(VOCABULARY, (args.micro_batch * args.accumulation, args.sequence_length))
    for tokens in batch.cuda().split(args.micro_batch):
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(tokens)
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())
        del logits
        (loss / args.accumulation).backward()
    model.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())

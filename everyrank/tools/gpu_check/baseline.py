"""A plain GPT and a plain training loop in the manner of nanoGPT, to hold the trainer against.

It uses nothing else of everyrank: one process, the whole model compiled, and fused AdamW.
"""

import json
import statistics
import sys
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, hidden_size: int, heads: int, intermediate_size: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(
            nn.LayerNorm(hidden_size, bias=False), nn.Linear(hidden_size, 3 * hidden_size, False)
        )
        self.mix = nn.Linear(hidden_size, hidden_size, False)
        self.up = nn.Sequential(
            nn.LayerNorm(hidden_size, bias=False), nn.Linear(hidden_size, intermediate_size, False)
        )
        self.down = nn.Linear(intermediate_size, hidden_size, False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(x)))


class GPT(nn.Module):
    """From windows ``[batch, context + 1]`` to the mean loss of predicting each next token."""

    def __init__(
        self,
        *,
        vocabulary: int,
        hidden_size: int,
        layers: int,
        heads: int,
        intermediate_size: int,
        context: int,
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(vocabulary, hidden_size))  # also the output layer
        self.positions = nn.Parameter(torch.empty(context, hidden_size))
        blocks = [Block(hidden_size, heads, intermediate_size) for _ in range(layers)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(hidden_size, bias=False))
        for name, weight in self.named_parameters():
            if weight.dim() > 1:
                residual = name.endswith(("mix.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / (2 * layers) ** 0.5 if residual else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.body(F.embedding(windows[:, :-1], self.tokens) + self.positions)
        return F.cross_entropy((x @ self.tokens.T).flatten(0, 1), windows[:, 1:].flatten())


def train(
    device: str,
    *,
    batch: int,
    micro_batch: int,
    precision: str,
    compiled: bool,
    steps: int,
    **sizes: Any,
) -> tuple[float, list[float]]:
    """The tokens a second in the median step, and each step's loss."""
    torch.manual_seed(0)
    model = GPT(**sizes).to(device)
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, (0.9, 0.95), fused=True)
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": None}[precision]
    # Real text, because a GPU's power draw, and so its clock, depends on the numbers.
    with open(statistics.__file__, "rb") as file:
        windows = torch.tensor(list(file.read()), device=device).unfold(0, sizes["context"] + 1, 1)
    seconds, losses = [], []
    for _ in range(steps):
        began, total = time.monotonic(), torch.zeros((), device=device)
        for starts in torch.randint(len(windows), (batch,), device=device).split(micro_batch):
            with torch.autocast(device, dtype, enabled=dtype is not None):
                loss = forward(windows[starts]) * (len(starts) / batch)
            scaler.scale(loss).backward()
            total += loss.detach()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(total.item())  # which waits for the GPU
        seconds.append(time.monotonic() - began)
        print(f"step {len(losses)}  loss {losses[-1]:.4g}  {seconds[-1]:.3f} s", flush=True)
    return batch * sizes["context"] / statistics.median(seconds), losses


if __name__ == "__main__":
    speed, losses = train(**{"device": "cuda"} | json.loads(sys.argv[1]))
    if not losses[-1] < losses[0]:
        sys.exit(f"error: the loss went from {losses[0]:.4g} to {losses[-1]:.4g}")
    print(f"{speed} tokens a second")

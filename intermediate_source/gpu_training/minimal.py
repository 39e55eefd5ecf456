"""Train a small transformer on one GPU, or on the CPU.

python minimal.py
"""

import inspect
import tempfile

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, GLOBAL_BATCH, MAX_NORM = 3, 48, 1.0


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


def train(device: torch.device) -> None:
    text = inspect.getsource(nn.Module)[:10_000]  # some text that you already have
    tokens = torch.tensor(list(text.encode())).unfold(0, 17, 16)  # [samples, 17]
    dataset = TensorDataset(tokens[:, :-1], tokens[:, 1:])  # predict the next token
    loader = DataLoader(dataset, GLOBAL_BATCH, shuffle=True, drop_last=True)
    use_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=use_bf16)

    torch.manual_seed(0)
    model = Transformer().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for epoch in range(1, EPOCHS + 1):
        for inputs, targets in loader:
            optimizer.zero_grad()
            with autocast:
                loss = loss_fn(model(inputs.to(device)), targets.to(device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    out = tempfile.mkdtemp(prefix="minimal-", dir=".")  # a new folder, so no file is replaced
    torch.save(model.state_dict(), f"{out}/model.pt")
    print("saved in", out)


if __name__ == "__main__":
    train(torch.device("cuda" if torch.cuda.is_available() else "cpu"))

"""The same Llama in fewer operations, for float32 on a CPU, where there may be no C++ compiler.

The matrix products run at the processor's peak, so what can be saved is the passes over the
activations between them. The parameters are the plain model's, and so are the logits, to rounding.
``--prove`` holds this against the plain model.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from everyrank.models.llama import MLP, Attention, Block, Llama, RMSNorm, causal_attention
from settings import Config

_KNOWN = (Llama, Block, Attention, MLP, RMSNorm, nn.Embedding, nn.Linear, nn.ModuleDict)


def suits(model: nn.Module, config: Config, device: torch.device) -> bool:
    """Whether to use this path. It would skip the ``forward`` of any module that you add."""
    needs_plain_model = (
        config.compile or config.activation_checkpointing or config.fsdp * config.tp > 1
    )
    is_ours = all(type(module) in _KNOWN for module in model.modules())
    return is_ours and device.type == "cpu" and config.precision == "fp32" and not needs_plain_model


def forward(model: Llama, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """From tokens ``[batch, length]`` to the two matrices whose ``linear`` gives the logits."""
    sizes, (batch, length) = model.config, tokens.shape
    exponents = torch.arange(0, sizes.head_width, 2, dtype=torch.float64) / sizes.head_width
    angles = torch.arange(length)[:, None, None] * sizes.rope_base**-exponents
    rotation = torch.complex(angles.cos().float(), angles.sin().float())
    embeddings: Any = model.embed_tokens.weight
    x = F.embedding(tokens.flatten(), embeddings)  # [batch × length, hidden size]
    block: Any
    for depth, block in enumerate(model.layers.values()):
        attention, mlp = block.self_attn, block.mlp
        # The first layer's input depends on the token alone: project the vocabulary, then look up.
        by_token = depth == 0 and len(embeddings) < len(x)
        normed = _Normalize.apply(embeddings if by_token else x, sizes.norm_eps)
        weights = attention.q_proj.weight, attention.k_proj.weight
        heads = []
        for weight in (*(_paired(w, sizes.head_width) for w in weights), attention.v_proj.weight):
            # A norm's weight scales the next matrix, which is smaller than the activations.
            projected = F.linear(normed, weight * block.input_layernorm.weight)
            if by_token:
                projected = projected.index_select(0, tokens.flatten())
            heads.append(projected.view(batch, length, -1, sizes.head_width))
        q, k, v = _rotate(heads[0], rotation), _rotate(heads[1], rotation), heads[2]
        attended = causal_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        x = torch.addmm(x, attended.transpose(1, 2).reshape(x.shape), attention.o_proj.weight.T)

        normed, scale = _Normalize.apply(x, sizes.norm_eps), block.post_attention_layernorm.weight
        gate, up = (
            F.linear(normed, layer.weight * scale) for layer in (mlp.gate_proj, mlp.up_proj)
        )
        x = torch.addmm(x, F.silu(gate) * up, mlp.down_proj.weight.T)
    output: Any = model.lm_head.weight * model.norm.weight  # type: ignore[operator]
    return _Normalize.apply(x, sizes.norm_eps), output


def _paired(weight: Tensor, head_size: int) -> Tensor:
    """Put the two numbers that rotate together side by side. ``q @ k`` is the same in any order."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotary positions, as one product of complex numbers."""
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotation).flatten(-2)


class _Normalize(torch.autograd.Function):
    """RMSNorm without its weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        scale = (x.norm(dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(y := x * scale, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        along_y = (grad * y).mean(-1, keepdim=True)
        return torch.addcmul(grad, y, along_y, value=-1).mul_(scale), None

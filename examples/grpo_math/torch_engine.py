"""The engine that needs no server: a second copy of the model, in the rank's own process.

It keeps the keys and values of earlier tokens, reads a prompt once for all of its samples, and
takes a sample out of the batch when it ends.
"""

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import meshes
import models
from engine import Model, Request, Sample, Setup
from everyrank.huggingface import sharding


def require(model: Model, tp: int, server: str | None) -> None:
    """It runs every model that the trainer does."""


def start(setup: Setup) -> "TorchEngine":
    return TorchEngine(setup)


class TorchEngine:
    def __init__(self, setup: Setup) -> None:
        self.group, self.rows, self.tp = setup.group, setup.rows, len(setup.devices)
        self.index = dist.get_rank(self.group) if self.group else 0
        self.device = setup.devices[self.index]
        self.stop = torch.tensor(setup.model.stop, dtype=torch.long, device=self.device)
        if self.group:
            self.model = self._load_my_part(setup)
        else:
            self.model = models.load(setup.model, setup.dtype).requires_grad_(False).to(self.device)
        self.decoder: type[_Decoder] = _TinyDecoder
        if not setup.model.tiny:
            self.decoder = _CachedDecoder if _cache_keyword(self.model) else _Decoder

    def _load_my_part(self, setup: Setup) -> nn.Module:
        """With no gradients to think of, tensor parallelism is a slice and a sum."""
        model = models.skeleton(setup.model, setup.dtype).requires_grad_(False)
        for name, parameter in model.named_parameters():
            parameter.data = self._my_part(name, parameter.data).contiguous()
        for name, module in model.named_modules():
            if name.endswith(meshes.BY_INPUT):
                module.register_forward_hook(self._add_up)
        sharding.allocate(model, self.device, self.device)
        parts = ((name, self._my_part(name, t)) for name, t in models.read_weights(setup.model))
        sharding.fill(model, parts)
        return model

    def _my_part(self, name: str, whole: Tensor) -> Tensor:
        if self.tp > 1 and name.removesuffix(".bias").endswith(meshes.BY_INPUT):
            return whole / self.tp  # every rank adds this bias before the sum
        dim = meshes.split_dim(name)
        return whole if dim is None else whole.chunk(self.tp, dim)[self.index]

    def _add_up(self, module: nn.Module, inputs: object, output: Tensor) -> None:
        dist.all_reduce(output, group=self.group)

    def update_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        parameters = dict(self.model.named_parameters())
        for name, whole in weights:
            parameters[name].copy_(self._my_part(name, whole.detach()))

    def generate(
        self, requests: Sequence[Request], max_tokens: int, temperature: float
    ) -> list[list[Sample]]:
        at_once = max(1, self.rows // max((request.count for request in requests), default=1))
        batches = (requests[i : i + at_once] for i in range(0, len(requests), at_once))
        return [group for batch in batches for group in self._batch(batch, max_tokens, temperature)]

    @torch.inference_mode()
    def _batch(
        self, requests: Sequence[Request], max_tokens: int, temperature: float
    ) -> list[list[Sample]]:
        # Each request has its own random numbers, so its samples are the same on any mesh.
        uniforms = torch.cat(
            [
                torch.rand(r.count, max_tokens, generator=torch.Generator().manual_seed(r.seed))
                for r in requests
            ]
        ).to(self.device)
        tokens = torch.full_like(uniforms, -1, dtype=torch.long)  # [samples, max_tokens]
        logprobs = torch.zeros_like(uniforms)
        decoder = self.decoder(self.model, self.device)
        logits = decoder.prefill([request.prompt for request in requests])
        counts = torch.tensor([request.count for request in requests], device=self.device)
        copies = torch.repeat_interleave(counts)  # each sample's prompt
        decoder.keep(copies)
        logits, live = logits[copies], torch.arange(len(uniforms), device=self.device)
        for position in range(max_tokens):
            all_logprobs = logits.float().log_softmax(-1)
            chosen = _draw(all_logprobs, temperature, uniforms[live, position])
            if self.group:  # a GPU's running sums may round differently from its neighbour's
                dist.broadcast(chosen, group=self.group, group_src=0)
            tokens[live, position] = chosen
            logprobs[live, position] = all_logprobs.gather(1, chosen[:, None])[:, 0]
            unfinished = (~torch.isin(chosen, self.stop)).nonzero()[:, 0]
            if not len(unfinished) or position == max_tokens - 1:
                break
            if len(unfinished) < len(live):
                decoder.keep(unfinished)
                live, chosen = live[unfinished], chosen[unfinished]
            logits = decoder.step(chosen)
        rows = zip(tokens.tolist(), logprobs.tolist(), (tokens >= 0).sum(1).tolist(), strict=True)
        samples = (Sample(ids[:length], numbers[:length]) for ids, numbers, length in rows)
        return [[next(samples) for _ in range(request.count)] for request in requests]

    def close(self) -> None:
        """There is nothing to stop."""


def _draw(all_logprobs: Tensor, temperature: float, uniforms: Tensor) -> Tensor:
    if temperature == 0:
        return all_logprobs.argmax(-1)
    running = (all_logprobs / temperature).softmax(-1).cumsum(-1)
    chosen = torch.searchsorted(running, uniforms[:, None] * running[:, -1:], right=True)
    return chosen[:, 0].clamp(max=all_logprobs.shape[-1] - 1)


def _cache_keyword(model: nn.Module) -> str | None:
    """What a Hugging Face model calls its KV cache, which depends on the release."""
    takes = inspect.signature(model.forward).parameters
    names = [name for name in ("cache", "past_key_values") if name in takes]
    return names[0] if names and "position_ids" in takes else None


class _Decoder:
    """The next logits of a batch of texts. This one, for models with no cache, reads them anew."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self.texts = prompts
        longest = max(map(len, prompts))
        tokens = torch.tensor([[*p, *[0] * (longest - len(p))] for p in prompts])
        logits = models.logits(self.model, tokens.to(self.device))
        return logits[list(range(len(prompts))), [len(p) - 1 for p in prompts]]

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows, of which some may be the same."""
        self.texts = [self.texts[row] for row in rows.tolist()]

    def step(self, tokens: Tensor) -> Tensor:
        pairs = zip(self.texts, tokens.tolist(), strict=True)
        return self.prefill([[*text, token] for text, token in pairs])


class _CachedDecoder(_Decoder):
    """Prompts are padded on the left, so that every row's next token has the same place."""

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        longest = max(map(len, prompts))
        tokens = torch.tensor([[*[-1] * (longest - len(p)), *p] for p in prompts]).to(self.device)
        self.mask = tokens >= 0  # [rows, length]: false at the padding
        self.cache: Any = None
        self.keyword = str(_cache_keyword(self.model))
        return self._forward(tokens.clamp(min=0))

    def keep(self, rows: Tensor) -> None:
        self.mask = self.mask[rows]
        self.cache.reorder_cache(rows)

    def step(self, tokens: Tensor) -> Tensor:
        self.mask = F.pad(self.mask, (0, 1), value=True)
        return self._forward(tokens[:, None])

    def _forward(self, tokens: Tensor) -> Tensor:
        cache = {self.keyword: self.cache}  # its name differs by model
        output = self.model(
            input_ids=tokens,
            attention_mask=self.mask.long(),
            position_ids=(self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **cache,
        )
        self.cache = output[self.keyword]
        return output.logits[:, -1]


class _TinyDecoder(_CachedDecoder):
    """Rotary attention sees only distances, so padding may shift a row's positions."""

    def keep(self, rows: Tensor) -> None:
        self.mask = self.mask[rows]
        self.cache = {layer: (k[rows], v[rows]) for layer, (k, v) in self.cache.items()}

    def _forward(self, tokens: Tensor) -> Tensor:
        seen = torch.arange(self.mask.shape[1], device=self.device)
        new = seen[-tokens.shape[1] :, None]
        # [rows, 1, new, seen]. Padding attends to itself, so that no row of the mask is empty.
        mask = (self.mask[:, None, None] & (seen <= new)) | (seen == new)
        self.cache = self.cache or {}
        for name, layer in self.model.model.layers.items():
            layer.self_attn.attend = functools.partial(self._attend, name, mask)
        return self.model(tokens, new[:, 0], last=1)[:, 0]

    def _attend(self, layer: str, mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layer in self.cache:
            k, v = torch.cat([self.cache[layer][0], k], 2), torch.cat([self.cache[layer][1], v], 2)
        self.cache[layer] = k, v
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

"""The same job as you would write it for one process: padded batches, and the model's own loss."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from corpus import Corpus
from everyrank import huggingface, training
from everyrank.huggingface import lora, pretrained, structure
from everyrank.huggingface.encoding import Example, count_labels
from parallelize import new_optimizer
from settings import Config


def load(folder: Path, device: torch.device) -> Any:
    model = pretrained.load_whole(folder)
    model.config.get_text_config().output_router_logits = False
    return model.to(device)


def mean_loss(model: Any, batch: Sequence[Example], device: torch.device) -> Tensor:
    def padded(rows: list[Tensor], value: int) -> Tensor:
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value).to(device)

    tokens = [torch.from_numpy(example.tokens) for example in batch]
    ids, mask = padded(tokens, 0), padded([torch.ones_like(row) for row in tokens], 0)
    labelled = padded([torch.from_numpy(example.labelled) for example in batch], 0)
    labels = ids.where(labelled, training.IGNORED)
    return model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss


def first_steps(
    config: Config, source: pretrained.Pretrained, data: Corpus, device: torch.device
) -> list[list[float]]:
    """The loss and the gradient's norm of up to three steps, in float32."""
    model = load(source.folder, device)
    for parameter in structure.routers(model):
        parameter.requires_grad = False
    if config.lora:
        peft_config = lora.peft_config(config, source, model)
        model = huggingface.require("peft").get_peft_model(model, peft_config).eval()
        for name, p in model.get_base_model().named_parameters():
            if p.requires_grad:
                p.detach().copy_(lora.initial(name, p.shape, config.seed))
    optimizer, rows = new_optimizer(config, model), []
    for step in range(1, min(config.steps, 3) + 1):
        for group in optimizer.param_groups:
            group["lr"] = training.learning_rate(config, step)
        loss = mean_loss(model, data.batch(step, config.batch, config.seed), device)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), config.clip)
        optimizer.step()
        optimizer.zero_grad()
        rows.append([loss.item(), norm.item()])
    return rows


@torch.no_grad()
def held_out_loss(model: Any, data: Corpus, size: int, device: torch.device) -> float:
    total = labels = 0.0
    for batch in data.held_out(size):
        total += float(mean_loss(model, batch, device)) * count_labels(batch)
        labels += count_labels(batch)
    return total / labels


def with_adapter(source: pretrained.Pretrained, out: Path, device: torch.device) -> Any:
    peft = huggingface.require("peft")
    return peft.PeftModel.from_pretrained(load(source.folder, device), out / "adapter")

"""torchvision's and transformers' models."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.verify.samples import (
    adam,
    fsdp,
    full,
    judged,
    mesh,
    unwrapped,
)


def resnet():
    from torchvision.models import resnet18

    return resnet18(num_classes=4)


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, **options))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**tokens, n_embd=32, n_layer=2, n_head=4, n_positions=16))


def qwen_moe(balanced):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 16, "moe_intermediate_size": 16, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "output_router_logits": balanced}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **heads, **experts))


def texts(seed=0):
    tokens = torch.randint(64, (3, 6, 10), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": each, "labels": each} for each in tokens]


def own_loss(model, batch):
    return model(**batch).loss


def llama_tp(model):
    plan = {
        f"model.layers.*.*.{name}_proj": RowwiseParallel()
        if name in ("o", "down")
        else ColwiseParallel()
        for name in ("q", "k", "v", "o", "gate", "up", "down")
    }
    parallelize_module(model, mesh(), plan)


@full
@pytest.mark.rotates(1)
@pytest.mark.parametrize(
    ("model", "options", "verdict"),
    [
        (llama, {"parallelize": llama_tp, "split": False}, "equal"),
        (partial(llama, tie_word_embeddings=True), {"parallelize": fsdp, "nproc": 3}, "equal"),
        (partial(llama, attention_dropout=0.2), {"parallelize": fsdp}, "different"),
        (gpt2, {}, "different"),
        (gpt2, {"parallelize": unwrapped}, "wrong"),
        (partial(qwen_moe, balanced=False), {"optimizer": None}, "equal"),
    ],
)
def test_on_transformers_models(model, options, verdict):
    options = {"optimizer": adam} | options
    report = judged(model, own_loss, texts(), **options)
    assert report.verdict == verdict, str(report)


@full
def test_on_resnet18_under_tensor_parallelism():
    def split_head(model):
        parallelize_module(model.fc, mesh(), ColwiseParallel(output_layouts=Replicate()))

    images = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    report = judged(
        resnet, batches=[(images, torch.arange(4))], parallelize=split_head, split=False
    )
    assert report.verdict == "equal", str(report)


@full
def test_a_stock_mixture_of_experts_differs_only_by_its_balancing_loss():
    report = judged(partial(qwen_moe, balanced=True), own_loss, texts())
    assert report.verdict == "different", str(report)

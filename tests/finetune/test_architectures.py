"""In one process: the trainer's packed, chunked loss is plain ``transformers``' padded one."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from everyrank import BadInput
from everyrank.huggingface import packing, pretrained
from everyrank.huggingface.encoding import Example, count_labels
from tests import harness
from tests.finetune import models
from tests.finetune.models import NAME

CPU = torch.device("cpu")
EVERY_TIME = ("llama", "gpt2", "qwen3_moe", "gemma2", "granite", "lfm2")
KINDS = [
    pytest.param(kind, marks=[] if kind in EVERY_TIME else pytest.mark.full)
    for kind in models.CONFIGS
]


@pytest.fixture(scope="module")
def ours():
    with harness.inside(harness.catalog.find(NAME)):
        names = ("parallelize", "reference", "settings")
        yield SimpleNamespace(**{name: __import__(name) for name in names})


def build(ours, folder, precision="fp32", **changes):
    config = replace(ours.settings.DEMO, precision=precision, **changes)
    source = pretrained.find(str(folder))
    run, files = SimpleNamespace(device=CPU), pretrained.Files(source)
    return ours.parallelize.build(run, ours.settings.validate(config, 1), source, files)


def examples(lengths=(23, 5, 40, 2)):
    chance = np.random.default_rng(1)
    return [Example(chance.integers(2, 256, n), np.arange(n) >= n // 2) for n in lengths]


def mean_loss(objective, batch):
    parts = [batch] if objective.packs else [[example] for example in batch]
    total = sum(objective(packing.pack(part, CPU)) for part in parts)
    return total / count_labels(batch)


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_and_every_gradient_are_the_models_own(kind, ours, tmp_path):
    objective = build(ours, models.write(tmp_path, kind), activation_checkpointing=True)
    plain, batch = ours.reference.load(tmp_path, CPU), examples()
    losses = mean_loss(objective, batch), ours.reference.mean_loss(plain, batch, CPU)
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    found = {name: p.grad for name, p in objective.model.named_parameters() if p.grad is not None}
    expected = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
    routers = [name for name in expected if re.search(r"\.(gate|router)\.", name)]
    assert bool(routers) == (kind in ("qwen3_moe", "mixtral", "gpt_oss"))
    for name in routers:  # they are frozen
        del expected[name]
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)
    assert objective.logits is not None
    assert objective.packs == (kind not in {*models.RECURRENT, "bloom"})


def test_a_recurrent_layer_would_leak_if_it_were_packed(ours, tmp_path):
    objective, batch = build(ours, models.write(tmp_path, "lfm2")), examples()
    singly = mean_loss(objective, batch)
    objective.packs = True
    objective.model.set_attn_implementation(packing.packed_attention("sdpa"))
    assert abs(mean_loss(objective, batch) - singly) > 1e-3


def test_two_matrices_stay_two_when_the_config_calls_them_tied(ours, tmp_path):
    models.write(tmp_path, "llama", tie_word_embeddings=False)
    config = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plain, batch = ours.reference.load(tmp_path, CPU), examples()
    expected = ours.reference.mean_loss(plain, batch, CPU)
    torch.testing.assert_close(mean_loss(build(ours, tmp_path), batch), expected)


def test_a_frozen_base_is_held_in_16_bits_and_its_adapter_in_32(ours, tmp_path):
    objective = build(ours, models.write(tmp_path, "llama"), precision="bf16", lora=4)
    kinds = {(p.requires_grad, p.dtype) for p in objective.parameters()}
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}
    assert objective.packs


def without_a_tensor(folder):
    path = min(folder.glob("*.safetensors"))
    save_file(dict(list(load_file(path).items())[1:]), path)


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_a_tensor, "its files lack"),
        (edit_config(intermediate_size=40), "other shapes than config.json"),
        (edit_config(quantization_config={"quant_method": "awq"}), "is quantised"),
        (edit_config(model_type="t5"), "not a causal LM"),
        (edit_config(model_type="mine"), "does not recognize"),
        (lambda folder: max(folder.glob("*.safetensors")).unlink(), "missing or damaged"),
        (lambda folder: max(folder.glob("*.safetensors")).write_bytes(b"x"), "missing or damaged"),
        (lambda folder: (folder / "config.json").write_text("{"), "no readable config.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_do_not_make_the_model_are_refused(damage, message, tmp_path):
    damage(models.write(tmp_path, "llama"))
    with pytest.raises(BadInput, match=message):
        pretrained.find(str(tmp_path))


def test_ranks_get_every_example_once_and_about_equal_tokens():
    batch = examples(np.random.default_rng(0).integers(20, 400, 61))
    ranks = [packing.micro_batches(batch, rank, 4, micro_batch_size=5) for rank in range(4)]
    assert {len(parts) for parts in ranks} == {4}
    assert max(len(part) for parts in ranks for part in parts) <= 5
    dealt = [[example for part in parts for example in part] for parts in ranks]
    assert sorted(id(example) for own in dealt for example in own) == sorted(map(id, batch))
    tokens = [sum(len(example.tokens) for example in own) for own in dealt]
    assert max(tokens) < 1.03 * min(tokens)

"""QLoRA is ``peft`` on the base that ``transformers`` and ``bitsandbytes`` quantise."""

import json
import sys

import pytest
import torch

from everyrank import BadInput, max_difference
from everyrank.finetuning import plain
from everyrank.huggingface import four_bit, lora, pretrained, tiny
from tests import harness, processes
from tests.finetune import models
from tests.finetune.in_process import (
    CPU,
    build,
    examples,
    gradients,
    mean_loss,
    plain_loss,
    settings,
)
from tests.finetune.models import NAME
from tests.trainers import runs

FULL = pytest.mark.full
QLORA = {"lora": 4, "four_bit": True}


def publish(folder, kind, **options):
    """A model, quantised and saved as those on the Hub are."""
    import transformers

    four_bit.library()
    whole = models.write(folder / "whole", kind)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    model = pretrained.load_whole(
        whole, torch.bfloat16, quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(folder / "published")
    tiny.new_tokenizer().save_pretrained(folder / "published")
    return folder / "published"


def assert_same_as_peft(folder):
    objective, batch = build(folder, **QLORA), examples()
    source = pretrained.find(str(folder), four_bit=True)
    theirs = plain.trainable(settings(**QLORA), source, CPU).get_base_model()
    for model in (objective.model, theirs):  # with B at zero, A would have no gradient
        for name, parameter in model.named_parameters():
            if lora.B in name:
                parameter.data = lora.initial(name.replace(lora.B, lora.A), parameter.shape, 1)
    losses = mean_loss(objective, batch), plain_loss(theirs, batch)
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(gradients(objective.model), gradients(theirs), atol=2e-5, rtol=1e-3)
    quantised = {n.removesuffix(".weight") for n in four_bit.layers_in(objective.model)}
    kind = four_bit.library().nn.Linear4bit
    assert quantised == {name for name, m in theirs.named_modules() if isinstance(m, kind)}
    return quantised


@pytest.mark.parametrize("kind", ["llama", "gpt2", pytest.param("qwen3_moe", marks=FULL)])
def test_a_base_that_is_quantised_as_it_loads(kind, tmp_path):
    assert assert_same_as_peft(models.write(tmp_path, kind))
    rounded, whole = (mean_loss(build(tmp_path, **c), examples()) for c in (QLORA, {"lora": 4}))
    assert abs(rounded - whole) > 1e-3


@pytest.mark.parametrize(
    ("kind", "options", "count"),
    [
        ("llama", {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, 14),
        ("gpt2", {"bnb_4bit_quant_type": "fp4"}, 8),
        ("llama", {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}, 11),
        ("llama", {"bnb_4bit_quant_storage": "bfloat16"}, 14),
    ],
)
def test_a_published_base_keeps_its_values(kind, options, count, tmp_path):
    assert len(assert_same_as_peft(publish(tmp_path, kind, **options))) == count


def test_a_weight_takes_four_and_a_half_bits(tmp_path):
    model = build(models.write(tmp_path, "llama"), **QLORA).model
    for layer in four_bit.layers_in(model).values():
        assert (
            8 * (layer.weight.nbytes + layer.scales.nbytes) == 4.5 * torch.Size(layer.shape).numel()
        )
    assert four_bit.count_parameters(model) == build(tmp_path, lora=4).model.num_parameters()


def train(folder, model, name, *flags):
    given = ("--model", model, "--data", models.write_chats(folder / "chats.jsonl"), "--steps", 4)
    given += ("--batch", 6, "--warmup", 0, "--lr", 0.02, "--checkpoint-every", 2, "--keep", 9)
    harness.run(NAME, folder / name, *given, "--lora", 4, "--show-answers", 1, "--prove", *flags)
    return folder / name


def test_under_fsdp_the_export_of_a_published_base_is_plain_and_says_what_it_is(tmp_path):
    model = publish(tmp_path, "llama", bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    out = train(tmp_path, model, "out", "--four-bit", "--fsdp", 2, "--activation-checkpointing")
    assert len(harness.record(out)["checks"]) == 5
    config = json.loads((out / "config.json").read_text())
    assert "quantization_config" not in config
    assert "4-bit" in config["lora_merged_into"]
    assert models.weights(out).keys() == models.weights(tmp_path / "whole").keys()


@FULL
def test_a_run_resumes_on_another_mesh_in_4_bits_alone_and_any_step_exports(tmp_path):
    model = models.write(tmp_path / "model", "gpt2")
    whole = train(tmp_path, model, "whole", "--four-bit", "--dp", 2, "--export", "last")
    runs.cut_back(whole, tmp_path / "out", 2)
    with pytest.raises(BadInput, match="in 4 bits and is now"):
        train(tmp_path, model, "out")
    out = train(tmp_path, model, "out", "--four-bit", "--fsdp", 3, "--offload", "--export", "last")
    assert runs.curve(out) == pytest.approx(runs.curve(whole), rel=1e-5)
    harness.run(NAME, tmp_path / "step", "--from-checkpoint", whole / "checkpoints/step-4")
    assert max_difference(models.weights(tmp_path / "step"), models.weights(whole)) == 0


@pytest.mark.parametrize("package", ["bitsandbytes", "peft"])
def test_importing_the_library_never_asks_for_a_kernel_from_the_hub(package, tmp_path):
    """It does on a CPU with AVX-512 in bf16, wherever it finds the package ``kernels``."""
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    import kernels\nexcept ImportError:\n    print('hidden')"
    )
    (tmp_path / "kernels.py").write_text("print('found')")
    (tmp_path / "peft.py").touch()
    code = f"from everyrank import huggingface; huggingface.require({package!r})\n"
    code += "import bitsandbytes, kernels"
    status, output = processes.finished(sys.executable, "-c", code, cwd=tmp_path)
    assert (status, output.split()) == (0, ["hidden", "found"])

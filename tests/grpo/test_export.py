"""GRPO's ``--out`` is the folder of its ``--model``, with new weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from everyrank import BadInput
from everyrank.huggingface import export
from tests import harness
from tests.finetune.models import weights as tensors_in
from tests.grpo.runs import own_problems, random_model, train

FULL = pytest.mark.full
SHORT = ("--batch", 2, "--group", 4, "--steps", 1, "--eval-problems", 1, "--pass-k", 1)


def llama(folder):
    """With a head that no class of ``transformers`` loads."""
    weights = tensors_in(random_model(folder, "llama", tie_word_embeddings=True))
    weights["mtp.head.weight"] = torch.rand(3, 4).bfloat16()
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return "mtp."


def gpt2(folder):
    """Its published files lack the prefix, and have a mask that the model has since dropped."""
    weights = tensors_in(random_model(folder, "gpt2", eos_token_id=0))
    weights = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
    save_file(weights | {"h.0.attn.bias": torch.ones(4, 4)}, folder / "model.safetensors")
    return "h.0.attn.bias"


def mixtral(folder):
    random_model(folder, "mixtral", num_local_experts=2, num_experts_per_tok=2)


def with_vision(folder, family, text, vision, **options):
    import transformers

    config = json.loads((random_model(folder, "llama") / "config.json").read_bytes())
    same = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim")
    same += ("num_attention_heads", "num_key_value_heads", "eos_token_id")
    text = {name: config[name] for name in same} | text
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, **options
    )
    (folder / "model.safetensors").unlink()
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder, max_shard_size="100KB")


def qwen3_5(folder):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 0, 0]}
    text = {"layer_types": ["full_attention"] * 2, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    with_vision(folder, "qwen3_5", text, vision | {"out_hidden_size": 32})
    return "model.visual."


def gemma3(folder):
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}
    with_vision(folder, "gemma3", {}, vision, mm_tokens_per_image=4)
    return ("vision_tower.", "multi_modal_projector.")


@FULL
@pytest.mark.rotates(2)
@pytest.mark.parametrize("write", [llama, gpt2, mixtral, qwen3_5, gemma3])
def test_every_tensor_and_small_file_of_the_source_is_in_the_export(write, tmp_path):
    source, out = tmp_path / "model", tmp_path / "out"
    untrained = write(source) or ()
    for name in ("preprocessor_config.json", "LICENSE"):
        (source / name).write_text("{}")
    flags = ("--model", source, *own_problems(source), "--reward", f"{tmp_path}/mine.py:score")
    shutil.move(source / "mine.py", tmp_path)
    train(out, *flags, *SHORT, "--prove", "--nproc", 2 if write in (gpt2, mixtral) else 1)

    before, after = tensors_in(source), tensors_in(out)
    assert {k: t.shape for k, t in after.items()} == {k: t.shape for k, t in before.items()}
    same = {k for k, t in before.items() if t.dtype == after[k].dtype and t.equal(after[k])}
    assert same == {name for name in before if name.startswith(untrained)}
    for path in source.iterdir():
        if path.name == "config.json":
            old, new = (json.loads((folder / path.name).read_bytes()) for folder in (source, out))
            assert new["architectures"] == old["architectures"]
        elif path.name == "problems.jsonl":
            assert not (out / path.name).exists()
        elif not path.name.startswith("model"):
            assert (out / path.name).read_bytes() == path.read_bytes()


@FULL
def test_an_export_that_leaves_tensors_out_fails_its_check(tmp_path):
    cut = "    export._under_the_sources_names = lambda _, blocks: next(blocks).items()\n"
    line = "    missing_tensors = 0\n"
    flags = ("--model", random_model(tmp_path / "model", "llama"), *own_problems(tmp_path), *SHORT)
    broken = harness.Break("", line, cut + line, fails=())
    harness.run("grpo_math", tmp_path / "out", *flags, "--nproc", 1, broken=broken)
    assert harness.failed_checks(harness.record(tmp_path / "out")) == [export.IS_WHOLE]


def test_a_users_file_with_the_name_of_one_of_the_sources_is_not_replaced(tmp_path):
    source = random_model(tmp_path / "model", "llama")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/tokenizer.json").write_text("mine")
    with pytest.raises(BadInput, match=r"tokenizer\.json exists, and grpo_math did not write it"):
        train(tmp_path / "out", "--model", source, *own_problems(tmp_path))
    assert not (tmp_path / "out/logs").exists()


def test_quantised_files_are_refused(tmp_path):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match="is quantised"):
        train(tmp_path / "out", "--model", tmp_path)


@FULL
def test_a_run_resumes_with_its_own_revision_when_the_hub_has_a_newer_one(tmp_path, monkeypatch):
    """The Hub is a mock, which serves two folders."""
    for revision, layers in (("old", 1), ("new", 2)):
        random_model(tmp_path / revision, "llama", num_hidden_layers=layers)
    flags = ("--model", "someone/model", *own_problems(tmp_path), *SHORT, "--nproc", 1)
    for steps, newest in enumerate(("old", "new"), 1):
        monkeypatch.setattr(
            "huggingface_hub.snapshot_download",
            lambda name, revision, newest=newest, **_: str(tmp_path / (revision or newest)),
        )
        page = train(tmp_path / "out", *flags, "--steps", steps)
    assert (page.base.folder.name, len(page.log)) == ("old", 2)

"""The models that the planner reads, against ``transformers`` and ``peft`` on the meta device."""

import json
import re
import shlex
from dataclasses import replace

import pytest
import torch

from everyrank import BadInput, huggingface, plan
from everyrank.huggingface import lora, sharding
from everyrank.huggingface.pretrained import Pretrained
from everyrank.plan.config import Uncovered, from_config
from everyrank.plan.tables import FAMILIES, FINETUNE, MODELS
from tests import harness
from tests.plan import samples

# transformers takes many seconds to import.
pytestmark = pytest.mark.xdist_group("plan models")
QWEN3_VL = {
    "model_type": "qwen3_vl",
    "tie_word_embeddings": False,
    "text_config": samples.config("qwen3_vl_text", 151_936, 4096, 12_288, 36, 32, 8, head_dim=128),
}


def nightly(names, *but):
    return [pytest.param(name, marks=[] if name in but else [pytest.mark.full]) for name in names]


def built(description):
    """The language model with its output layer. Qwen's multimodal ones have no class for that."""
    import transformers

    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(description)))
    config = config.get_text_config()
    with torch.device("meta"):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM.from_config(config)
        model = transformers.AutoModel.from_config(config)
        if not description.get("tie_word_embeddings"):
            model.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        return model


@pytest.mark.parametrize("kind", nightly(FAMILIES, "llama", "qwen2_moe"))
def test_a_family_has_the_defaults_and_the_parameters_of_transformers(kind):
    import transformers

    defaults = {"model_type": "wrapper", "text_config": {"model_type": kind}}
    sizes = samples.config(kind, 300, 96, 80, 2, 8, 2, pad_token_id=0)
    switches = dict.fromkeys(["attention_bias", "mlp_bias", "tie_word_embeddings"], True)
    experts = {"num_experts_per_tok": 3, "moe_intermediate_size": 24, "qkv_bias": False}
    experts["num_experts" if kind == "qwen2_moe" else "num_local_experts"] = 5
    one_layer = {**defaults["text_config"], "num_hidden_layers": 1}
    cases = [({"text_config": one_layer}, one_layer)]
    cases += [(c, c) for c in (sizes, sizes | switches | {"head_dim": 16}, sizes | experts)]
    cases += [(c, c) for c in [sizes | {"tie_word_embeddings": False, "mlp_bias": True}]]
    for ours, theirs in cases:
        assert from_config(ours).model.parameters == built(theirs).num_parameters(), ours
    ours, theirs = from_config(defaults).model, transformers.AutoConfig.for_model(kind)
    assert ours.layers == theirs.num_hidden_layers
    assert ours.window == (getattr(theirs, "sliding_window", None) or None)
    assert ours.eager == (built(sizes).config._attn_implementation == "eager")


@pytest.mark.parametrize("kind", nightly(FAMILIES, "llama"))
def test_the_adapters_are_those_that_finetune_adds(kind):
    settings = harness.sibling("finetune", "settings")
    description = samples.config(kind, 300, 96, 80, 2, 8, 2)
    model = built(description | {"pad_token_id": 0})
    config = settings.validate(settings.parse(["--lora", "5"]), 1)
    lora.add_adapters(config, Pretrained("model", None, model.config), model)
    job = replace(from_config(description), lora=5)
    assert job.trained_parameters == model.num_parameters(only_trainable=True)


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_a_preset_has_the_parameters_of_transformers(name, report):
    config = MODELS[name]["config"]
    assert report(name)["parameters"] == built(config).num_parameters()
    if "counts" in MODELS[name]:
        counts, _ = plan.sources.count_parameters(Uncovered(name, config))
        assert vars(counts) == MODELS[name]["counts"]


@pytest.mark.full
@pytest.mark.parametrize(
    "kind", ["gemma3", "mistral3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
)
def test_a_multimodal_config_as_transformers_writes_it(kind):
    import transformers

    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    ours = from_config(json.loads(config.to_json_string())).model
    assert ours.parameters == sum(p.numel() for p in text)
    tower = model.num_parameters() - ours.parameters
    assert ours.tower == pytest.approx(tower, rel=0.35)
    assert (kind in FINETUNE["wrappers"]) == (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )


def test_qwen3_vl_is_planned_by_its_language_model(report, tmp_path):
    found = report(*samples.argv({"model": QWEN3_VL}, tmp_path))
    assert found["parameters"] == report("qwen3-8b")["parameters"] == 8_190_735_360
    assert found["trainer_lacks"] == ["this kind of multimodal config"]


def test_a_token_computes_with_its_own_experts_only():
    job = replace(plan.find_job("qwen3-30b-a3b"), context=1, precision="bf16")
    assert job.model.parameters == pytest.approx(30.5e9, rel=0.01)
    active = 3.3e9 - job.model.vocabulary * job.model.width  # as published, less the embedding
    assert plan.timing.flops_for_a_token(job, False) == pytest.approx(6 * active, rel=0.03)


@pytest.mark.parametrize(
    "description",
    [
        {"model_type": "gpt2", "n_layer": 2, "_attn_implementation": "someone/kernel"},
        samples.config("qwen3_moe", 300, 96, 80, 2, 8, 2, mlp_only_layers=[0]),
    ],
)
def test_another_architecture_gets_its_state_and_no_layouts(description, report, tmp_path):
    found = report(*samples.argv({"model": description, "gpus": 4}, tmp_path))
    parameters = built({k: v for k, v in description.items() if k[0] != "_"}).num_parameters()
    assert found["zero_state_bytes"][3] == 16 * parameters / 4
    assert "layouts" not in found
    assert "its state alone" in found["notes"][0]


@pytest.mark.parametrize(
    "description",
    [
        {"model_type": "new", "auto_map": {"AutoConfig": "mine.Config"}},
        {"model_type": "gpt2", "n_layer": 10**6},
        {"model_type": "gpt2", "n_embd": "wide"},
    ],
)
def test_what_cannot_be_counted_gets_a_next_step_in_one_line(description, tmp_path):
    with pytest.raises(BadInput, match=r"\A.*Give its count of parameters.*cannot build it.*\Z"):
        plan.main(samples.argv({"model": description}, tmp_path))


def test_a_4_bit_config_is_noted_and_with_lora_is_the_base(report, tmp_path):
    settings = {"load_in_4bit": True}
    (folder,) = samples.argv(
        {"model": samples.LLAMA3 | {"quantization_config": settings}}, tmp_path
    )
    assert "quantised" in report(folder)["notes"][0]
    found = report(folder, "--lora", 8, "--gpus", 1)
    (row,), adapters = found["layouts"], found["trained_parameters"]
    assert row["memory_bytes"]["weights"] == pytest.approx(
        6.98e9 * 4.5 / 8 + 1.05e9 * 2 + 4 * adapters, rel=1e-3
    )
    assert row["command"].endswith(" --four-bit")


def test_files_in_another_4_bit_format_get_no_command(report, tmp_path):
    config = samples.LLAMA3 | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    found = report(*samples.argv({"model": config}, tmp_path), "--four-bit", "--gpus", 1)
    assert (found["layouts"][0]["command"], found["trainer_lacks"]) == (None, ["quantised files"])


def test_a_4_bit_base_keeps_its_experts_in_16_bits(report):
    flags = ("--four-bit", "--gpu", "RTX-4090", "--gpus", 1)
    found = report("qwen3-30b-a3b", *flags)
    assert found["closest"]["memory_bytes"]["weights"] > 2 * 48 * 128 * 3 * 768 * 2048
    assert not report("gpt-oss-20b", *flags)["state_fits"]


def test_gemmas_frozen_vision_tower_is_among_the_weights(report, tmp_path):
    text_only = samples.argv({"model": MODELS["gemma3-12b"]["config"]["text_config"]}, tmp_path)
    whole, text = (
        report(*model, "--lora", 8, "--gpus", 1)["layouts"][0]["memory_bytes"]["weights"]
        for model in (["gemma3-12b"], text_only)
    )
    assert 2 * 417e6 < whole - text < 1.35 * 2 * 417e6  # its paper's count, in 16 bits


def test_mixtral_fits_on_more_gpus_than_it_has_experts(report):
    assert {"gpus": 16, "gpus_per_node": 8} in report("mixtral-8x7b", "--gpus", 8)["would_fit"]
    found = report("mixtral-8x7b", "--gpus", 64)
    (row,) = (row for row in found["layouts"] if row["fsdp"] == 64)
    assert row["memory_bytes"]["weights"] == pytest.approx(4 * found["parameters"] / 64, rel=1e-3)


def test_the_experts_are_split_as_the_trainer_splits_them():
    place = sharding.shard_placement
    for shape in plan.find_job("mixtral-8x7b").model.stacks():
        for ranks in range(1, 130):
            stack = torch.empty(shape, device="meta")
            largest_shard = stack.chunk(ranks, place(stack, ranks).dim)[0]
            assert plan.shapes.numel([shape], ranks) == largest_shard.numel()


def test_offloading_moves_the_state_to_the_cpu_and_takes_time(report):
    flags = ("llama3-8b", "--lora", 0, "--gpus", 2, "--memory", 200)
    plain, moved = (
        next(row for row in report(*flags, *more)["layouts"] if row["fsdp"] == 2)
        for more in ((), ["--offload"])
    )
    assert moved["offloaded_bytes_per_node"] == 16 * 8_030_261_248
    assert (plain["offloaded_bytes_per_node"], moved["memory_bytes"]["optimizer"]) == (0, 0)
    assert moved["estimated_seconds"]["waiting"] > plain["estimated_seconds"]["waiting"] + 1


def test_a_folder_with_weights_is_named_in_the_command_as_text(capsys, tmp_path):
    folder = tmp_path / "it's --my $(model)"
    folder.mkdir()
    (folder / "model.safetensors").touch()
    assert plan.main([*samples.argv({"model": samples.LLAMA3, "lora": 8}, folder), "--all"]) == 0
    command = re.search(r"everyrank run.*?checkpointing", capsys.readouterr().out, re.DOTALL)[0]
    words = shlex.split(command.replace("\\\n", ""))
    assert words[words.index("--model") + 1] == str(folder)


def test_finetunes_own_estimate_is_the_planners_and_downloads_nothing(report):
    settings = harness.sibling("finetune", "settings")
    gpu = settings.PRESETS[FINETUNE["preset"]]
    assert all(FINETUNE[key] == getattr(gpu, key) for key in ("batch", "context", "lora"))
    assert (gpu.optimizer, gpu.precision, gpu.offload) == ("adamw", "auto", False)
    row = report("qwen3-8b", "--lora", 4, "--offload", "--gpus", 3)["layouts"][0]
    config = settings.validate(settings.parse(shlex.split(row["command"])[3:]), 3)
    assert settings.gpu_bytes(config, 3) == row["memory_bytes"]["total"]
    assert settings.gpu_bytes(replace(config, model="nobody/nothing"), 3) is None


def test_a_name_that_cannot_be_downloaded_is_refused_in_one_line(monkeypatch):
    def fail(*_, **__):
        raise OSError("401 Client Error.\nCannot access gated repo")

    monkeypatch.setattr(huggingface.require("huggingface_hub"), "hf_hub_download", fail)
    with pytest.raises(BadInput, match=r"\Asomeone/model is no folder.*401.*hf auth login`\.\Z"):
        plan.main(["someone/model"])


@pytest.mark.full
def test_a_name_on_the_hub_is_read_from_its_config(report, monkeypatch):
    name = MODELS["smollm2-135m"]["hub"]
    listed = report(name, "--lora", 16)
    monkeypatch.setattr(plan.sources, "MODELS", {})
    downloaded = report(name, "--lora", 16)
    assert downloaded["model"]["rope_base"]  # which only the file has
    assert downloaded["layouts"] == listed["layouts"]
    assert report("openai-community/gpt2")["parameters"] == 124_439_808

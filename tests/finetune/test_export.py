"""What a fine-tune leaves in --out: the source's folder, with the best checkpoint's weights."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from everyrank import BadInput, huggingface, max_difference, training
from everyrank.huggingface import export, pretrained, tiny
from tests import harness
from tests.finetune import models
from tests.finetune.models import NAME, weights
from tests.trainers import runs

RELEASED = Path(__file__).parents[1] / "released" / NAME
FULL = pytest.mark.full
SECRET = "PRIVATE"
pytestmark = pytest.mark.xdist_group("finetune export")


def metrics(out):
    return harness.record(out)["metrics"]


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    """Its held-out answers share a word with the others and then differ, so their loss turns up."""
    home = tmp_path_factory.mktemp("overfitted")
    model = models.write(home / "model", "llama", initializer_range=0.02)
    rows = [{"prompt": f"{SECRET} {i}", "completion": "Yes, aaaa"} for i in range(8)]
    held_out = [{"prompt": f"{SECRET} question", "completion": "Yes, zzzz"}]
    (model / "LICENSE").write_text("The source's terms")
    (model / "preprocessor_config.json").write_text('{"size": 16}')
    (model / "pytorch_model.bin").write_text("The old weights")
    flags = ("--model", model, "--data", models.write_rows(model / "rows.txt.jsonl", rows))
    flags += ("--val-data", models.write_rows(home / "val.jsonl", held_out))
    flags += ("--epochs", 12, "--batch", 4, "--lr", 0.02, "--checkpoint-every", 8, "--fsdp", 2)
    with mock.patch("builtins.print") as printed:
        harness.run(NAME, home / "out", *flags)
    said = "\n".join(str(call.args[0]) for call in printed.call_args_list)
    return home / "out", flags, said


def test_the_export_is_the_best_checkpoint_and_that_is_never_pruned(overfitted):
    out, _, _ = overfitted
    log = list(training.read_metrics(out))
    scores = {line["step"]: line["val_loss"] for line in log if "val_loss" in line}
    assert list(scores) == list(range(2, 25, 2))  # after each epoch
    best = min(scores, key=scores.get)
    assert runs.saved_steps(out) == [best, 16, 24]
    assert metrics(out)["exported_step"] == best
    assert metrics(out)["val_loss"] == pytest.approx(scores[best], abs=1e-6)
    assert metrics(out)["val_loss"] < scores[24] - 0.1


@pytest.mark.full
def test_the_last_one_or_any_other_can_be_exported(overfitted, tmp_path):
    first, flags, _ = overfitted
    out = shutil.copytree(first, tmp_path / "out")
    harness.run(NAME, out, *flags, "--export", "last", "--show-answers", 0)
    assert metrics(out)["val_loss"] == pytest.approx(
        list(training.read_metrics(out))[-1]["val_loss"]
    )
    harness.run(NAME, tmp_path / "step-24", "--from-checkpoint", first / "checkpoints/step-24")
    assert max_difference(weights(tmp_path / "step-24"), weights(out)) == 0
    assert max_difference(weights(first), weights(out)) > 0.01
    with pytest.raises(BadInput, match=r"The kept ones are: .*step-16, .*step-24\."):
        harness.run(NAME, tmp_path / "none", "--from-checkpoint", first / "checkpoints/step-15")
    with pytest.raises(BadInput, match="holds a run or a model already"):
        harness.run(NAME, out, "--from-checkpoint", first / "checkpoints/step-16")


def test_out_is_safe_to_publish_and_the_terminal_has_the_answers(overfitted):
    out, _, said = overfitted
    files = [path for path in out.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert not [path for path in files if path.suffix == ".bin"]  # tokens, or the old weights
    assert len({path.stat().st_mode for path in files}) == 1
    assert (out / "LICENSE").read_text() == "The source's terms"
    assert (out / "preprocessor_config.json").exists()
    assert f"{SECRET} question<|end|><|assistant|>\n  expected Yes, zzzz\n  before " in said
    assert "\n  after " in said


@pytest.mark.parametrize("name", ["adapter/adapter_config.json", "config.json", "tokenizer.json"])
def test_a_first_run_that_would_replace_a_file_is_refused_before_any_rank(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(BadInput, match=f"{name} exists, and finetune did not write it"):
        harness.run(NAME, tmp_path, "--lora", 4, "--steps", 1)
    assert (tmp_path / name).read_text() == "mine"
    assert not (tmp_path / "logs").exists()


def test_a_released_checkpoint_resumes_and_exports(tmp_path):
    """``tests/released/finetune`` holds step 2 of 4, and the log of the whole run."""
    out = shutil.copytree(RELEASED, tmp_path / "out")
    model, checkpoint = ("--model", RELEASED / "model"), RELEASED / "checkpoints/step-2"
    flags = (RELEASED / "flags.txt").read_text().split()
    harness.run(NAME, out, *flags, *model, "--data", RELEASED / "rows.jsonl", "--show-answers", 0)
    assert runs.curve(out) == pytest.approx(runs.curve(RELEASED), abs=1e-4)
    assert runs.curve(out, "seconds")[:2] == runs.curve(RELEASED, "seconds")[:2]

    with pytest.raises(BadInput, match="Give --model"):
        harness.run(NAME, tmp_path / "step-2", "--from-checkpoint", checkpoint)
    harness.run(NAME, tmp_path / "step-2", "--from-checkpoint", checkpoint, *model)
    adapter, saved = weights(tmp_path / "step-2/adapter"), weights(checkpoint)
    assert adapter
    for name, matrix in adapter.items():
        key = name.removeprefix("base_model.").replace(".weight", ".default.weight")
        assert matrix.equal(saved[key])


def write_qwen3_5(folder):
    """It also takes images, and ``AutoModelForCausalLM`` builds only its part for text."""
    import transformers

    tokenizer = tiny.new_tokenizer()
    text = models.CONFIGS["qwen3"] | {
        "vocab_size": len(tokenizer),
        "layer_types": ["full_attention"] * 2,
    }
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
    }
    config = transformers.Qwen3_5Config(text_config=text | {"head_dim": 64}, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_gpt2_as_published(folder):
    """With no prefix on its names, and a tensor that ``transformers`` does not load."""
    tensors = weights(models.write(folder, "gpt2"))
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    tensors = {name.removeprefix("transformer."): t for name, t in tensors.items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(4, 4)}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("write", "flags", "untrained"),
    [
        (write_qwen3_5, ("--lora", 0), "visual"),
        pytest.param(write_gpt2_as_published, ("--lora", 2), "attn.bias", marks=FULL),
        pytest.param(
            lambda f: models.write(f, "gemma3"), ("--fsdp", 2, "--nproc", 2), "vision", marks=FULL
        ),
        pytest.param(lambda f: models.write(f, "mixtral"), ("--nproc", 2), ".gate.", marks=FULL),
    ],
    ids=["Qwen3.5", "GPT-2 with LoRA", "Gemma 3", "Mixtral's routers"],
)
def test_what_was_not_trained_is_carried_over_bit_for_bit(write, flags, untrained, tmp_path):
    write(model := tmp_path / "model")
    data = models.write_chats(tmp_path / "chats.jsonl", 20)
    given = ("--model", model, "--data", data, "--steps", 2, "--nproc", 1, "--lr", 0.01, *flags)
    harness.run(NAME, out := tmp_path / "out", *given, "--batch", 2, "--prove")
    before, after = weights(model), weights(out)
    assert after.keys() == before.keys()
    same = {k for k in before if after[k].dtype == before[k].dtype and after[k].equal(before[k])}
    assert set() < {name for name in before if untrained in name} <= same < before.keys()
    configs = [json.loads((folder / "config.json").read_text()) for folder in (model, out)]
    added = {export.MERGED_INTO} if (out / "adapter").exists() else set()
    assert configs[1].keys() == configs[0].keys() | added
    assert configs[1]["architectures"] == configs[0]["architectures"]


@FULL
def test_a_synced_run_exports_its_best_step_too(overfitted, tmp_path):
    first, flags, _ = overfitted
    harness.run(NAME, tmp_path, *flags, "--synced-out", "--no-prove")
    assert max_difference(weights(tmp_path), weights(first)) == 0


@FULL
def test_a_resumed_run_exports_the_best_step_from_before_it_stopped(overfitted, tmp_path):
    first, flags, _ = overfitted
    harness.run(NAME, out := runs.cut_back(first, tmp_path / "out", 16), *flags)
    runs.assert_identical(out, first)


@FULL
def test_a_resume_downloads_the_revision_that_the_run_began_with(overfitted, tmp_path):
    import huggingface_hub

    _, flags, _ = overfitted
    snapshot = shutil.copytree(flags[1], tmp_path / "snapshots/0123abcd")
    given = (*flags[2:6], "--model", "someone/model", "--nproc", 1)
    given += ("--no-prove", "--show-answers", 0)
    with mock.patch.object(huggingface_hub, "snapshot_download", return_value=snapshot) as download:
        for steps in (1, 2):
            harness.run(NAME, tmp_path / "out", *given, "--steps", steps)
    assert [call.kwargs["revision"] for call in download.call_args_list] == [None, "0123abcd"]


@pytest.mark.parametrize("text", ["{", "[]", '{"max_new_tokens": -1}'])
def test_damaged_settings_for_generate_are_refused(text, tmp_path):
    (models.write(tmp_path, "llama") / pretrained.GENERATION).write_text(text)
    with pytest.raises(BadInput, match="--model"):
        pretrained.find(str(tmp_path))


def test_a_gated_model_is_refused_with_what_to_do():
    import huggingface_hub

    gated = huggingface_hub.errors.GatedRepoError("401 Client Error.", response=mock.MagicMock())
    with (
        mock.patch.object(huggingface_hub, "snapshot_download", side_effect=gated),
        pytest.raises(BadInput, match=r"is gated\. Accept its terms .* HF_TOKEN"),
    ):
        huggingface.model_folder("someone/model")


def test_a_source_that_was_trained_here_passes_on_its_model_and_not_its_run(overfitted):
    out, _, _ = overfitted
    assert set(os.listdir(out)) - set(export.small_files(out)) == {
        *(".everyrank-files.json", ".lock", "checkpoints", "logs", "loss.svg"),
        *("metrics.jsonl", "model.safetensors", "run.json"),
    }

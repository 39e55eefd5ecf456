"""`everyrank plan`: its counts, its search, its commands and its refusals."""

import json
import re
import shlex
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.distributed.run import get_args_parser

from everyrank import BadInput, catalog, flags, plan
from everyrank.gpus.speed import constants_of
from everyrank.models import Llama
from everyrank.plan import Layout, search, shapes
from everyrank.plan.config import from_config, read_config
from everyrank.plan.tables import ASSUMPTIONS, FAMILIES, GPUS, LIMITS, MODELS, PRESETS
from tests import harness
from tests.plan import samples

GUIDE = (catalog.ROOT / "guides/planner.md").read_text(encoding="utf-8")
PRETRAIN = ("--trainer", "language_model")
LAYOUT = ("dp", "fsdp", "tp", "micro_batch", "activation_checkpointing")


@pytest.fixture(scope="module")
def settings():
    return harness.sibling("language_model", "settings")


def test_the_zero_papers_bytes(report):
    stages = report("7.5B", "--gpus", 64)["zero_state_bytes"]
    assert [round(size / 1e9, 1) for size in stages] == [120, 31.4, 16.6, 1.9]


def test_a_count_follows_the_gpus_the_optimizer_and_the_precision(report):
    def stages(*flags):
        return [size / 1e9 for size in report("1B", "--gpus", 4, *flags)["zero_state_bytes"]]

    assert stages("--precision", "fp32") == [16, 10, 7, 4]
    assert stages("--optimizer", "muon") == [12, 6, 4.5, 3]
    assert stages("--lora", 8) == [2, 2, 2, 0.5]
    assert stages("--four-bit")[0] == 4.5 / 8
    found = report("70B", "--gpu", "T4", "--gpus", 1)
    assert (found["state_fits"], found["least_gpus"]) == (False, 78)  # 1,120 GB, in 14.4 each
    assert report("70B", "--gpu", "T4", "--gpus", 78)["state_fits"]


def test_the_published_parameter_counts(report, tmp_path):
    assert report("llama2-7b")["parameters"] == 6_738_415_616
    assert report("Llama3-8B")["parameters"] == 8_030_261_248
    assert report(*samples.argv({"model": samples.LLAMA3}, tmp_path))["parameters"] == 8_030_261_248


def test_the_presets_are_the_trainers(settings):
    assert list(PRESETS) == list(settings.PRESETS)
    for name, row in PRESETS.items():
        config = settings.PRESETS[name]
        theirs = vars(config) | vars(settings.model_config(config, tokens=256))
        assert row == {key: theirs[key] for key in row}


def test_peak_speeds_are_the_trainers():
    utilisation = harness.sibling("language_model", "report").utilisation
    for gpu in GPUS.values():
        for name in gpu["device_names"]:
            assert utilisation(gpu["tflops"] * 1e12, f"NVIDIA {name}", 1) == 1


def test_a_gpu_can_be_named_as_its_driver_names_it(report):
    assert report("gpu", "--gpu", "NVIDIA H100 80GB HBM3")["cluster"]["gpu"] == "H100"


@pytest.mark.parametrize(
    ("pcie", "sxm"),
    [("NVIDIA A100 80GB PCIe", "NVIDIA A100-SXM4-80GB"), ("a100-pcie-40gb", "A100-40GB")],
)
def test_an_a100_on_pcie_has_no_nvlink(pcie, sxm, report):
    gpus = (report("gpu", "--gpu", name)["cluster"]["gpu"] for name in (pcie, sxm))
    job, layout = plan.preset("llama3-8b"), Layout(fsdp=8)
    slow, fast = (plan.seconds(job, layout, plan.cluster(gpu, 8)) for gpu in gpus)
    assert slow.compute == pytest.approx(fast.compute, rel=0.01)  # its memory is a little slower
    assert slow.waiting > 5 * fast.waiting


def test_a_model_with_weights_is_fine_tuned_unless_the_trainer_is_named(report, tmp_path):
    assert {report(name)["trainer"] for name in MODELS if "counts" not in MODELS[name]} == {
        "finetune"
    }
    pretraining = report("llama3-8b", *PRETRAIN)
    assert (pretraining["trainer"], pretraining["job"]["context"]) == ("language_model", 8192)
    (folder,) = samples.argv({"model": samples.LLAMA3}, tmp_path)
    assert report(folder)["trainer"] == report("gpu")["trainer"] == "language_model"
    (tmp_path / "model.safetensors").touch()
    assert (report(folder)["trainer"], report(folder)["job"]) == (
        "finetune",
        report("llama3-8b")["job"],
    )
    assert report(folder, *PRETRAIN)["trainer"] == "language_model"


def test_a_text_config_says_what_was_assumed_and_is_tied_by_its_wrapper():
    model = from_config(samples.CONFIGS[9]).model
    assert (model.vocabulary, model.heads, model.head_width) == (262_208, 8, 256)
    assert "Only the language model" in model.notes[0]
    assert "vocab_size, num_attention_heads" in model.notes[1]
    inner = {**samples.LLAMA3, "tie_word_embeddings": False}
    assert from_config({"text_config": inner, "tie_word_embeddings": True}).model.tied
    assert not from_config({"text_config": inner}).model.tied


def trainers_view(command, settings, name="language_model"):
    """The flags that the trainer ends up with, after torchrun's parser, its own and its checks."""
    words = shlex.split(command)
    if words[0] == "torchrun":
        launch = get_args_parser().parse_args(words[1:])
        assert launch.training_script == "main.py"
        ranks, words = int(launch.nnodes) * int(launch.nproc_per_node), launch.training_script_args
    else:
        assert words[:4] == ["everyrank", "run", name, "--nproc"]
        ranks, words = int(words[4]), words[3:]
    return settings.validate(settings.parse(words), ranks), ranks


@pytest.mark.parametrize("count", [30, pytest.param(120, marks=pytest.mark.full)])
def test_the_trainer_accepts_each_command_and_reads_the_planned_job(
    count, report, settings, tmp_path
):
    launchers = Counter()
    trainers = {"language_model": settings, "finetune": harness.sibling("finetune", "settings")}
    for request in samples.requests(count, seed=0):
        found = report(*samples.argv(request, tmp_path))
        for row in found.get("layouts", ()):
            assert (row["command"] is None) == bool(found["trainer_lacks"])
            if not row["command"]:
                continue
            read, ranks = trainers_view(
                row["command"], trainers[found["trainer"]], found["trainer"]
            )
            assert ranks == request["gpus"]
            assert all(vars(read).get(key, 1) == row[key] for key in LAYOUT)
            if found["trainer"] == "finetune":
                tuning = found["finetuning"]
                assert (read.lora, read.offload) == (tuning["lora"], tuning["offload"])
                assert read.model == (tuning["weights"] or "MODEL")
            else:
                config = settings.model_config(read, tokens=256)
                assert all(getattr(config, key) == found["model"][key] for key in shapes.SIZES)
                assert found["model"]["rope_base"] in (None, config.rope_base)
            if read.precision == "auto":
                read = replace(read, precision="fp16" if request["gpu"] == "T4" else "bf16")
            assert found["job"] == {key: getattr(read, key) for key in found["job"]}
            launchers[row["command"].split()[0], found["trainer"]] += 1
    assert len(launchers) == 4


def test_a_command_builds_a_model_of_the_planned_size(report, settings, tmp_path):
    found = report(*samples.argv({"model": samples.CONFIGS[2]}, tmp_path))
    read, _ = trainers_view(found["layouts"][0]["command"], settings)
    with torch.device("meta"):
        model = Llama(settings.model_config(read, tokens=256))
    assert sum(p.numel() for p in model.parameters()) == found["parameters"]


@pytest.mark.full
def test_a_printed_command_trains(report, tmp_path):
    (row,) = (r for r in report("demo", "--gpus", 4)["layouts"] if (r["fsdp"], r["tp"]) == (2, 2))
    harness.run("language_model", tmp_path, *shlex.split(row["command"])[3:], "--steps", 3)
    assert harness.record(tmp_path)["status"] == "passed"


@pytest.mark.parametrize("count", [50, pytest.param(300, marks=pytest.mark.full)])
def test_layouts_fit_and_come_best_first_and_each_remedy_works(count, report, tmp_path):
    remedied = set()
    for request in samples.requests(count, seed=1):
        if "layouts" not in (found := report(*samples.argv(request, tmp_path))):
            continue
        times = [row["estimated_seconds"]["total"] for row in found["layouts"]]
        room = found["cluster"]["usable_bytes"]
        assert times == sorted(times)
        assert all(row["memory_bytes"]["total"] <= room for row in found["layouts"])
        host_room = found["cluster"]["usable_host_bytes"]
        assert all(row["host_bytes_per_node"] <= host_room for row in found["layouts"])
        assert not found["host_bytes_needed"] or found["host_bytes_needed"] > host_room
        assert not found["closest"] or found["closest"]["memory_bytes"]["total"] > room
        for change in found["would_fit"]:
            assert report(*samples.argv(request | change, tmp_path))["layouts"], (request, change)
            remedied |= set(change)
    assert remedied >= {
        "batch",
        "gpus",
        "gpu",
        "context",
        "memory",
        "lora",
        "offload",
        "host_memory",
    }


def test_a_smaller_batch_is_a_remedy(report):
    flags = ("qwen2.5-14b", "--gpu", "A100-40GB", "--context", "2k", "--trainer", "language_model")
    (change,) = (c for c in report(*flags, "--batch", 64)["would_fit"] if list(c) == ["batch"])
    assert report(*flags, "--batch", change["batch"])["layouts"][0]["passes"] == 1


def test_a_larger_gpu_replaces_a_memory_that_was_typed_and_keeps_bf16(report):
    found = report("llama2-7b", "--gpu", "A10G", "--gpus", 2, "--memory", 24)
    assert [change["memory"] > 24 for change in found["would_fit"] if "gpu" in change] == [True]
    found = report("llama2-7b", "--gpus", 64, "--memory", 2, "--precision", "bf16")
    assert [GPUS[change["gpu"]]["bf16"] for change in found["would_fit"] if "gpu" in change] == [
        True
    ]


@pytest.mark.parametrize("gpus", [12, 24])
def test_the_default_batch_gives_way_to_the_gpus(gpus, report):
    found = report("llama3-8b", "--gpus", gpus, *PRETRAIN)
    assert found["layouts"]
    assert found["job"]["batch"] == 264


def test_a_fine_tune_past_the_models_limit_is_planned_at_the_limit(report):
    within, past = (report("smollm2-135m", "--context", text) for text in ("8K", "32,768"))
    assert past["job"]["context"] == 8192
    assert past["layouts"] == within["layouts"]  # their commands too
    assert "not for 32,768" in past["notes"][0]
    assert "at most" not in " ".join(within["notes"])


def test_pretraining_takes_any_length_and_notes_the_models_limit(report):
    found = report("smollm2-135m", "--context", "8,193", *PRETRAIN)
    assert found["job"]["context"] == 8193
    assert "at most 8,192" in found["notes"][0]


def test_ddp_must_have_room_for_two_sets_of_gradients_as_it_starts(report):
    """In a step of one short pass, its 16 bytes for a parameter would fit."""
    flags = ("qwen3-4b", "--gpus", 2, "--batch", 2, "--context", 128)
    meshes = [{row["dp"] for row in report(*flags, "--memory", gb)["layouts"]} for gb in (88, 90)]
    assert meshes == [{1}, {1, 2}]  # 20 bytes for each of 4.02 billion are 90% of 89.4 GB


@pytest.mark.parametrize("memory", [30, 40, 80])
def test_the_search_finds_what_trying_everything_finds(memory):
    job = replace(plan.preset("llama2-7b"), batch=48, context=2048, precision="bf16")
    cluster = plan.cluster("A100-80GB", 8, 4, memory)
    best = {}
    for dp, fsdp, tp in ((8 // (f * t), f, t) for t in (1, 2, 4) for f in flags.divisors(8 // t)):
        every = [Layout(dp, fsdp, tp, m, again) for m in range(1, 25) for again in (False, True)]
        if fit := [way for way in every if plan.memory(job, way).total <= cluster.usable_bytes]:
            best[dp, fsdp, tp] = min(plan.seconds(job, way, cluster).total for way in fit)
    found = search.layouts(job, cluster)
    assert best
    assert {(w.dp, w.fsdp, w.tp): plan.seconds(job, w, cluster).total for w in found} == best


def test_a_small_model_gets_data_parallelism_alone(report):
    """FSDP leads DDP a little, as in a simulation: all its activations have 16 bits."""
    first = report("gpu", "--gpu", "a100 40gb")["layouts"][:4]
    assert [(r["dp"], r["tp"]) for r in first] == [(1, 1), (2, 1), (4, 1), (8, 1)]
    assert first[3]["estimated_seconds"]["total"] < 1.15 * first[0]["estimated_seconds"]["total"]


def test_a_slow_network_keeps_the_shards_in_a_node(report):
    rows = report("llama3-8b", "--gpus", 32, "--batch", 32, "--network", 25, *PRETRAIN)["layouts"]
    times = {(r["dp"], r["fsdp"], r["tp"]): r["estimated_seconds"]["total"] for r in rows}
    assert times[4, 8, 1] < 0.85 * times[1, 32, 1]
    assert times[4, 8, 1] < 1.1 * min(times.values())


def test_the_time_of_a_case_worked_by_hand():
    job = replace(plan.preset("llama2-7b"), batch=4, precision="bf16")
    time = plan.seconds(job, Layout(fsdp=4), plan.cluster("A10G", 4, 1, network=25))
    k = constants_of("A10G")
    products = 4096 * 6 * 6.607e9 / (70e12 * k.matmul) * (1 + k.matmul_ramp / 4096)
    ramp = 1 + k.attention_ramp / 4096 + k.head_ramp / 128
    attention = 4096 * 7 * 32 * 4096 * 4096 / (70e12 * k.attention) * ramp
    kept = 32 * plan.activations.saved_activations(job, Layout(fsdp=4)).block + 2 * 32000
    moving = (4 * 4096 * kept + 20 * 6.738e9) / (600e9 * k.memory)
    assert time.compute == pytest.approx(products + attention + moving, rel=1e-3)
    sent = 3 / 4 * (8 * 6.738e9 - 2 * 0.262e9)  # the network is the limit
    assert time.total == pytest.approx(sent / (k.network * 25e9 / 8), rel=1e-3)


def test_the_text_shows_the_best_command_and_marks_the_times(report, capsys):
    best = report("llama3-8b", "--gpus", 16)["layouts"][0]
    assert plan.main(["llama3-8b", "--gpus", "16"]) == 0
    text = capsys.readouterr().out
    assert best["command"] in re.sub(r" \\\n +", " ", text)
    assert f"{best['memory_bytes']['total'] / 1e9:.1f}" in text
    assert "estimates" in text
    assert max(map(len, text.splitlines())) <= 100


def test_the_text_says_what_would_fit_and_why_there_is_no_command(capsys, tmp_path):
    assert plan.main(["llama2-7b", "--gpu", "NVIDIA A10G", "--gpus", "4"]) == 1
    assert "--gpus 8 --gpus-per-node 8" in capsys.readouterr().out
    assert plan.main(["gpu", "--gpus", "7", "--batch", "100"]) == 1
    assert "--batch 105" in capsys.readouterr().out
    assert plan.main(["llama3-405b", "--context", "1024k", "--trainer", "language_model"]) == 1
    assert "No single change is enough" in capsys.readouterr().out
    assert (
        plan.main(
            samples.argv({"model": samples.CONFIGS[3], "trainer": "language_model"}, tmp_path)
        )
        == 0
    )
    assert "trains no model with tied embeddings" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(encoding, tmp_path):
    path = tmp_path / "my model.JSON"
    path.write_text(json.dumps(samples.LLAMA3, indent=2), encoding=encoding, newline="\r\n")
    assert read_config(path) == from_config(samples.LLAMA3)


@pytest.mark.parametrize(("config", "words"), samples.REFUSED)
def test_a_bad_config_is_refused_with_its_cause(config, words, tmp_path):
    with pytest.raises(BadInput, match=re.escape(words)):
        read_config(Path(samples.argv({"model": config}, tmp_path)[0]))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is not JSON"),
        (b'{"model_type": "llama",}', "line 1 column"),
        (b"\x80\x02weights", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b" " * 1_000_001, "limit of 1 MB"),
    ],
    ids=["empty", "trailing comma", "binary", "deep", "large"],
)
def test_a_file_that_is_no_config_is_refused(content, words, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(BadInput, match=words):
        plan.main([str(tmp_path)])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("my-model/config.json", "neither a preset"),
        ("llama3-7b", "--help lists the presets"),
        ("0B", "needs some parameters"),
        ("0.0000001M", "needs some parameters"),
        ("gpu --context 8kb", "as in 8192 or 8k"),
        ("gpu --context 8,19", "as in 8192 or 8k"),
        ("gpu --four-bit --lora 0", "cannot be trained"),
        ("train.py --gpus 64", "everyrank simulate --gpu H100 --gpus 64 train.py"),
        ("7B --offload --optimizer muon", "needs adamw"),
        ("gpu --trainer language_model --lora 4", "Plan for finetune"),
        ("mixtral-8x7b --trainer language_model", "Plan for finetune"),
        ("''", "neither a preset"),
        (".", "cannot read .*config.json"),
        ("gpu --gpu A100", "A100-40GB, A100-80GB"),
        ("gpu --gpus 0", "from 1 to 65,536"),
        ("gpu --gpus 12 --gpus-per-node 8", "do not fill nodes of 8"),
        ("gpu --host-memory 0", "must be from"),
        ("gpu --memory nan", "must be from"),
        ("gpu --gpu T4 --precision bf16", "Use fp16"),
    ],
)
def test_bad_flags_are_refused(line, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match=words):
        plan.main(shlex.split(line))


@pytest.mark.parametrize(("model", "status"), [("qwen3-4b", 0), ("gpt-oss-20b", 1), ("none", 2)])
def test_the_command_has_its_status_and_imports_no_torch(model, status):
    command = [sys.executable, "-X", "importtime", "-m", "everyrank", "plan", model, "--gpus", "2"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=catalog.ROOT, timeout=60)
    assert done.returncode == status
    assert "everyrank.plan.search" in done.stderr
    assert not re.search(r"\| +torch$|Traceback", done.stderr, re.MULTILINE)


def test_it_prints_to_an_ascii_terminal(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "everyrank", "plan", "llama3-8b"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=catalog.ROOT, timeout=60)
    assert done.returncode == 0, done.stderr
    assert "Layouts that fit" in done.stdout


def test_the_guide_agrees_with_the_tables():
    for name, gpu in GPUS.items():
        figures = " | ".join(f"{gpu[key]:,}" for key in ("memory", "tflops", "link", "network"))
        assert f"| [{name}]({gpu['source']}) | {figures} |" in GUIDE
    assert all(f"`{kind}`" in GUIDE for kind in FAMILIES)
    assert all(f'max="{LIMITS[key]}"' in GUIDE for key in ("gpus", "size", "lora", "host_memory"))
    assert "{quantized_bits} bits".format(**ASSUMPTIONS) in GUIDE
    assert f"at {constants_of('H100').host_link} GB/s" in GUIDE
    assert f"{ASSUMPTIONS['usable_memory']:.0%} of" in GUIDE

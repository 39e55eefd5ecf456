import json
from argparse import Namespace
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from everyrank import BadInput, catalog, max_difference, plan
from everyrank.models import Llama
from everyrank.plan.timing import flops_for_a_token
from tests import harness, processes
from tests.harness import Break, Lesson
from tests.trainers import runs

NAME = "language_model"
MATCH = "the first steps match one process"
FULL = pytest.mark.full
LESSON = Lesson(
    world_sizes=(2, 1, 3, 4),
    quick=("--steps", "4", "--hidden-size", "32", "--intermediate-size", "64", "--sample", "5"),
    breaks=(
        Break(
            "loss over the global batch",
            "local_batch[:, 1:].numel()",
            "config.batch * config.context",
            (MATCH,),
        ),
        Break("one local batch for all", "dist.get_rank() // config.tp", "0", (MATCH,)),
        Break(
            "padding counted",
            "(windows[:, 1:] != training.IGNORED).sum()",
            "windows[:, 1:].numel()",
            ("each held-out token counts once",),
        ),
        Break(
            "wrong epsilon in the export",
            '"dtype": "float32",',
            '"dtype": "float32", "rms_norm_eps": 0.1,',
            ("the export scores the same alone",),
            file="generate.py",
        ),
        Break("no learning rate", "lr=1e-2", "lr=0.0", ("held-out loss",), (), "settings.py"),
    ),
)
TEXT = "".join(f"Line {n} of the café's menu.\n\n" for n in range(200))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "menu.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def alone(tmp_path_factory, text):
    return runs.train(
        NAME, tmp_path_factory.mktemp("alone"), "--steps", 5, "--nproc", 1, "--data", text
    )


@pytest.mark.rotates(3)
@pytest.mark.parametrize(
    "flags",
    [
        ("--dp", 3, "--micro-batch", 3),  # uneven micro-batches: 3 sequences, then 1
        pytest.param(("--tp", 2, "--micro-batch", 4, "--activation-checkpointing"), marks=FULL),
        pytest.param(("--tp", 4), marks=FULL),
        pytest.param(
            ("--fsdp", 3, "--tp", 2, "--micro-batch", 3, "--activation-checkpointing"), marks=FULL
        ),
        pytest.param(("--dp", 2, "--fsdp", 2, "--tp", 2), marks=FULL),
        pytest.param(("--compile", "--activation-checkpointing"), marks=FULL),
        pytest.param(("--compile", "--fsdp", 2, "--tp", 2), marks=FULL),
    ],
    ids=str,
)
def test_every_mesh_gives_the_curve_and_the_weights_of_one_process(flags, alone, text, tmp_path):
    runs.train(NAME, tmp_path, "--steps", 5, "--data", text, "--prove", *flags)
    for key in ("loss", "grad_norm"):
        assert runs.curve(tmp_path, key) == pytest.approx(runs.curve(alone, key), rel=1e-4)
    assert max_difference(runs.weights(tmp_path), runs.weights(alone)) < 1e-3


@FULL
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_close(precision, alone, text, tmp_path):
    mesh = ("--fsdp", 2, "--tp", 2)
    runs.train(NAME, tmp_path, "--steps", 5, "--data", text, "--precision", precision, *mesh)
    assert runs.curve(tmp_path) == pytest.approx(runs.curve(alone), abs=0.02)
    assert runs.curve(tmp_path) != pytest.approx(runs.curve(alone), abs=2e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--tp", 8), "These fit: 1, 2, 4"),
        (("--nproc", 3, "--fsdp", 2), "is not the 3 ranks"),
        (("--nproc", 5), "must be a multiple"),
        (("--heads", 3), "must be a multiple of twice --heads"),
        (("--preset", "huge"), "invalid choice"),
        (("--data", "missing.txt"), "No such file"),
        (("--context", 2**20), "this --context needs"),
    ],
)
def test_what_cannot_work_is_refused(flags, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        harness.run(NAME, tmp_path, *flags)
    assert not (tmp_path / "logs").exists()


def test_transformers_loads_the_export_and_finds_the_same_held_out_loss(alone):
    import transformers

    model = transformers.LlamaForCausalLM.from_pretrained(alone)
    tokens = torch.tensor(list(TEXT.encode()))
    cut = len(tokens) * 9 // 10
    pairs = zip(tokens[cut - 1 : -1].split(16), tokens[cut:].split(16), strict=True)
    with torch.no_grad():
        total = sum(F.cross_entropy(model(x[None]).logits[0], y, reduction="sum") for x, y in pairs)
    metrics = harness.record(alone)["metrics"]
    assert metrics["val_loss"] == pytest.approx(float(total) / (len(tokens) - cut), abs=1e-5)


@pytest.mark.parametrize(("kv_heads", "length"), [(4, 5), (2, 40)])
def test_the_fused_pass_gives_the_plain_models_logits_and_gradients(kv_heads, length):
    """With more tokens than the vocabulary has, the first layer takes another path."""
    torch.manual_seed(0)
    model = Llama(preset_config("demo", kv_heads=kv_heads))
    for parameter in model.parameters():  # so that norms and positions count
        parameter.data.mul_(3 * torch.rand_like(parameter) + 1)
    tokens, results = torch.randint(256, (8, length)), []
    fused = F.linear(*harness.sibling(NAME, "fused").forward(model, tokens))
    for logits in (model(tokens), fused.unflatten(0, tokens.shape)):
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        results.append([logits, *torch.autograd.grad(loss, list(model.parameters()))])
    for plain, fused in zip(*results, strict=True):
        assert (fused - plain).abs().max() < 1e-4 * plain.abs().max()


def test_a_module_of_the_readers_own_is_not_passed_over():
    with harness.inside(catalog.find(NAME)):
        import fused
        import settings
    model, cpu = Llama(preset_config("demo")), torch.device("cpu")
    assert fused.suits(model, settings.DEMO, cpu)
    model.layers["1"].mlp = torch.nn.Sequential(model.layers["1"].mlp, torch.nn.Dropout())
    assert not fused.suits(model, settings.DEMO, cpu)


def preset_config(preset, **changes):
    settings = harness.sibling(NAME, "settings")
    return settings.model_config(replace(settings.PRESETS[preset], **changes), 256)


@pytest.mark.parametrize(
    ("preset", "count"), [("llama2-7b", 6_738_415_616), ("llama3-8b", 8_030_261_248)]
)
def test_the_large_presets_have_the_published_sizes(preset, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in Llama(preset_config(preset)).parameters()) == count


@pytest.mark.rotates(1)
@pytest.mark.parametrize(
    "preset",
    [
        "demo",
        "cpu",
        "laptop",
        *(pytest.param(p, marks=FULL) for p in ("gpu", "llama2-7b", "llama3-8b")),
    ],
)
def test_every_preset_gives_the_same_logits_in_transformers(preset, tmp_path):
    """The two largest keep their true widths, and one of their 32 layers."""
    import transformers

    generate = harness.sibling(NAME, "generate")
    config = preset_config(preset, **({"layers": 1} if preset.startswith("llama") else {}))
    model, tokens = Llama(config), torch.randint(config.vocabulary, (1, 40))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("norm.weight", "q_proj.weight")):  # so that norms and positions count
                parameter.mul_(torch.rand_like(parameter) + 1)
        expected = model(tokens)
        save_file(model.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
        del model
        generate.save_config(tmp_path, config, 64, generate.tokens.Bytes())
        logits = transformers.LlamaForCausalLM.from_pretrained(tmp_path)(tokens).logits
    (tmp_path / "model.safetensors").unlink()
    assert (logits - expected).abs().max() < 1e-4 * expected.abs().max()


def tokenise(path):
    corpus = harness.sibling(NAME, "corpus")
    config = replace(harness.sibling(NAME, "settings").DEMO, cache=path.parent / "cache", context=8)
    return corpus.prepare(config, harness.sibling(NAME, "tokens").Bytes(), path)


LINES = [json.dumps({"id": n, "text": f"Café {n}\u2028"}, ensure_ascii=n % 2) for n in range(9)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(f"Café {n}\u2028" for n in range(9))),
        ("a.TXT", "\ufeff" + "\r\n".join(f"Café {n}\u2028" for n in range(9))),
        ("a.jsonl", "\n".join(LINES)),
        ("a.JSONL", "\ufeff\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n"),
        ("a.json", "\n".join(LINES).replace('"text"', '"Text"')),
    ],
    ids=lambda value: value[:7],
)
def test_text_and_json_lines_read_the_same_as_users_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    expected = "\n".join(f"Café {n}\u2028" for n in range(9)).encode()
    assert tokenise(tmp_path / name).path.read_bytes() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": "b"', "line 3 is not valid JSON"),
        (b'{"body": "a"}', "Its columns are: body. Name them with --columns text=NAME"),
        (b'{"text": null}\n{"text": ""}', "line 1, has an empty or null text"),
        (b'["a"]', "is not an object"),
        (b'{"text": "\\ud83d"}', "half of a Unicode character"),
        ('{"text": "é"}'.encode("utf-16"), "not UTF-8"),
        (b"", "has 0 tokens"),
        (b'{"text": "' + b"x" * 2**24, "longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_lines_are_refused_by_line_and_cause(content, message, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        tokenise(tmp_path / "a.jsonl")


def test_a_corpus_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(2**40 + 1)
    with pytest.raises(BadInput, match="The limit is 1 TiB"):
        tokenise(tmp_path / "a.txt")


def test_a_folder_is_tokenised_once_and_again_when_it_changes(tmp_path):
    folder = tmp_path / "books"
    (folder / "more").mkdir(parents=True)
    (folder / "a.txt").write_text("a" * 100_000)
    (folder / "more/b.jsonl").write_text('{"text": "b"}')
    (folder / ".hidden.txt").write_text("no")
    (folder / "cover.png").write_bytes(b"\xff")
    first = tokenise(folder)
    assert first.path.read_bytes() == b"a" * 100_000 + b"\nb"
    written = first.path.stat().st_mtime_ns
    assert tokenise(folder).path.stat().st_mtime_ns == written
    (folder / "a.txt").write_text("c" * 100_000)
    assert tokenise(folder).fingerprint != first.fingerprint


def test_a_folder_that_is_mostly_unread_or_holds_the_run_is_refused(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/README.md").write_text("About this data set.\n" * 9)
    with pytest.raises(BadInput, match="is inside --data"):
        harness.run(NAME, tmp_path / "set/run", "--data", tmp_path / "set")
    (tmp_path / "set/train.bin").write_bytes(bytes(999))
    with pytest.raises(BadInput, match=r"train\.bin is .* token ids"):
        tokenise(tmp_path / "set")


def test_a_long_document_loses_nothing_between_its_pieces(tmp_path):
    document = "word " * 20_000 + "x" * 70_000 + "\n"
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": document}))
    assert tokenise(tmp_path / "a.jsonl").path.read_text() == document


def test_no_batch_reaches_the_held_out_text(tmp_path):
    (tmp_path / "a.txt").write_text("t" * 900 + "H" * 100)
    data = tokenise(tmp_path / "a.txt")
    assert (data.batch(1, 500, seed=0) == ord("t")).all()
    targets = torch.cat([batch[:, 1:].flatten() for batch in data.held_out(5)])
    assert targets[targets >= 0].tolist() == [ord("H")] * 100


@pytest.mark.parametrize("source", ["file", pytest.param("openai-community/gpt2", marks=FULL)])
def test_a_tokenizer_goes_from_the_flag_to_the_export(source, text, tmp_path, capsys):
    import tokenizers
    import transformers

    if source == "file":
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(
            [TEXT], 300, special_tokens=["<|endoftext|>"], show_progress=False
        )
        trained.save(source := str(tmp_path / "tokenizer.json"))
    out = tmp_path / "out"
    flags = ("--steps", 2, "--data", text, "--tokenizer", source, "--sample", 3, "--prompt", "café")
    metrics = harness.record(runs.train(NAME, out, *flags, "--micro-batch", 6))["metrics"]
    ids = transformers.AutoTokenizer.from_pretrained(out)(TEXT).input_ids
    assert metrics["val_tokens"] == len(ids) - len(ids) * 9 // 10
    assert "a sample:\ncafé" in capsys.readouterr().out
    assert transformers.AutoConfig.from_pretrained(out).vocab_size > max(ids) > 256
    (out / "tokenizer.json").unlink()  # as when only some of the files are fetched from a cluster
    with pytest.raises(BadInput, match=r"has no tokenizer\.json"):
        harness.sibling(NAME, "generate").sample(out, "café", 3, torch.device("cpu"), seed=0)


@FULL
def test_generate_continues_a_prompt(alone):
    script = catalog.find(NAME).folder / "generate.py"
    status, output = processes.python(script, alone, "--prompt", "Line é", "--length", 30)
    assert status == 0, output
    assert output.startswith("Line é")
    assert len(output) > 20


def test_mfu():
    flops = flops_for_a_token(plan.preset("llama3-8b"), recompute=False)
    # All but the embedding and the norms, and attention.
    assert flops == 6 * (8_030_261_248 - 128_256 * 4096 - 65 * 4096) + 12 * 32 * 4096 * 8192
    assert harness.sibling(NAME, "report").utilisation(989e12, "NVIDIA H100 80GB HBM3", 2) == 0.5


@pytest.mark.parametrize(
    ("device_name", "tflops"),
    [
        ("Tesla T4", 65),
        ("NVIDIA L4", 121),
        ("NVIDIA A10G", 70),
        ("NVIDIA A40", 149.7),
        ("NVIDIA L40S", 362),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H200", 989),
        ("NVIDIA H200 NVL", 835),
        # Other GPUs with names like these, and a slice of one.
        ("NVIDIA A10", None),
        ("NVIDIA L40", None),
        ("NVIDIA T400", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_mfu_knows_a_gpu_by_its_whole_name(device_name, tflops):
    mfu = harness.sibling(NAME, "report").utilisation(1e12, device_name, 1)
    assert mfu == (tflops and pytest.approx(1 / tflops))


@pytest.mark.parametrize(
    ("nodes", "ranks_on_each", "gpus_on_each", "in_use"),
    [(1, 2, 8, 2), (1, 2, 1, 1), (1, 3, 2, 2), (2, 4, 1, 2), (2, 4, 4, 8)],
)
def test_mfu_counts_a_shared_gpu_once(
    nodes, ranks_on_each, gpus_on_each, in_use, tmp_path, monkeypatch
):
    report, job = harness.sibling(NAME, "report"), replace(plan.preset("gpu"), context=64)
    monkeypatch.setattr(report.environ, "local_world_size", lambda: ranks_on_each)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus_on_each)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA L4")
    seconds = 8 * 64 * flops_for_a_token(job, False) / 121e12  # at one GPU's peak
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"seconds": seconds}))
    run = Namespace(
        out=tmp_path,
        world_size=nodes * ranks_on_each,
        device=torch.device("cpu"),
        device_type="cuda",
    )
    # A tokenizer has grown the vocabulary past the flag's.
    asked = replace(report.settings.GPU, dp=1, batch=8, context=64, vocabulary=256)
    assert report.measure(run, asked, job.model.vocabulary)["mfu"] == pytest.approx(1 / in_use)


@FULL
@pytest.mark.rotates(1)
@pytest.mark.parametrize("seed", range(10))
def test_the_held_out_loss_holds_on_ten_seeds(seed, tmp_path):
    harness.run(NAME, tmp_path, "--seed", seed)
    assert "held-out loss" in [check["name"] for check in harness.record(tmp_path)["checks"]]

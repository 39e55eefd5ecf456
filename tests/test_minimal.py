"""Each lesson's ``minimal.py`` trains the model that one process does, and holds no trap."""

import ast
import json
import re
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from everyrank import catalog, max_difference
from everyrank.tools import cli
from everyrank.tools.verify.script import cli as verify
from tests import harness
from tests import minimal_scripts as scripts
from tests.minimal_scripts import ADAM, AS_WRITTEN, CLIPPED, HUGGING_FACE, NAMES, UNCLIPPED

FULL = pytest.mark.full
#: The lesson, the mistake, the settings that show it, and the edits that make it.
BREAKS = [
    ("gpu_training", "no zero_grad", UNCLIPPED, {"optimizer.zero_grad()": "pass"}),
    ("ddp", "no all-reduce", UNCLIPPED, {"loss_fn(model(": "loss_fn(model.module("}),
    ("ddp", "no set_epoch", UNCLIPPED, {"sampler.set_epoch(epoch)": "pass"}),
    ("ddp", "divided twice", UNCLIPPED, {"loss.backward()": "(loss / world_size).backward()"}),
    ("fsdp", "a seed for each rank", UNCLIPPED, {"manual_seed(0)": "manual_seed(rank)"}),
    (
        "checkpointing",
        "the optimizer starts afresh",
        ADAM,
        {"    return epoch": "    optimizer.state.clear()\n    return epoch"},
    ),
    (
        "checkpointing",
        "a save before the first step",
        ADAM,
        {"    return epoch": "    save(model, optimizer, epoch)\n    return epoch"},
    ),
    ("pretrained", "wiped buffers", UNCLIPPED, {".copy_(buffer)": ".zero_()"}),
    ("lora", "wiped buffers", UNCLIPPED, {".copy_(buffer)": ".zero_()"}),
    ("lora", "A starts at zero", UNCLIPPED, {"nn.init.kaiming_uniform_(whole, a=5**0.5)": "pass"}),
    ("tensor_parallel", "different batches", UNCLIPPED, {", num_replicas=1, rank=0": ""}),
    ("tensor_parallel", "the shards' norm", CLIPPED, {"n.full_tensor()": "n.to_local()"}),
    ("pipeline_parallel", "the stage's norm", CLIPPED, {"dist.all_reduce(squared)": "pass"}),
    ("pipeline_parallel", "summed", UNCLIPPED, {"batches=4,": "batches=4, scale_grads=False,"}),
    ("rpc_ddp_tutorial", "the whole rate", UNCLIPPED, {"lr=10 / world_size": "lr=10"}),
    ("rpc_ddp_tutorial", "no all-reduce", UNCLIPPED, {"loss_fn(model(": "loss_fn(model.module("}),
]


def test_the_nine_lessons_have_one_and_each_has_a_broken_copy():
    assert set(NAMES) == {name for name, *_ in BREAKS}
    assert len(NAMES) >= 9
    for name, _, settings, edits in BREAKS:
        compile(scripts.source(name, settings, edits), name, "exec")


@pytest.mark.parametrize("name", NAMES)
def test_it_imports_only_what_its_page_says_to_install(name):
    imported = set()
    for node in ast.walk(ast.parse(harness.source(name, "minimal.py"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else node.names
            imported |= {getattr(module, "name", module).partition(".")[0] for module in modules}
    extras = {"pretrained": {"transformers"}, "lora": {"transformers", "peft"}}.get(name, set())
    assert imported - sys.stdlib_module_names == {"torch", *extras}


def test_the_lesson_stays_one_file_and_a_copy_has_both(tmp_path):
    cli.copy(catalog.find("ddp"), tmp_path / "ddp")
    copy = catalog.Program(tmp_path / "ddp")
    assert copy.minimal.read_text("utf-8") == harness.source("ddp", "minimal.py")
    assert copy.is_one_file
    (copy.folder / "sibling.py").touch()  # now minimal.py may be one of the program's modules
    assert not copy.is_one_file and copy.minimal is None


@FULL
@pytest.mark.rotates(1)
@pytest.mark.parametrize("name", NAMES)
def test_under_torchrun_it_matches_one_process_and_a_second_run_keeps_its_files(name, tmp_path):
    text = scripts.source(name, AS_WRITTEN)
    status, output = scripts.torchrun(text, tmp_path, scripts.fewest_ranks(name))
    assert status == 0, output
    first, _, last = map(float, re.findall(r"epoch \d: loss ([\d.]+)", output))
    assert last < first
    if name != "rpc_ddp_tutorial":  # its page explains RPC's warnings
        assert not re.search(r"Warning: |\[W\d+ ", output), output
    base = None
    if name in HUGGING_FACE:
        base = scripts.definitions(name)["tiny_llama"](tmp_path / "base")
    (saved,) = re.findall(r"saved in (.+)", output)
    assert scripts.error(name, tmp_path / saved, AS_WRITTEN, base) < scripts.limit(name, AS_WRITTEN)

    def files():
        paths = [*tmp_path.glob("minimal*/**/*"), *tmp_path.glob("*.pt")]
        return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}

    before = files()
    scripts.run(scripts.source(name), tmp_path, scripts.fewest_ranks(name))
    assert before and before.items() < files().items()


#: Put at the top of a script, it prints the type of all that FSDP gathers and reduces.
SPY = """
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

class Spy(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if op.__name__.startswith(("_allgather_base", "_reduce_scatter_base")):
            print("sent", op.__name__.partition("_base")[0], args[0].dtype)
        return op(*args, **kwargs or {})
"""


@pytest.mark.rotates(1)
@pytest.mark.parametrize(
    "name", ["fsdp", *(pytest.param(n, marks=FULL) for n in ("checkpointing", *HUGGING_FACE))]
)
def test_with_bfloat16_fsdp_gathers_in_it_and_keeps_what_trains_in_float32(name, tmp_path):
    held = "for p in model.parameters(): print('held', p.requires_grad, p.dtype)"
    edits = {
        "use_bf16 = ": "use_bf16 = True or ",  # as on a GPU that has it
        "            optimizer.zero_grad()\n": "            spy = Spy().__enter__()\n",
        "loss.backward()": f"loss.backward()\n            spy.__exit__(None, None, None)\n"
        f"            {held}",
    }
    text = SPY + scripts.source(name, scripts.Settings(characters=800), edits)
    output = scripts.run(text, tmp_path, 2)[0]
    sent = {"_allgather torch.bfloat16", "_reduce_scatter torch.float32"}
    assert set(re.findall(r"sent (.*)", output)) == sent
    frozen = {"False torch.bfloat16"} if name == "lora" else set()
    assert set(re.findall(r"held (.*)", output)) == {"True torch.float32", *frozen}


@FULL
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(pytest.param(name, UNCLIPPED, id=name) for name in NAMES),
        pytest.param("checkpointing", ADAM, id="checkpointing-adam"),
    ],
)
def test_in_float64_it_matches_one_process(name, settings, tmp_path):
    error = scripts.error_of_a_run(name, tmp_path, scripts.fewest_ranks(name), settings)
    assert error < scripts.limit(name, settings)
    if name == "pretrained":
        saved = json.loads((scripts.result(tmp_path) / "generation_config.json").read_bytes())
        assert saved["eos_token_id"] == [1, 7]
        assert (scripts.result(tmp_path) / "tokenizer_config.json").exists()


@FULL
@pytest.mark.rotates(3)
@pytest.mark.parametrize("name", NAMES)
def test_it_also_matches_when_it_clips_on_more_ranks(name, tmp_path):
    nproc = {"gpu_training": 1, "tensor_parallel": 4}.get(name, scripts.fewest_ranks(name) + 1)
    assert scripts.error_of_a_run(name, tmp_path, nproc, CLIPPED) < scripts.limit(name, CLIPPED)


@FULL
@pytest.mark.parametrize(
    ("name", "settings", "edits"),
    [pytest.param(name, *rest, id=f"{name}: {mistake}") for name, mistake, *rest in BREAKS],
)
def test_a_broken_copy_does_not(name, settings, edits, tmp_path):
    error = scripts.error_of_a_run(name, tmp_path, scripts.fewest_ranks(name), settings, edits)
    assert error > 100 * scripts.limit(name, settings)


@FULL
@pytest.mark.rotates(1)
@pytest.mark.parametrize(
    ("name", "edits", "verdict"),
    [
        *((name, {}, "equal") for name in ("ddp", "fsdp", "pretrained", "lora", "tensor_parallel")),
        ("ddp", {"sampler.set_epoch(epoch)": "pass"}, "wrong"),
    ],
)
def test_everyrank_verify(name, edits, verdict, tmp_path, monkeypatch, capsys):
    """The batch is global, so one rank needs no flags."""
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "minimal.py").write_text(scripts.source(name, edits=edits), "utf-8")
    verify.main(["--device", "cpu", "--json", "--reference=", str(script)])
    report = json.loads(capsys.readouterr().out)
    assert report["verdict"] == verdict, report


@FULL
@pytest.mark.parametrize(("name", "kinds"), [("ddp", 6), ("fsdp", 6), ("tensor_parallel", 3)])
def test_dropout_would_differ_by_epoch_and_by_replica(name, kinds, tmp_path):
    loop = "        for inputs, targets in loader:"
    edits = {loop: f"        print('mask', torch.rand(()).item())\n{loop}"}
    outputs = scripts.run(scripts.source(name, edits=edits), tmp_path, 2)
    assert len(set(re.findall(r"mask (\S+)", "".join(outputs)))) == kinds


@FULL
def test_a_model_with_dropout_resumes_exactly(tmp_path):
    text = scripts.source("checkpointing", edits={"nn.GELU()": "nn.Dropout(0.5)"})
    weights = []
    for folder, stops in ((tmp_path / "unbroken", [3]), (tmp_path / "resumed", [1, 2, 3, 3])):
        folder.mkdir()
        for epochs in stops:
            scripts.run(text.replace("= 3, 48", f"= {epochs}, 48"), folder, 2)
        weights.append(torch.load(scripts.result(folder) / "model.pt"))
    assert max_difference(*weights) == 0


@FULL
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", HUGGING_FACE)
def test_a_buffer_comes_from_the_files_if_they_have_it(name, tmp_path):
    model = nn.Linear(2, 2, bias=False, device="meta")
    model.register_buffer("learned", torch.zeros(2))
    model.register_buffer("computed", torch.full([2], 3.0), persistent=False)
    stored = {"weight": torch.eye(2), "learned": torch.ones(2)}
    save_file(stored, tmp_path / "model.safetensors")
    scripts.definitions(name)["load"](model, str(tmp_path), torch.device("cpu"))
    assert max_difference(model.state_dict(), stored) == 0
    assert model.computed.tolist() == [3, 3]

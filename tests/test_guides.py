"""The guides' shapes, counts and figures are those of the programs and of the planner."""

import re
from functools import partial

import pytest
import torch

from everyrank import catalog
from everyrank.gpus import GPUS
from everyrank.gpus.speed import constants_of
from everyrank.models import Llama, LlamaConfig
from everyrank.plan.shapes import SIZES
from everyrank.plan.tables import MODELS, PRESETS

LLAMA3 = LlamaConfig(**{size: PRESETS["llama3-8b"][size] for size in SIZES})


def guide(name):
    return (catalog.ROOT / "guides" / f"{name}.md").read_text(encoding="utf-8")


def diagram(name):
    return (catalog.ROOT / "_static" / "diagrams" / f"{name}.svg").read_text(encoding="utf-8")


def rows(text, heading):
    """The cells of every table whose header starts with ``heading``."""
    tables = re.findall(rf"(?m)^\| {re.escape(heading)}.*\n\|-.*\n((?:\|.*\n)+)", text)
    assert tables, f"no table starts with {heading}"
    lines = "".join(tables).splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def names(cell):
    return re.findall(r"`([^`]+)`", cell)


def number(cell):
    return float(cell.replace(",", ""))


def weights(config):
    with torch.device("meta"):
        return dict(Llama(config).named_parameters())


def count(config):
    return sum(weight.numel() for weight in weights(config).values())


@pytest.fixture(scope="module")
def shapes():
    """The shapes in a forward pass of the guide's batch, by the names that the guide uses."""
    model, seen = Llama(LlamaConfig()), {}
    attention = model.layers["0"].self_attn
    real_attend = attention.attend

    def note(name, module, inputs, output):
        seen[name] = output

    def attend(q, k, v):
        seen.update(q=q, k=k, v=v, heads=real_attend(q, k, v))
        return seen["heads"]

    attention.attend = attend
    for path, module in model.named_modules():
        for name in (path, path.rpartition(".")[2]):
            module.register_forward_hook(partial(note, name))
    size = re.search(r"a batch of (\d+) sequences of (\d+) tokens", guide("transformer"))
    seen["tokens"] = torch.zeros(int(size[1]), int(size[2]), dtype=torch.long)
    model(seen["tokens"])
    return {name: str(list(tensor.shape)) for name, tensor in seen.items()}


def test_the_sizes_are_the_configs_and_have_hugging_faces_names():
    table = rows(guide("transformer"), "`LlamaConfig`")
    published = MODELS["llama3-8b"]["config"]
    published = {
        "head_dim": published["hidden_size"] // published["num_attention_heads"]
    } | published
    assert {names(row[0])[0] for row in table} == {*SIZES, "head_width"}
    for ours, theirs, default, large, _ in table:
        assert number(default) == getattr(LlamaConfig(), names(ours)[0]), ours
        assert number(large) == getattr(LLAMA3, names(ours)[0]) == published[names(theirs)[0]], ours
    assert LLAMA3.hidden_size == published["hidden_size"]
    assert LLAMA3.intermediate_size == published["intermediate_size"]


def test_the_shapes_are_those_of_a_forward_pass(shapes):
    text = guide("transformer")
    table = rows(text, "output of | shape") + rows(text, "tensor | shape")
    stated = {name: shape for cell, shape, _ in table for name in names(cell)}
    assert stated == {name: shapes[name] for name in stated}
    drawn = re.findall(r">(\[[\d, ]+\])<", diagram("transformer"))
    steps = ("tokens", "embed_tokens", "self_attn", "mlp", "lm_head")
    assert drawn == [shapes[step] for step in steps]


def test_the_parameters_are_counted_as_the_model_has_them():
    *parts, total = rows(guide("transformer"), "weight | shape")
    small, large = weights(LlamaConfig()), weights(LLAMA3)
    counted = []
    for cell, shape, how_many, parameters, in_llama3 in parts:
        endings = tuple(f"{name}.weight" for name in names(cell))
        paths = [path for path in small if path.endswith(endings)]
        assert {str(list(small[path].shape)) for path in paths} == {shape}, cell
        assert number(how_many) == len(paths), cell
        assert number(parameters) == sum(small[path].numel() for path in paths), cell
        assert number(in_llama3) == sum(w.numel() for p, w in large.items() if p.endswith(endings))
        counted += paths
    assert sorted(counted) == sorted(small)
    assert [number(cell) for cell in total[2:]] == [len(small), count(LlamaConfig()), count(LLAMA3)]


def test_the_hardware_guide_has_the_planners_gpus():
    text, h100 = guide("hardware"), GPUS["H100"]
    for name, memory, tflops, _, link in rows(text, "GPU | memory"):
        stated = [number(memory), number(tflops), number(link)]
        assert stated == [GPUS[name][key] for key in ("memory", "tflops", "link")], name
    assert h100["source"] in text
    hbm, network_card = 3350, h100["network"] / 8 / 8  # GB/s. The planner has no figure for HBM.
    speeds = {hbm, h100["link"], GPUS["H100-PCIe"]["link"], network_card}
    for name in ("hardware", "hardware-bandwidth"):
        assert set(map(number, re.findall(r"([\d,]+) GB/s", diagram(name)))) == speeds, name


def test_the_worked_examples_times_follow_from_the_planners_assumptions():
    text, constants = guide("hardware"), constants_of("H100")
    sent = 8 * count(LLAMA3) / 1e9
    for where, speed, sending in rows(text, "the GPUs are"):
        network = re.search(r"([\d,]+) Gbit/s", where)
        assert number(speed) == (number(network[1]) / 8 if network else GPUS["H100"]["link"])
        efficiency = constants.network if network else constants.link
        assert sending == f"{sent / (number(speed) * efficiency):#.2g}", where


def test_the_glossary_is_in_order_and_each_letter_leads_to_its_first_entry():
    top, body = guide("glossary").split("```{glossary}\n")
    entries = [entry.partition("\n")[0] for entry in body.split("\n\n")]
    assert entries == sorted(entries, key=lambda term: re.sub(r"[^a-z0-9]", "", term.lower()))
    first = {}
    for term in entries:
        first.setdefault("0–9" if term[0].isdigit() else term[0].upper(), term)
    assert re.findall(r"\{term\}`(\S+) <(.+?)>`", top) == list(first.items())


def test_the_install_guide_names_the_programs_that_run_on_windows():
    tab = guide("install").split("{tab-item} Windows")[1].split("```")[0]
    allowed = {p.name for p in catalog.programs() if "windows=True" in p.main.read_text("utf-8")}
    assert set(re.findall(r"`(\w+)`", tab)) == allowed

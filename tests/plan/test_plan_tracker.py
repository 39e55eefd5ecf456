"""The planner's memory and traffic against a step of the real trainers, on fake tensors."""

import shlex
from dataclasses import replace

import pytest

from everyrank import plan
from everyrank.plan import Layout
from everyrank.plan.commands import command
from everyrank.plan.config import from_config
from everyrank.plan.tables import MODELS
from tests.plan import samples, tracker


def case(name, layout, quick=False, layers=None, **changes):
    job = replace(plan.preset(name), **{"precision": "bf16", **changes})
    job = replace(job, model=replace(job.model, layers=layers or job.model.layers))
    label = "-".join(map(str, (name, *vars(layout).values(), *changes.values())))
    return pytest.param(job, layout, None, id=label, marks=[] if quick else [pytest.mark.full])


def tuned(name, layout, quick=False, layers=3, passes=1, **changes):
    """A fine-tune of the first blocks of a model, on all of whose ranks each pass is full."""
    config = MODELS[name]["config"] if name in MODELS else samples.OTHERS[name]
    config = config.get("text_config", config) | {"num_hidden_layers": layers}
    batch = layout.dp * layout.fsdp * layout.micro_batch * passes
    settings = {"trainer": "finetune", "precision": "bf16", "context": 2048, "batch": batch}
    job = replace(from_config(config), **settings | changes)
    label = "-".join(
        map(str, ("finetune", name, *vars(layout).values(), passes, *changes.values()))
    )
    return pytest.param(job, layout, config, id=label, marks=[] if quick else [pytest.mark.full])


# A layout is dp, fsdp, tp, the micro-batch and activation checkpointing.
CASES = [
    case("gpu", Layout(4, 1, 1, 2, False), layers=2, batch=16),
    case("llama3-8b", Layout(2, 4, 1, 1, True), layers=3, batch=16, context=2048),
    case("llama2-7b", Layout(1, 2, 2, 2, False), quick=True, layers=2, batch=4),
    case("gpu", Layout(1, 1, 1, 32, False), batch=32),
    case("gpu", Layout(8, 1, 1, 4, True), batch=96),
    case("gpu", Layout(1, 4, 1, 8, False), batch=64, precision="fp16"),
    case("gpu", Layout(2, 3, 1, 4, False), batch=24, precision="fp32", optimizer="muon"),
    case("gpu", Layout(1, 2, 2, 2, True), batch=4, precision="fp16"),
    case("laptop", Layout(2, 1, 1, 12, False), precision="fp32"),
    case("llama2-7b", Layout(8, 1, 1, 1, True), batch=8),
    case("llama2-7b", Layout(1, 8, 1, 1, True), batch=16),
    case("llama2-7b", Layout(1, 64, 1, 1, False), batch=64),
    case("llama2-7b", Layout(1, 16, 1, 1, True), batch=16, context=512, precision="fp16"),
    case("llama2-7b", Layout(1, 1, 8, 2, False), batch=2),
    case("llama3-8b", Layout(4, 8, 1, 2, True), batch=64),
    case("llama3-8b", Layout(1, 256, 1, 1, True), context=1024),
    case("llama3-8b", Layout(2, 8, 4, 1, True), batch=16),
    case("llama3-8b", Layout(1, 8, 1, 1, True), layers=4, batch=8, context=32_768),
    tuned("llama3-8b", Layout(1, 4, 1, 2, False), quick=True, layers=2, lora=16),
    tuned("llama3-8b", Layout(1, 1, 1, 4, True), lora=16, passes=2),
    tuned("llama3-8b", Layout(2, 1, 1, 1, False), lora=256, precision="fp16", optimizer="muon"),
    tuned("llama3-8b", Layout(1, 8, 1, 4, False)),
    tuned("llama3-8b", Layout(1, 1, 1, 1, True)),
    tuned("llama3-70b", Layout(1, 8, 1, 1, True), layers=8, lora=16),
    tuned("llama3-70b", Layout(2, 16, 1, 1, True), layers=8, passes=2),
    tuned("llama3-1b", Layout(1, 1, 1, 8, False), passes=2),
    tuned("llama3-1b", Layout(2, 1, 1, 1, True), context=512),
    tuned("llama3-1b", Layout(1, 4, 1, 1, True), context=512),
    tuned("smollm2-135m", Layout(1, 1, 1, 8, False), layers=6, lora=16, precision="fp32"),
    tuned("qwen2.5-7b", Layout(1, 4, 1, 4, False), precision="fp16"),
    tuned("qwen3-4b", Layout(2, 1, 1, 8, False)),
    tuned("qwen3-8b", Layout(1, 2, 1, 16, True), lora=16),
    tuned("phi4-14b", Layout(1, 1, 1, 4, False), lora=16),
    tuned("gemma3-12b", Layout(1, 8, 1, 2, False), context=8192),
    tuned("gemma3-12b", Layout(1, 1, 1, 4, False), lora=16, context=512),
    tuned("gemma2-2b", Layout(1, 1, 1, 1, True), lora=16),
    tuned("gemma2-2b", Layout(1, 2, 1, 4, False), context=4096),
    tuned("gemma2-2b", Layout(1, 1, 1, 2, True), lora=16, context=8192),
    tuned("mixtral-8x7b", Layout(1, 16, 1, 1, True)),
    tuned("mixtral-8x7b", Layout(1, 24, 1, 1, True)),  # no side of its experts divides by 24
    tuned("mixtral-8x7b", Layout(1, 64, 1, 1, True), lora=16),
    tuned("qwen1.5-moe", Layout(1, 8, 1, 1, True)),
    tuned("mixtral-8x7b", Layout(1, 1, 1, 8, False), lora=16),
    tuned("qwen3-30b-a3b", Layout(1, 8, 1, 8, False)),
    tuned("qwen3-30b-a3b", Layout(1, 2, 1, 8, True), lora=16),
    tuned("qwen1.5-moe", Layout(1, 4, 1, 8, False)),
    tuned("qwen1.5-moe", Layout(2, 1, 1, 8, False), lora=16),
]


def measure(job, layout, config):
    gpus = layout.dp * layout.fsdp * layout.tp
    words = shlex.split(command(job, layout, plan.cluster("H100", gpus, gpus)))
    flags = words[words.index("--preset") :]
    return tracker.finetune(flags, gpus, config) if config else tracker.language_model(flags, gpus)


@pytest.mark.rotates(3)
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module", "ignore:The module hierarchy tracking")
@pytest.mark.parametrize(("job", "layout", "config"), CASES)
def test_memory_is_within_a_tenth_of_the_tracker_and_traffic_within_a_hundredth(
    job, layout, config
):
    peak, sent = measure(job, layout, config)
    estimate, traffic = plan.memory(job, layout).total, plan.traffic(job, layout)
    print(f"{estimate / 1e9:.3f} GB, {estimate / peak - 1:+.1%} from the tracker")
    assert estimate == pytest.approx(peak, rel=0.1)
    # The loss's all-reduces under tensor parallelism look like those of the copies.
    loss = samples.loss_traffic(job, layout)
    assert traffic.dp + loss == pytest.approx(sent["dp"], rel=0.01)
    assert traffic.fsdp + traffic.tp - loss == pytest.approx(
        sent["fsdp"] + sent["dtensor"], rel=0.01
    )

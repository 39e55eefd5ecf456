"""The planner's memory and traffic against steps of the real trainers on CUDA.

The sizes are small, since simulated GPUs compute on the CPU. tests/plan has the large ones.
"""

import json
import shlex
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from everyrank import plan
from everyrank.huggingface import tiny
from everyrank.plan import Layout
from everyrank.plan.commands import command
from everyrank.plan.config import from_config
from tests.cuda import probes
from tests.plan import samples

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("four_gpus")]
MODEL = plan.Model(
    "small", vocabulary=256, width=128, layers=4, heads=4, kv_heads=2, hidden=256, head_width=32
)
#: DDP lays out its buckets in the first two steps, and the last one saves a checkpoint.
TRAFFIC_STEP, MEMORY_STEPS, LAST = 1, (3, 4, 5), 6


@contextmanager
def traffic_and_memory(step, found):
    if step == TRAFFIC_STEP:
        with probes.Traffic() as traffic:
            yield
        found["sent"] = {kind: traffic.sent[kind] for kind in ("dp", "fsdp", "dtensor")}
    else:
        torch.cuda.reset_peak_memory_stats()
        yield
        found["peak"] = torch.cuda.max_memory_allocated()


def case(precision, layout, quick=False, passes=1, context=64, optimizer="adamw", **sizes):
    batch = layout.dp * layout.fsdp * layout.micro_batch * passes
    job = plan.Job(replace(MODEL, **sizes), "demo", batch, context, optimizer, precision)
    label = "-".join(map(str, (precision, *vars(layout).values(), passes, context, optimizer)))
    return pytest.param(job, layout, id=label, marks=[] if quick else [pytest.mark.full])


# A layout is dp, fsdp, tp, the micro-batch and activation checkpointing.
CASES = [
    case("bf16", Layout(1, 1, 2, 4, False), quick=True, layers=2),
    case("bf16", Layout(1, 2, 2, 8, True), passes=2),
    case("bf16", Layout(2, 2, 1, 4, True), vocabulary=4096),
    case("bf16", Layout(1, 2, 1, 1, True), context=16, width=256, head_width=64, hidden=768),
    case("fp16", Layout(1, 2, 1, 8, False)),
    case("fp16", Layout(1, 1, 2, 8, True), optimizer="muon"),
    case("fp32", Layout(2, 1, 1, 8, False), kv_heads=4),
]


@pytest.mark.rotates(2)
@pytest.mark.parametrize(("job", "layout"), CASES)
def test_memory_is_within_5_percent_of_the_allocator_and_traffic_within_1(job, layout, tmp_path):
    gpus = layout.dp * layout.fsdp * layout.tp
    words = shlex.split(command(job, layout, plan.cluster("H100", gpus, gpus)))
    (tmp_path / "text").write_text("to be or not to be\n" * 40)
    flags = (*words[3:], "--data", tmp_path / "text", "--steps", LAST, "--sample", 0)
    compare(job, layout, tmp_path / "out", flags)


def compare(job, layout, out, flags):
    steps = probes.measure(job.trainer, out, traffic_and_memory, *flags)[0]
    peak, sent = max(steps[step]["peak"] for step in MEMORY_STEPS), steps[TRAFFIC_STEP]["sent"]
    print("peaks:", [steps[step]["peak"] for step in MEMORY_STEPS])
    estimate, traffic = plan.memory(job, layout).total, plan.traffic(job, layout)
    print(f"{estimate / 1e6:.2f} MB, {estimate / peak - 1:+.1%} from the allocator")
    print(f"{traffic.total:,.0f} bytes sent, and {sum(sent.values()):,.0f} counted")
    assert estimate == pytest.approx(peak, rel=0.05)
    # StepLoop adds up the loss and the signals, in a few bytes.
    loss = samples.loss_traffic(job, layout)  # its all-reduces look like those of the copies
    assert traffic.dp + loss == pytest.approx(sent["dp"], rel=0.01, abs=64)
    assert traffic.fsdp + traffic.tp - loss == pytest.approx(
        sent["fsdp"] + sent["dtensor"], rel=0.01
    )


def tuned(layout, kind="llama", passes=1, **changes):
    config = samples.config(kind, 512, 256, 512, 4, 4, 2, head_dim=64)
    batch = layout.dp * layout.fsdp * layout.micro_batch * passes
    settings = {"trainer": "finetune", "precision": "bf16", "context": 128, "batch": batch}
    job = replace(from_config(config), **settings | changes)
    label = "-".join(map(str, (kind, *vars(layout).values(), passes, *changes.items())))
    return pytest.param(job, layout, config, id=label)


FINE_TUNES = [
    tuned(Layout(1, 1, 1, 2, True), offload=True),
    tuned(Layout(1, 2, 1, 1, True), offload=True, passes=2),
    tuned(Layout(2, 2, 1, 1, True), offload=True),
    tuned(Layout(1, 2, 1, 2, True), offload=True, lora=8),
    tuned(Layout(2, 1, 1, 2, False), lora=8, precision="fp16"),
    tuned(Layout(1, 2, 1, 2, False), "qwen3"),
]


@pytest.mark.full
@pytest.mark.rotates(2)
@pytest.mark.parametrize(("job", "layout", "config"), FINE_TUNES)
def test_a_fine_tune_is_as_close(job, layout, config, tmp_path):
    import transformers

    model, gpus = tmp_path / "model", layout.dp * layout.fsdp
    built = transformers.AutoConfig.for_model(**config)
    transformers.AutoModelForCausalLM.from_config(built).save_pretrained(model)
    tiny.new_tokenizer().save_pretrained(model)
    # A token for each byte, and one to end the row, fill the context.
    rows = (json.dumps({"text": f"{n:0{job.context - 1}}"}) for n in range(40))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    line = command(replace(job, weights=str(model)), layout, plan.cluster("H100", gpus, gpus))
    flags = (*shlex.split(line)[3:], "--data", tmp_path / "rows.jsonl", "--steps", LAST)
    compare(job, layout, tmp_path / "out", flags)


@contextmanager
def activation_types(step, found):
    with probes.Traffic() as traffic:
        yield
    found["types"] = sorted(map(str, traffic.activation_types))


@pytest.mark.full
def test_grpos_tensor_parallelism_sends_bf16_too(tmp_path):
    flags = ("--trainer-mesh", "1,2", "--rollout-mesh", "2,1", "--precision", "bf16", "--steps", 1)
    flags += ("--pretrain", 0, "--batch", 2, "--group", 2, "--max-tokens", 2, "--pass-k", 1)
    for steps in probes.measure("grpo_math", tmp_path, activation_types, *flags):
        assert steps[1]["types"] == ["torch.bfloat16"]

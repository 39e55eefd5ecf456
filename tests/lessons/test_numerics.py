import copy
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from everyrank import BadInput, RankFailure
from tests import harness
from tests.harness import Break, Lesson

DDP, FSDP = "DDP matches one process", "FSDP matches one process"
JUST_TWO = "just the two bad steps are skipped"
LESSON = Lesson(
    world_sizes=(2, 4),
    breaks=(
        Break(
            "each rank decides from its own loss",
            "return not math.isfinite(norms[-1]) or norms[-1] > limit",
            "return not math.isfinite(loss) or norms[-1] > limit",
            (DDP, FSDP, JUST_TWO),
        ),
        Break(
            "each rank decides from its own shard",
            "norm = get_total_norm([p.grad for",
            "norm = get_total_norm([getattr(p.grad, '_local_tensor', p.grad) for",
            ("every rank logs the same norms",),
        ),
        Break("no limit", " or norms[-1] > limit", "", (JUST_TWO,)),
        Break(
            "no blank image",
            "    images[NAN_STEP, -1] = 0\n",
            "",
            ("never: ranks with NaN weights", "own_loss: ranks with NaN weights"),
        ),
        Break(
            "the last bad module is blamed",
            "bad[0] if",
            "bad[-1] if",
            ("the hooks name the rank and the module",),
        ),
        Break("no learning rate", "lr=0.02", "lr=0.0", ("the weights moved",)),
        Break("a scale that fits", "2.0**22", "2.0**8", ("fp16: steps that overflowed",)),
        Break(
            "a scale for each rank",
            "2.0**22",
            "2.0 ** (22 + dist.get_rank())",
            ("fp16: the scalers agree", "fp16: the weights' error"),
        ),
        Break(
            "the weights are always bfloat16",
            "model = new_model(dtype)",
            "model = new_model(torch.bfloat16)",
            ("float32 weights: part unchanged",),
        ),
        Break("large updates", "lr=1e-5", "lr=1e-3", ("bf16 weights: part unchanged",)),
    ),
)


def edited(folder, old, new, *flags):
    return harness.run("numerics", folder, *flags, broken=Break("", old, new, ()))


@pytest.fixture
def page(tmp_path):
    return harness.definitions("numerics", tmp_path)


def test_a_run_that_ends_before_the_spike_is_refused(tmp_path):
    with pytest.raises(BadInput, match="--steps must be more than 40"):
        harness.run("numerics", tmp_path, "--steps", 40)


def test_the_worked_example_of_the_limit(page):
    recent = [2, 3, 2, 50, 2]
    assert [page.bad_or_large_norm(0, [*recent, norm]) for norm in (8, 8.1)] == [False, True]


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_detection_names_a_nan_of_the_backward_pass():
    x = torch.zeros(1, requires_grad=True)
    with torch.autograd.detect_anomaly():
        length = (x * x).sqrt()
        assert length.isfinite()
        with pytest.raises(RuntimeError, match=r"'MulBackward0' returned nan"):
            length.backward()


def test_batchnorm_keeps_a_nan_unless_its_buffers_are_put_back():
    model, good = nn.BatchNorm1d(2), torch.randn(4, 2)
    saved = copy.deepcopy(list(model.buffers()))
    model(good * torch.nan)
    assert model(good).isfinite().all()
    assert model.eval()(good).isnan().all()
    for buffer, before in zip(model.buffers(), saved, strict=True):
        buffer.copy_(before)
    assert model(good).isfinite().all()


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 2**6), (torch.bfloat16, 2**16)])
def test_no_scale_cures_an_overflow_in_the_forward_pass(dtype, scale):
    model, scaler = nn.Linear(1, 2), torch.amp.GradScaler("cpu")
    nn.init.constant_(model.weight, 300)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(10):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = nn.functional.cross_entropy(model(torch.tensor([[300.0]])), torch.tensor([0]))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), bool(loss.isnan())) == (scale, dtype == torch.float16)


def test_the_scaler_refuses_float16_weights(page):
    model, scaler = page.new_model(torch.float16), torch.amp.GradScaler("cpu")
    scaler.scale(page.loss_of(model, page.batches()[0])).backward()
    with pytest.raises(ValueError) as error:
        scaler.step(page.new_optimizer(model))
    assert f"``{error.value}``" in harness.source("numerics")


@pytest.mark.full
def test_from_pretrained_keeps_the_saved_type(tmp_path):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert load(tmp_path).dtype == torch.bfloat16
    assert load(tmp_path, dtype=torch.float32).dtype == torch.float32


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("seed", range(10))
def test_on_ten_seeds_only_the_bad_steps_are_skipped_and_the_spike_does_harm(seed, page):
    """The global batch is the same for any number of ranks, so one will do."""
    page.dist = SimpleNamespace(get_rank=lambda: 0, get_world_size=lambda: 1)
    page.run.seed = seed
    took, skipped = (
        page.train(page.new_model(), rule) for rule in (page.bad_norm, page.bad_or_large_norm)
    )
    assert skipped["skipped"] == [page.NAN_STEP, page.SPIKE_STEP]
    after = slice(page.SPIKE_STEP + 1, None)
    assert sum(took["losses"][after]) > sum(skipped["losses"][after])


@pytest.mark.full
def test_fsdp_keeps_small_updates_only_if_the_model_is_float32(page):
    new_model, batches, weights_of = page.new_model, page.batches, page.weights_of

    def fraction_unchanged(dtype):
        dist.init_process_group("gloo")
        model, policy = new_model(dtype), MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
        before, optimizer = weights_of(model), torch.optim.Adam(model.parameters(), lr=1e-5)
        for images, labels in batches(dist.get_rank(), 2)[:10]:
            optimizer.zero_grad()
            logits = model(images)
            assert logits.dtype == torch.bfloat16
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
        return (weights_of(model) == before).double().mean().item()

    assert page.run.launch(fraction_unchanged, torch.bfloat16)[0] > 0.8
    assert page.run.launch(fraction_unchanged, torch.float32)[0] < 0.01


@pytest.mark.full
def test_the_norm_that_clipping_returns_will_do(tmp_path):
    old = "get_total_norm([p.grad for p in model.parameters() if p.grad is not None])"
    edited(tmp_path, old, "nn.utils.clip_grad_norm_(model.parameters(), 1e9)")
    assert harness.record(tmp_path)["status"] == "passed"


@pytest.mark.full
def test_a_rank_that_leaves_out_backward_ends_the_job(tmp_path):
    old = "        loss.backward()\n        norm ="
    new = f"        if loss.isnan():\n            continue\n{old}"
    with pytest.raises(RankFailure):
        edited(tmp_path, old, new, "--timeout", 5)


@pytest.mark.full
def test_clipping_softens_the_spike_and_spreads_the_nan(page, tmp_path):
    def harm(took, skipped):
        return (took["weights"] - skipped["weights"]).norm()

    old = "        else:\n            optimizer.step()\n"
    clip = "        else:\n            nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n"
    clipped = edited(tmp_path, old, f"{clip}            optimizer.step()\n").results[0]
    assert clipped["never"]["weights"].isnan().all()
    page.dist = SimpleNamespace(get_rank=lambda: 0, get_world_size=lambda: 1)
    plain = [page.train(page.new_model(), rule) for rule in (page.bad_norm, page.bad_or_large_norm)]
    assert harm(clipped["bad_norm"], clipped["bad_or_large_norm"]) < harm(*plain) / 2


@pytest.mark.full
def test_gradients_that_are_not_cleared_make_it_skip_for_ever(tmp_path):
    old = "            optimizer.step()\n        optimizer.zero_grad()\n"
    page = edited(tmp_path, old, old.replace("\n        opt", "\n            opt"))
    result = page.results[0]["bad_or_large_norm"]
    assert result["skipped"] == list(range(20, 60))
    assert result["weights"].isfinite().all()
    assert all(map(math.isfinite, result["losses"]))


def test_large_updates_move_nearly_all_bfloat16_weights(tmp_path, monkeypatch):
    text = Break("", "lr=1e-5", "lr=1e-3", ()).apply(harness.source("numerics"))
    monkeypatch.setattr(harness, "source", lambda name: text)
    assert harness.definitions("numerics", tmp_path).fraction_unchanged(torch.bfloat16) < 0.1

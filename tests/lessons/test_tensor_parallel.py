import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import everyrank
from tests import harness
from tests.harness import Break, Lesson

HAND, PLAN, SEQUENCE = (
    f"{name}: weights match one process" for name in ("by_hand", "with_a_plan", "sequence_and_loss")
)
COUNTS = "collectives differ from the prediction by"
LESSON = Lesson(
    world_sizes=(2, 1, 4),
    quick=("--steps", "2"),
    breaks=(
        Break(
            "no backward all-reduce", "return summed(gradient)", "return gradient", (HAND, COUNTS)
        ),
        Break(
            "a batch for each rank",
            "for batch in batches.to(run.device):",
            "for batch in batches.roll(dist.get_rank() if dist.is_initialized() else 0, 1):",
            (HAND, PLAN),
        ),
        Break(
            "a norm left out of the plan",
            '        "layers.*.post_attention_layernorm": SequenceParallel(),\n',
            "",
            (SEQUENCE,),
        ),
        Break(
            "each projection enters by itself",
            "parallelize_module(model, mesh, layer_plan(Replicate()))",
            "parallelize_module(model, mesh, "
            "{key: style for key, style in layer_plan(Replicate()).items() if 'proj' in key})",
            (COUNTS,),
        ),
        Break(
            "logits gathered",
            "use_local_output=False",
            "output_layouts=Replicate()",
            ("a rank's share of weights and activations", COUNTS),
        ),
        Break("no step", "        optimizer.step()\n", "", ("the weights moved",)),
    ),
)


@pytest.mark.parametrize("size", [3, 16])
def test_ranks_that_do_not_divide_the_key_value_heads_are_refused(size, tmp_path):
    with pytest.raises(everyrank.BadInput, match=r"It can use 1, 2, 4, 8\.$"):
        harness.run("tensor_parallel", tmp_path / "out", "--nproc", size)
    assert not (tmp_path / "out").exists()


def test_half_a_key_value_head_gives_the_error_that_the_page_quotes(tmp_path):
    class SixteenRanks:
        def size(self):
            return 16

        def get_local_rank(self):
            return 0

    page = harness.definitions("tensor_parallel", tmp_path)
    model = page.new_model()
    page.by_hand(model, SixteenRanks())
    with pytest.raises(RuntimeError, match=r"Provided sizes \[-1, 8\] don't multiply up"):
        model(torch.zeros(1, 4, dtype=torch.long))


def test_foreach_needs_every_parameter_in_the_plan(tmp_path):
    """``foreach`` is the default on CUDA alone, so it is forced here."""
    page = harness.definitions("tensor_parallel", tmp_path)
    init_distributed, new_model = page.init_distributed, page.new_model
    backward, whole = page.backward, page.whole
    splits, batch = (page.with_a_plan, page.sequence_and_loss), page.data.batches(1, 2, 8, 0)[0]

    def clip(model, foreach):
        return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)

    def step(model, foreach):
        torch.optim.SGD(model.parameters(), lr=0.1, foreach=foreach).step()

    def worker():
        mesh = init_distributed()
        partly, fully = new_model(), new_model()
        for model, split in zip((partly, fully), splits, strict=True):
            split(model, mesh)
            backward(model, batch)
        errors = []
        for action, foreach in [(step, True), (clip, True), (clip, False)]:
            try:
                action(partly, foreach)
            except RuntimeError as error:
                errors.append(str(error))
        norm = clip(fully, True).full_tensor()
        step(fully, True)
        weights = {path: whole(path, weight) for path, weight in fully.state_dict().items()}
        dist.destroy_process_group()
        return errors, norm, weights

    reference = new_model()
    backward(reference, batch)
    expected = clip(reference, False)
    step(reference, False)
    for errors, norm, weights in page.run.launch(worker):
        assert ["got mixed torch.Tensor and DTensor" in error for error in errors] == [True] * 3
        assert everyrank.max_difference(norm, expected) < 1e-12
        assert everyrank.max_difference(weights, reference.state_dict()) < 1e-12


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("flags", [("--nproc", 8, "--steps", 1), ("--steps", 50)])
def test_the_largest_settings_pass_on_a_small_file(flags, tmp_path):
    (tmp_path / "text.txt").write_text(harness.source("ddp")[:5000], encoding="utf-8")
    harness.run("tensor_parallel", tmp_path / "out", "--data", tmp_path / "text.txt", *flags)


@pytest.mark.full
def test_the_worked_example_gives_39_and_the_gradient_5_17(tmp_path):
    page = harness.definitions("tensor_parallel", tmp_path)
    init_distributed, f, g = page.init_distributed, page.CopyToRegion, page.ReduceFromRegion

    def worker():
        rank = init_distributed().get_local_rank()
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        a, b = torch.tensor([[1.0, 0.0], [1.0, 2.0]]), torch.tensor([5.0, 6.0])
        y = g.apply((f.apply(x) @ a[:, rank]).relu() * b[rank])
        y.backward()
        dist.destroy_process_group()
        return y.item(), x.grad.tolist()

    assert page.run.launch(worker) == [(39, [5, 17])] * 2


@pytest.mark.full
def test_a_plan_survives_a_distributed_checkpoint_and_a_split_by_hand_does_not(tmp_path):
    page = harness.definitions("tensor_parallel", tmp_path / "out")
    init_distributed, new_model = page.init_distributed, page.new_model
    splits, whole = (page.by_hand, page.sequence_and_loss), page.whole

    def worker():
        mesh, found = init_distributed(), []
        for split in splits:
            model = new_model()
            split(model, mesh)
            state = model.state_dict()
            dcp.save(state, checkpoint_id=tmp_path / split.__name__)
            for weight in state.values():
                weight.zero_()
            dcp.load(state, checkpoint_id=tmp_path / split.__name__)
            found.append({path: whole(path, weight) for path, weight in state.items()})
        dist.destroy_process_group()
        return found

    (by_hand, with_a_plan), _ = page.run.launch(worker)
    assert everyrank.max_difference(with_a_plan, new_model().state_dict()) == 0
    assert everyrank.max_difference(by_hand, new_model().state_dict()) > 0.01

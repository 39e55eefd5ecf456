from itertools import islice

import pytest
import torch
from safetensors.torch import load_file

from everyrank.data import Images
from everyrank.models import ConvNet
from tests import harness
from tests.harness import Break, Lesson

MATCH = "weights match one process"
LESSON = Lesson(
    world_sizes=(2, 1, 3, 4),
    quick=("--steps", "10"),
    breaks=(
        Break("no DDP", "few_steps(DistributedDataParallel(model),", "few_steps(model,", (MATCH,)),
        Break(
            "loss divided by the world size",
            "    loss.backward()",
            "    (loss / (dist.get_world_size() if dist.is_initialized() else 1)).backward()",
            (MATCH,),
        ),
        Break("one local batch for all", "rank=rank, seed", "rank=0, seed", (MATCH,)),
        Break(
            "no step", "    optimizer.step()\n", "", ("the weights moved", "held-out accuracy"), ()
        ),
        Break(
            "no set_epoch", "sampler.set_epoch(epoch)", "pass", ("each epoch has its own order",)
        ),
        Break(
            "counts not reduced",
            "    dist.all_reduce(counts)\n",
            "",
            ("each held-out image counts once",),
        ),
        Break(
            "the untrained weights are saved",
            "ddp.module.state_dict().items()",
            "new_model(run.seed).state_dict().items()",
            ("the saved model scores the same alone",),
        ),
    ),
)


def test_ten_samples_on_four_ranks_count_as_ten(tmp_path):
    page = harness.definitions("ddp", tmp_path)
    images, labels = page.data.val_images[:10], page.data.val_labels[:10]
    page.data = Images(images, labels, images, labels, page.data.classes)
    model = page.new_model(0)
    counts = sum(page.count_correct(model, rank, 4) for rank in range(4))
    assert counts.tolist() == [page.count_correct(model, 0, 1)[0], 10]


@pytest.mark.parametrize("world_size", [2, 3])
def test_the_local_batches_make_up_the_global_batch(world_size, tmp_path):
    page = harness.definitions("ddp", tmp_path)
    # The 63rd batch is the first of the second epoch.
    whole, *parts = (
        next(islice(page.batches(rank, size), 62, None))[0]
        for rank, size in [(0, 1), *((rank, world_size) for rank in range(world_size))]
    )
    assert torch.equal(torch.stack(parts, dim=1).flatten(0, 1), whole)


@pytest.mark.full
def test_a_seed_gives_the_same_file_twice_and_it_loads_in_the_plain_model(tmp_path):
    for folder in "ab":
        harness.run("ddp", tmp_path / folder, "--steps", 2, "--seed", 7)
    first, second = (tmp_path / folder / "model.safetensors" for folder in "ab")
    assert first.read_bytes() == second.read_bytes()
    ConvNet().load_state_dict(load_file(first), strict=True)


@pytest.mark.full
def test_a_saved_wrapper_does_not_load_and_strict_false_hides_it(tmp_path):
    broken = Break("", "ddp.module.state_dict().items()", "ddp.state_dict().items()", ())
    with pytest.raises(RuntimeError, match=r'Unexpected key\(s\) in state_dict: "module\.'):
        harness.run("ddp", tmp_path, "--steps", 2, broken=broken)
    model = ConvNet()
    outcome = model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert outcome.missing_keys == list(model.state_dict())


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("seed", range(10))
def test_accuracy_holds_on_ten_seeds(seed, tmp_path):
    harness.run("ddp", tmp_path, "--seed", seed)
    assert harness.record(tmp_path)["metrics"]["val_accuracy"] >= 0.84

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import everyrank
from tests import harness
from tests.harness import Break, Lesson

ONE_BY_ONE, BUCKETS, DDP = (
    f"{name}: weights match one process" for name in ("one by one", "in buckets", "DDP")
)
UNUSED = "with unused parameters, both match one process"
LESSON = Lesson(
    world_sizes=(2, 1, 3, 4),
    quick=("--steps", "3"),
    breaks=(
        Break(
            "buckets are summed, not averaged",
            "parameters_to_vector(gradients) / dist.get_world_size()",
            "parameters_to_vector(gradients)",
            (BUCKETS, UNUSED),
        ),
        Break(
            "no first copy",
            "\n        dist.broadcast(tensor, src=0)",
            "\n        pass",
            (ONE_BY_ONE, BUCKETS),
        ),
        Break("no DDP", "DistributedDataParallel(model, bucket_cap_mb=1)", "model", (DDP,)),
        Break("no step", "sync()\n        optimizer.step()", "sync()", ("the weights moved",)),
        Break(
            "buckets in forward order",
            "reversed(list(model.parameters()))",
            "model.parameters()",
            ("all buckets but the last start before the last gradient",),
        ),
        Break(
            "a rank that skipped a layer ignores its average",
            "parameter.grad = average.view_as(parameter)",
            "parameter.grad = None if parameter.grad is None else average.view_as(parameter)",
            (UNUSED,),
        ),
        Break(
            "PowerSGD starts at its default step, 1,000",
            ", start_powerSGD_iter=2",
            "",
            ("each hook sends the predicted bytes",),
        ),
        Break(
            "the hook sums",
            "(gradients / dist.get_world_size()).to(",
            "gradients.to(",
            ("error with 16 bits",),
            (),
        ),
        Break(
            "every rank takes rank 0's rows",
            "[dist.get_rank()].to(",
            "[0].to(",
            (DDP, "error with PowerSGD 4"),
            (),
        ),
    ),
)


@pytest.fixture
def page(tmp_path):
    # A module would reach the ranks by its name, and a namespace goes by value.
    return SimpleNamespace(**vars(harness.definitions("ddp_internals", tmp_path)))


def test_buckets_hold_each_parameter_once_from_last_to_first(page):
    model = page.new_model(0)
    buckets = page.fill_buckets(model, 2**17)
    assert [id(p) for b in buckets for p in b] == [id(p) for p in model.parameters()][::-1]
    assert len(buckets) > 2
    for bucket in buckets[:-1]:
        assert sum(p.nbytes for p in bucket[:-1]) < 2**17 <= sum(p.nbytes for p in bucket)


def test_what_the_page_says_of_ddp(page):
    def observe():
        page.init_distributed()
        sizes, steps, error = [], [], ""

        def note(state, bucket):
            sizes.append(bucket.buffer().numel())
            return default_hooks.allreduce_hook(state, bucket)

        ddp = DistributedDataParallel(page.new_model(0), bucket_cap_mb=0.125)
        ddp.register_comm_hook(None, note)
        for batch in page.BATCHES[:2]:
            page.train(ddp, batch[None])
            steps.append(sizes.copy())
            sizes.clear()

        searched = page.new_model(0, page.Branching)
        page.with_find_unused(searched, page.BATCHES[:1])
        static = DistributedDataParallel(page.new_model(0, page.Branching), static_graph=True)
        page.train(static, page.BATCHES[:3])
        dist.set_debug_level(dist.DebugLevel.INFO)
        try:
            page.with_ddp(page.new_model(0, page.Branching), page.BATCHES[:2])
        except RuntimeError as problem:
            error = str(problem)
        return steps, searched.never.weight.grad, error

    (first, second), unused_gradient, error = page.run.launch(observe)[0]
    assert first != second and sum(first) == sum(second)  # the buckets were rebuilt
    assert unused_gradient is None
    assert "Expected to have finished reduction in the prior iteration" in error
    assert "never.weight" in error


@pytest.mark.full
@pytest.mark.parametrize(
    ("option", "kind"), [("static_graph", "Branching"), ("gradient_as_bucket_view", "Llama")]
)
def test_the_options_that_the_page_advises_match_one_process(option, kind, page):
    def new_model():
        return page.new_model(0, getattr(page, kind)).double()

    def train():
        page.init_distributed()
        return page.train(DistributedDataParallel(new_model(), **{option: True}), page.BATCHES)

    reference = page.train(new_model(), page.BATCHES)
    assert everyrank.max_difference(page.run.launch(train), [reference] * 2) < 1e-12


@pytest.mark.full
def test_a_step_under_no_sync_parts_the_ranks_for_good(page):
    def train():
        page.init_distributed()
        ddp = DistributedDataParallel(page.new_model(0).double())
        with ddp.no_sync():
            early = page.train(ddp, page.BATCHES[:1])
        return early, page.train(ddp, page.BATCHES[1:])

    early, late = (first - second for first, second in zip(*page.run.launch(train), strict=True))
    assert early.abs().max() > 1e-4
    torch.testing.assert_close(late, early, rtol=0, atol=1e-12)


def test_too_few_steps_for_powersgd_are_refused(tmp_path):
    with pytest.raises(everyrank.BadInput, match="3 or more"):
        harness.run("ddp_internals", tmp_path / "out", "--steps", 2)
    assert not (tmp_path / "out").exists()


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("seed", range(10))
def test_the_errors_of_compression_hold_on_ten_seeds(seed, tmp_path):
    page = harness.run("ddp_internals", tmp_path, "--seed", seed)
    assert page.errors["float32"] < page.errors["float16"] < page.errors["PowerSGD 4"]

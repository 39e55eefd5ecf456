import math
from dataclasses import replace
from itertools import chain

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tests import harness
from tests.harness import Break, Lesson

MATCH = "weights match one process"
SAMPLER, STREAM, WORKERS, TRAINING = (
    f"{where}: samples not seen exactly once"
    for where in ("sampler", "stream", "with workers", "training")
)
HELD_OUT = "held-out loss matches one process"
ONCE_A_STEP = "gradients are all-reduced once a step"
NO_SYNC = "        with ddp.no_sync() if i < len(micro_batches) else nullcontext():\n"
LOSS = "        loss = summed_loss(ddp, batch) * dist.get_world_size() / tokens\n"
FORWARD_OUTSIDE = Break(
    "the forward pass is outside no_sync", f"{NO_SYNC}    {LOSS}", LOSS + NO_SYNC, (ONCE_A_STEP,)
)
SAME_FILES = Break(
    "workers read the same files", "info = get_worker_info()", "info = None", (WORKERS, TRAINING)
)
BREAKS = (
    Break(
        "mean of means",
        "* dist.get_world_size() / tokens\n            loss",
        "/ max(1, count_tokens(batch)) / len(micro_batches)\n            loss",
        (MATCH,),
    ),
    Break(
        "the sampler's padding is kept",
        "list(sampler)[:without_repeats]",
        "list(sampler)",
        (SAMPLER, "held-out samples counted", HELD_OUT),
    ),
    Break("no set_epoch", "sampler.set_epoch(epoch)", "pass", ("each epoch has its own order",)),
    SAME_FILES,
    Break(
        "ranks read the same files",
        "FILES[reader::readers]",
        "FILES[worker::readers]",
        (STREAM, WORKERS),
    ),
    Break(
        "the epoch ends with the shortest rank",
        "    dist.all_reduce(tokens)\n    if tokens == 0:",
        "    least = tokens.clone()\n    dist.all_reduce(least, dist.ReduceOp.MIN)\n"
        "    dist.all_reduce(tokens)\n    if least == 0:",
        (TRAINING,),
    ),
    Break("no no_sync", NO_SYNC, "        with nullcontext():\n", (ONCE_A_STEP,)),
    FORWARD_OUTSIDE,
    Break(
        "zero_grad before the step",
        "        optimizer.step()\n        optimizer.zero_grad()\n",
        "        optimizer.zero_grad()\n        optimizer.step()\n",
        (MATCH, "the weights moved"),
    ),
    Break(
        "Join divides by the ranks that are left",
        "Join([ddp])",
        "Join([ddp], divide_by_initial_world_size=False)",
        ("with Join, weights match one process",),
    ),
    Break(
        "one seed for dropout",
        "run.seed + 1 + rank",
        "run.seed + 1",
        ("different dropout masks",),
    ),
    Break(
        "the rank's seed comes before the model",
        "    model = new_model()  # seeds with run.seed\n"
        "    torch.manual_seed(run.seed + 1 + rank)\n",
        "    torch.manual_seed(run.seed + 1 + rank)\n    model = Llama(LlamaConfig())\n",
        ("initial weights agree",),
    ),
    Break(
        "the statistics' gradients stay local",
        "return SumOverRanks.apply(gradient)",
        "return gradient",
        ("synced BatchNorm matches one process",),
    ),
)
LESSON = Lesson(
    world_sizes=(4, 1, 2, 3),
    breaks=tuple(replace(broken, flags=("--nproc", "2")) for broken in BREAKS),
)


def definitions(out, nproc):
    return harness.definitions("distributed_data", out, "--nproc", nproc)


@pytest.mark.parametrize("size", [3, 10])
def test_samples_on_four_ranks_count_once(size, tmp_path):
    page = definitions(tmp_path, 4)
    assert sum(len(DistributedSampler(range(10), 4, rank)) for rank in range(4)) == 12
    model, samples = page.new_model(), page.VAL[:size]
    loss, tokens, _ = page.totals(model, samples).tolist()
    assert (
        page.run.launch(page.evaluate, model, samples)
        == [[pytest.approx(loss / tokens, abs=1e-12), size]] * 4
    )


@pytest.mark.parametrize("nproc", [1, 2], ids=["micro-batches", "ranks"])
def test_one_token_of_loss_4_and_three_of_loss_0_make_1(nproc, tmp_path):
    page = definitions(tmp_path, nproc)
    # The inputs are the tokens' losses, times one weight: its gradient is then the mean loss.
    page.summed_loss = lambda model, batch: model(batch[:, 0].reshape(-1, 1).double()).sum()
    batches = [torch.tensor([[[4], [0]]]), torch.tensor([[[0, 0, 0], [0, 0, 0]]])]
    init_distributed, accumulate = page.init_distributed, page.accumulate

    def gradient():
        rank = init_distributed()
        ddp = DistributedDataParallel(nn.Linear(1, 1, bias=False).double())
        accumulate(ddp, batches[rank::nproc])
        dist.destroy_process_group()
        return ddp.module.weight.grad.item()

    assert page.run.launch(gradient) == [1.0] * nproc


def test_batch_norm_of_8_as_4_times_2_equals_one_process_only_when_synced(tmp_path):
    page = definitions(tmp_path, 4)
    features = torch.arange(8.0, dtype=torch.float64)[:, None]
    plain, synced = map(torch.cat, zip(*page.run.launch(page.normalise, features), strict=True))
    assert plain[:, 0].tolist() == pytest.approx([-1, 1] * 4, abs=1e-4)
    assert synced[:, 0].tolist() == pytest.approx(
        [(i - 3.5) / math.sqrt(5.25) for i in range(8)], abs=1e-4
    )


def test_ranks_with_12_1_and_0_samples_finish_and_use_every_sample(tmp_path):
    page = definitions(tmp_path, 3)
    page.FILES = torch.arange(13).split([8, 4, 1])  # two workers on each rank, and three files
    for method in (page.train_and_count, page.train_with_join):
        results = page.run.launch(method)
        assert [len(list(chain(*result[1]))) for result in results] == [12, 1, 0]
        assert sorted(n for result in results for n in chain(*result[1])) == list(range(13))
        torch.testing.assert_close(results[2][0], results[0][0], rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("broken", [FORWARD_OUTSIDE, SAME_FILES], ids=lambda broken: broken.name)
def test_two_mistakes_that_the_weights_do_not_reveal(broken, tmp_path):
    harness.run("distributed_data", tmp_path, "--nproc", 2, broken=broken)
    failed = harness.failed_checks(harness.record(tmp_path))
    assert broken.fails[0] in failed and MATCH not in failed


@pytest.mark.full
@pytest.mark.parametrize(("optimizer", "drifts"), [("SGD", False), ("Adam", True)])
def test_after_join_an_optimizer_with_state_parts_the_ranks(optimizer, drifts, tmp_path):
    def two_epochs():
        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
        ddp = DistributedDataParallel(nn.Linear(4, 1))
        update = getattr(torch.optim, optimizer)(ddp.parameters(), lr=0.1)

        def train(steps):
            for _ in range(steps):
                update.zero_grad()
                ddp(torch.randn(2, 4)).square().mean().backward()
                update.step()

        with Join([ddp]):
            train(1 + 3 * dist.get_rank())
        train(1)
        return ddp.module.weight.detach()

    first, second = definitions(tmp_path, 2).run.launch(two_epochs)
    assert torch.equal(first, second) != drifts


@pytest.mark.full
def test_workers_follow_their_ranks_seed_and_persistent_ones_miss_a_new_epoch(tmp_path):
    def load():
        class Draws(IterableDataset):
            epoch = 0

            def __iter__(self):
                yield self.epoch, torch.rand(()).item()

        def draw(seed, **options):
            torch.manual_seed(seed)
            return next(iter(DataLoader(Draws(), None, num_workers=1, **options)))[1]

        own = [draw(seed) for seed in (1, 2)]
        given = [draw(seed, generator=torch.Generator().manual_seed(0)) for seed in (1, 2)]
        loader, epochs = DataLoader(Draws(), None, num_workers=1, persistent_workers=True), []
        for epoch in (0, 1):
            loader.dataset.epoch = epoch
            epochs += [seen for seen, _ in loader]
        return len(set(own)), len(set(given)), epochs

    assert definitions(tmp_path, 1).run.launch(load) == [(2, 1, [0, 0])]

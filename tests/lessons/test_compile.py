import logging
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from everyrank import BadInput, max_difference
from tests import harness
from tests.harness import Break, Lesson
from tests.lessons.pages import on_ranks
from tests.lessons.test_snippets import snippets

WRAP, FEED = "each way to wrap matches one process", "each way to feed matches one process"
CUT = tuple(
    f"{order}: {what}"
    for order in ("compile, then DDP", "DDP, then compile")
    for what in ("graphs", "done at first all-reduce")
)
LESSON = Lesson(
    world_sizes=(2, 3, 4),
    quick=("--steps", "2"),
    breaks=(
        Break(
            "the padding counts in the loss",
            "missing, value=PADDING)",
            "missing)",
            (FEED,),
        ),
        Break(
            "the graph is never cut",
            "        self.graphs = 0\n",
            "        self.graphs = 0\n        torch._dynamo.config.optimize_ddp = False\n",
            CUT,
        ),
        Break(
            "the graph is always cut",
            "optimize_ddp = False",
            "optimize_ddp = True",
            ("one graph: done at first all-reduce",),
        ),
        Break(
            "the blocks are not compiled, and the root is not sharded",
            "        block.compile(backend=compiler, fullgraph=True)\n"
            "        fully_shard(block, mesh=mesh)\n    fully_shard(model, mesh=mesh)\n",
            "        fully_shard(block, mesh=mesh)\n",
            (WRAP, "FSDP's blocks share a graph"),
        ),
        Break(
            "a branch on a shape, which breaks no graph",
            "hidden.isnan().any()",
            "hidden.numel() == 0",
            ("graphs that the NaN check adds",),
        ),
        Break(
            "neither marked nor padded",
            "train_on_uneven_batches(feeding) for",
            "train_on_uneven_batches(FEEDINGS[0]) for",
            ("marked dynamic: stalled steps", "padded: stalled steps"),
        ),
        Break(
            "all ranks meet the long batch at once",
            "number == 2 * (rank + 1)",
            "number == 2",
            ("as they come: stalled steps",),
        ),
        Break("no learning rate", "lr=0.1", "lr=0.0", ("the weights moved",)),
    ),
)


@pytest.fixture
def on_its_ranks(tmp_path):
    """Calls ``work(page)`` on each rank. The page is the rank's own, so ``work`` can patch it."""
    page = partial(harness.definitions, "compile")
    return lambda work: on_ranks(page(tmp_path / "out"), lambda _: work(page(tmp_path / "unused")))


def train(page, model, rank=0, world_size=1):
    for batch in page.batches(2)[:, rank::world_size]:
        page.loss_of(model, batch[:, :-1], batch[:, 1:]).backward()
        page.step(model)
    return page.weights_of(model)


def test_one_step_is_refused(tmp_path):
    with pytest.raises(BadInput, match="--steps must be 2 or more"):
        harness.run("compile", tmp_path, "--steps", 1)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_the_short_version_compiles_and_trains_as_one_process_does(backend, on_its_ranks):
    def work(page):
        expected = train(page, page.Model())
        for code in snippets("compile"):
            compiler = page.CountingCompiler(backend)
            names = {"DistributedDataParallel": DistributedDataParallel, "fully_shard": fully_shard}
            names["model"] = page.Model()
            with mock.patch.object(torch, "compile", partial(torch.compile, backend=compiler)):
                exec(code, names)
            assert max_difference(train(page, names["model"], dist.get_rank(), 2), expected) < 1e-12
            assert compiler.graphs > 0
            assert "_orig_mod" not in str(list(names["model"].state_dict()))

    on_its_ranks(work)


@pytest.mark.full
def test_inductor_compiles_once_for_a_length_that_is_marked_dynamic(on_its_ranks):
    def work(page):
        expected, counting = page.train_on_uneven_batches("padded"), page.CountingCompiler
        page.CountingCompiler = lambda _: counting("inductor")
        found = page.train_on_uneven_batches("marked dynamic")
        assert found["compiled at"] == [0]
        assert max_difference(found["weights"], expected["weights"]) < 1e-12

    on_its_ranks(work)


@pytest.mark.full
def test_the_errors_under_what_goes_wrong(on_its_ranks):
    def work(page):
        def refused(text, model, example):
            torch.compiler.reset()
            with pytest.raises(Exception, match=text.replace("…", ".*")):
                model(example)
            assert f"``{text}``" in harness.source("compile")

        whole = partial(torch.compile, backend="eager", fullgraph=True)
        tokens = page.batches(1)[0]
        refused("Data-dependent branching", whole(page.CheckedBlock()), torch.ones(2, page.WIDTH))
        text = "Dynamo does not know how to trace method … of class `Logger`"
        refused(text, whole(DistributedDataParallel(page.Model())), tokens)
        small = DistributedDataParallel(whole(page.Model()), bucket_cap_mb=0.5)
        refused("First bucket should be smaller/equal to other buckets", small, tokens)
        DistributedDataParallel(whole(page.Model()))(tokens).sum().backward()

        state = whole(page.Model()).state_dict()
        with pytest.raises(RuntimeError, match=r'Unexpected key\(s\) in state_dict: "_orig_mod\.'):
            page.Model().load_state_dict(state)
        page.Model().load_state_dict({k.replace("_orig_mod.", ""): v for k, v in state.items()})

    on_its_ranks(work)


@pytest.mark.full
def test_the_answers(on_its_ranks):
    def work(page):
        compiler, model = page.CountingCompiler("eager"), page.Model()
        model.compile(backend=compiler)
        train(page, DistributedDataParallel(model))
        assert compiler.graphs == 2

        compiler, model, warnings = page.CountingCompiler("eager"), page.Model(), []
        logging.getLogger("torch._dynamo.convert_frame").addFilter(warnings.append)
        model.compile(backend=compiler, dynamic=False)
        for length in range(2, 14):
            assert model(torch.zeros(1, length, dtype=torch.long)).shape[1] == length
        assert compiler.graphs == 8
        assert any("hit config.recompile_limit" in line.getMessage() for line in warnings)

    on_its_ranks(work)

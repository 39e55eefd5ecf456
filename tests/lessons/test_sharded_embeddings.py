import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F

from everyrank import max_difference
from tests import harness
from tests.harness import Break, Lesson

NAME = "sharded_embeddings"
TABLE, DENSE = "the table matches one process", "the dense layers match one process"
ACCURACY = "held-out accuracy above the majority class"
LESSON = Lesson(
    world_sizes=(2, 1, 3, 4),
    quick=("--steps", "2"),
    breaks=(
        Break("gradients summed", " / dist.get_world_size())\n\n    def", ")\n\n    def", (TABLE,)),
        Break(
            "a plain collective cuts the graph",
            "SendRows.apply(local_rows, ids_received, ids_sent)  #",
            'exchange(local_rows, ids_received, ids_sent, "rows")  #',
            (TABLE, "the table moved", ACCURACY),
            (),
        ),
        Break("no DDP", "DistributedDataParallel(dense)", "dense", (DENSE,)),
        Break("padding in the mean", "(words != 0)", "(words >= 0)", (TABLE,)),
        Break(
            "each rank allocates the whole table",
            "torch.zeros(ROWS,",
            "torch.zeros(data.vocabulary,",
            ("rows on each rank",),
        ),
        Break(
            "repeated words fetched again",
            "ids, positions = words.unique(return_inverse=True)",
            "ids, order = words.flatten().sort(); positions = order.argsort().view_as(words)",
            ("bytes sent match the prediction",),
        ),
        Break(
            "the shards are saved as plain tensors",
            "DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=(EMBEDDING_DIM, 1))",
            "rows",
            ("a checkpoint gives each rank its own rows",),
        ),
    ),
)


@pytest.mark.full
def test_reaches_the_same_weights_as_the_rpc_lesson(tmp_path):
    rpc = harness.definitions("rpc_ddp_tutorial", tmp_path / "rpc", "--nproc", 5)
    page = harness.definitions(NAME, tmp_path / "sharded", "--nproc", 2)
    (served,), _ = rpc.run.launch(rpc.job, [(20, torch.float64)])[-1]
    sharded = page.run.launch(page.train, 20, torch.float64)
    assert served["table"].abs().max() > 0.1
    assert max_difference(page.whole_table(sharded), served["table"]) < 1e-10
    assert max_difference(sharded[-1]["dense"], served["trainers"][0]["dense"]) < 1e-10


def test_an_owner_that_nobody_asks_and_a_rank_with_no_lines(tmp_path):
    page = harness.definitions(NAME, tmp_path, "--nproc", 3)
    rows, width = page.ROWS, page.EMBEDDING_DIM
    # Nothing belongs to rank 2, rank 1 has no lines, and both readers want row 5.
    parts = [
        torch.tensor([[5, 5, rows]]),
        torch.zeros(0, 3, dtype=torch.long),
        torch.tensor([[rows - 1, 5, 0]]),
    ]
    whole = torch.arange(3 * rows * width, dtype=torch.float64).view(-1, width)
    new_table, timeout = page.ShardedTable, page.run.timeout

    def look_up():
        dist.init_process_group("gloo", timeout=timeout)
        table = new_table(torch.float64, torch.device("cpu"))
        table.shard.data.copy_(whole.chunk(3)[dist.get_rank()])
        vectors = table(parts[dist.get_rank()])
        vectors.sum().backward()
        dist.destroy_process_group()
        return vectors.detach(), table.shard.grad.to_dense()

    vectors, gradients = map(torch.cat, zip(*page.run.launch(look_up), strict=True))
    assert max_difference(vectors, F.embedding_bag(torch.cat(parts), whole, padding_idx=0)) < 1e-9
    expected = torch.zeros_like(whole)
    expected[5], expected[rows - 1], expected[rows] = 2 / 3 + 1 / 2, 1 / 2, 1 / 3
    assert max_difference(gradients, expected / 3) < 1e-15


@pytest.mark.full
def test_a_table_saved_on_three_ranks_loads_on_two(tmp_path):
    three = harness.definitions(NAME, tmp_path / "three", "--nproc", 3)
    two = harness.definitions(NAME, tmp_path / "two", "--nproc", 2)
    assert three.data.vocabulary % 3, "the last shard must have spare rows"
    whole = torch.rand(3 * three.ROWS, three.EMBEDDING_DIM, dtype=torch.float64)
    three.run.launch(three.save_and_load, whole.chunk(3), tmp_path)
    start, new_table, state_of = two.init_distributed, two.ShardedTable, two.checkpoint_state

    def load():
        start()
        table = new_table(torch.float64, torch.device("cpu"))
        dcp.load(state_of(table), checkpoint_id=tmp_path / "DTensor")
        dist.destroy_process_group()
        return {"shard": table.shard.detach()}

    assert torch.equal(two.whole_table(two.run.launch(load)), whole[: two.data.vocabulary])


@pytest.mark.full
def test_a_few_lines_of_your_own_and_one_step(tmp_path):
    for name, line in [("cats", "the cat purrs"), ("dogs", "a dog barks loudly")]:
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(4):
            (tmp_path / "data" / name / f"{number}.txt").write_text(f"{line} {number}\n")
    harness.run(NAME, tmp_path / "out", "--data", tmp_path / "data", "--steps", 1, "--nproc", 4)
    assert ACCURACY not in [check["name"] for check in harness.record(tmp_path / "out")["checks"]]


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("seed", range(10))
def test_accuracy_holds_on_ten_seeds(seed, tmp_path):
    harness.run(NAME, tmp_path, "--seed", seed)
    metrics = harness.record(tmp_path)["metrics"]
    assert metrics["val_accuracy"] >= metrics["val_majority"] + 0.15

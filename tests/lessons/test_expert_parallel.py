from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import everyrank
from tests import harness
from tests.harness import Break, Lesson

MATCH, WORST_CASE = "weights match one process", "weights still match one process"
BALANCED = "share of the imbalance that the balancing loss leaves"
LESSON = Lesson(
    world_sizes=(4, 1, 2, 3),
    quick=("--steps", "1"),
    breaks=(
        Break(
            "experts' gradients not divided",
            "for grad in grads.values():",
            "for grad in replicated:",
            (MATCH, WORST_CASE),
        ),
        Break(
            "experts averaged as if copies",
            ' if ".experts." not in name]',
            "]",
            (MATCH, WORST_CASE),
        ),
        Break("shares of local tokens", "        dist.all_reduce(counts)\n", "", (MATCH,)),
        Break("sorted twice", "rows[order.argsort()]", "rows[order]", (MATCH, WORST_CASE)),
        Break(
            "all experts kept",
            "    keep_own_experts(moe_layers)\n",
            "",
            ("experts on a rank, in each layer",),
        ),
        Break(
            "closed experts score 0",
            "masked_fill(closed, -torch.inf)",
            "masked_fill(closed, 0)",
            ("experts that got no token",),
        ),
        Break("no step", "        optimizer.step()\n", "", ("the weights moved",)),
        Break(
            "balancing loss detached",
            "sum(moe.aux_loss for",
            "sum(moe.aux_loss.detach() for",
            (BALANCED,),
            (),
        ),
    ),
)


def test_the_balancing_loss_is_1_when_even_and_12_when_two_experts_get_all(tmp_path):
    page = harness.definitions("expert_parallel", tmp_path)
    for open_experts, expected in ((24, 1), (2, 12)):
        moe = page.MoE(open_experts)
        torch.nn.init.zeros_(moe.router.weight)
        moe(torch.randn(2, 5, page.CONFIG.width))
        assert moe.aux_loss.item() == pytest.approx(expected)


def test_a_rank_with_no_token_gets_zero_gradients_and_no_token_is_lost(tmp_path):
    page = harness.definitions("expert_parallel", tmp_path, "--nproc", 2)
    new, keep, split, width = page.new_model, page.keep_own_experts, page.ExpertParallelMoE, 64

    def work():
        dist.init_process_group("gloo")
        _, (moe, _) = new(split, 2)
        keep([moe])
        x = torch.randn(1, 3 + dist.get_rank(), width, requires_grad=True)
        moe(x).sum().backward()
        dist.destroy_process_group()
        moved = [bool(expert.down_proj.weight.grad.any()) for expert in moe.experts.values()]
        return moe.load.tolist(), moved, bool(x.grad.any(-1).all())

    first, second = page.run.launch(work)
    assert first == ([7, 7] + [0] * 10, [True, True] + [False] * 10, True)
    assert second == ([0] * 12, [False] * 12, True)


@pytest.mark.full
def test_a_rank_that_cuts_its_graph_when_it_has_no_token_stops_the_run(tmp_path):
    old = "    expert_ids = torch.arange("
    new = "    if not len(rows):\n        return torch.empty_like(rows)\n" + old
    flags = "--nproc", 2, "--timeout", 5
    with pytest.raises(everyrank.RankFailure, match="Timed out waiting"):
        harness.run("expert_parallel", tmp_path, *flags, broken=Break("", old, new, ()))


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("seed", range(10))
def test_balancing_holds_on_ten_seeds(seed, tmp_path):
    harness.run("expert_parallel", tmp_path, "--seed", seed)
    assert BALANCED in [check["name"] for check in harness.record(tmp_path)["checks"]]


@pytest.mark.full
def test_two_groups_of_experts_get_the_gradients_and_the_norm_of_one_process(tmp_path):
    page = harness.definitions("expert_parallel", tmp_path, "--nproc", 6)
    new_model, keep, kind = page.new_model, page.keep_own_experts, page.ExpertParallelMoE
    loss_of, average_gradients, experts = page.loss_of, page.average_gradients, page.EXPERTS
    batch = page.data.batches(1, 12, page.LENGTH, 0)[0]

    def work():
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2, 3), mesh_dim_names=("copies", "ep"))
        group, copies = mesh["ep"].get_group(), mesh["copies"].get_group()
        # The page's layer, with its all-to-alls inside a group, and its counts from all ranks.
        keep.__globals__["dist"] = SimpleNamespace(
            get_rank=group.rank,
            get_world_size=group.size,
            all_to_all_single=partial(dist.all_to_all_single, group=group),
            all_reduce=dist.all_reduce,
        )
        model, moe_layers = new_model(kind, experts)
        keep(moe_layers)
        loss_of(model.double(), moe_layers, batch[dist.get_rank() :: 6], 0.03).backward()
        keep.__globals__["dist"] = dist

        grads = {name: weight.grad for name, weight in model.named_parameters()}
        own = [name for name in grads if ".experts." in name]
        averaged = {name: grads[name].clone() for name in own}
        for name in own:
            dist.all_reduce(averaged[name], dist.ReduceOp.AVG, copies)  # as DDP and FSDP do
            dist.all_reduce(grads[name], group=copies)
        average_gradients(model)

        squares = sum(grads[name].square().sum() for name in own)
        dist.all_reduce(squares, group=group)
        squares += sum(grads[name].square().sum() for name in grads if name not in own)
        dist.destroy_process_group()
        return grads, averaged, squares.sqrt()

    model, moe_layers = new_model(page.MoE, experts)
    loss_of(model.double(), moe_layers, batch, 0.03).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    true_norm = torch.nn.utils.get_total_norm(expected.values())
    for grads, averaged, norm in page.run.launch(work):
        assert everyrank.max_difference(grads, {name: expected[name] for name in grads}) < 1e-12
        three_times = {name: 3 * expected[name] for name in averaged}
        assert everyrank.max_difference(averaged, three_times) < 1e-12
        assert max(grad.abs().max() for grad in averaged.values()) > 1e-4
        assert everyrank.max_difference(norm, true_norm) < 1e-12

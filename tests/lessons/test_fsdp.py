import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard
from torch.nn.utils import clip_grad_norm_

from tests import harness
from tests.harness import Break, Lesson

LESSON = Lesson(
    world_sizes=(4, 1, 2, 3),
    quick=("--steps", "2"),
    breaks=(
        Break(
            "clipping by the local shard's norm",
            "        dist.all_reduce(square)\n",
            "        pass\n",
            ("by hand: weights match one process", "by hand: norms match one process"),
            ("--nproc", "2", "--steps", "1"),
        ),
        *(
            Break(name, old, new, fails, ("--nproc", "2", "--steps", "1"))
            for name, old, new, fails in [
                (
                    "gradients summed, not averaged",
                    "padding) / world_size",
                    "padding)",
                    ("by hand: norms match one process",),
                ),
                (
                    "a slice keeps the whole gradient alive",
                    " if stage == 1 else torch.empty_like(shard)",
                    "",
                    ("by hand: bytes off the formula",),
                ),
                (
                    "every rank draws the same shard",
                    "parameter.copy_(distribute_tensor(drawn, mesh, placements, "
                    "src_data_rank=None))",
                    "parameter.to_local().copy_(drawn[: len(parameter.to_local())])",
                    (
                        "FSDP: weights match one process",
                        "FSDP: norms match one process",
                        "bfloat16: relative error of a step",
                    ),
                ),
                (
                    "the buffers are not copied back",
                    "model.get_buffer(name).copy_(buffer)",
                    "pass",
                    ("FSDP: weights match one process",),
                ),
                (
                    "the mesh's dimensions swapped",
                    "(dp_replicate, world_size // dp_replicate)",
                    "(world_size // dp_replicate, dp_replicate)",
                    ("FSDP: bytes off the formula",),
                ),
                (
                    "only the root is a unit",
                    "fully_shard(block, mesh=mesh, **options)",
                    "pass",
                    ("only the root stays gathered",),
                ),
                (
                    "options given to the root only",
                    "fully_shard(block, mesh=mesh, **options)",
                    "fully_shard(block, mesh=mesh, "
                    "mp_policy=options.get('mp_policy', MixedPrecisionPolicy()))",
                    ("no reshard: all stays gathered",),
                ),
                (
                    "the checkpointed forward is never used",
                    "block.forward = partial(",
                    "partial(",
                    ("recompute: share of activations kept",),
                ),
                (
                    "no precision policy",
                    ", mp_policy=bfloat16)",
                    ")",
                    ("bfloat16: bytes of a gathered weight",),
                ),
                (
                    "no learning rate",
                    "lr=0.2",
                    "lr=0.0",
                    ("the weights moved",),
                ),
                (
                    "a limit that never clips",
                    "96, 8, 0.25",
                    "96, 8, 1000.0",
                    ("clipping had work to do",),
                ),
            ]
        ),
    ),
)


def test_shards_with_norms_3_and_4_are_clipped_by_5(tmp_path):
    page = harness.definitions("fsdp", tmp_path, "--nproc", 2)
    init_distributed, clip, limit = page.init_distributed, page.clip, page.MAX_NORM

    def clip_each_way():
        init_distributed()
        mesh, shard = init_device_mesh("cpu", (2,)), torch.tensor([3.0 + dist.get_rank()])
        by_hand = shard.clone()
        found = [(clip(by_hand, sharded=True).item(), by_hand.item())]
        for foreach in (False, True):  # the defaults on CPUs and on GPUs
            weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(1), mesh, [Shard(0)]))
            weight.grad = DTensor.from_local(shard.clone(), mesh, [Shard(0)])
            norm = clip_grad_norm_([weight], limit, foreach=foreach)
            found.append((norm.full_tensor().item(), weight.grad.to_local().item()))
        dist.destroy_process_group()
        return found

    for norm, found in zip((3, 4), page.run.launch(clip_each_way), strict=True):
        assert found == [pytest.approx((5, norm * limit / 5))] * 3


def test_the_formula_gives_the_figures_of_the_zero_paper(tmp_path):
    formula = harness.definitions("fsdp", tmp_path).formula
    gigabytes = [round(sum(formula(stage, 7.5e9, 64, (2, 2, 12))) / 1e9, 1) for stage in range(4)]
    assert gigabytes == [120, 31.4, 16.6, 1.9]


@pytest.mark.full
def test_the_mistakes_under_what_goes_wrong_do_what_the_page_says(tmp_path):
    page = harness.definitions("fsdp", tmp_path, "--nproc", 2)
    names = (
        "init_distributed",
        "sharded_model",
        "new_model",
        "new_optimizer",
        "batches",
        "loss_of",
    )
    init_distributed, sharded_model, new_model, new_optimizer, batches, loss_of = map(
        vars(page).get, names
    )
    fully_shard = page.fully_shard

    def mistakes():
        init_distributed()
        mesh, batch = init_device_mesh("cpu", (2,)), batches(1)[0]
        with pytest.raises(RuntimeError, match=r"got mixed torch\.Tensor and DTensor"):
            sharded_model(mesh).forward(batch[:, :-1])
        with pytest.raises(RuntimeError, match="should be materialized from meta device before"):
            fully_shard(new_model().to("meta"), mesh=mesh)(batch)
        by_method = sharded_model(mesh)
        by_method.generate = by_method.forward
        register_fsdp_forward_method(by_method, "generate")
        assert torch.equal(by_method.generate(batch[:, :-1]), new_model()(batch[:, :-1]))
        model = new_model()
        too_early = new_optimizer(model.parameters())
        before = loss_of(fully_shard(model, mesh=mesh), batch)
        before.backward()
        too_early.step()
        assert loss_of(model, batch) == before
        dist.destroy_process_group()

    page.run.launch(mistakes)

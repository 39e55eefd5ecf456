"""The order of the data, the schedule and the optimizers."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import everyrank
from everyrank import training
from tests import harness


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(count=st.integers(1, 20_000), seed=st.integers(0, 2**32 - 1), epoch=st.integers(0, 10**6))
def test_an_epoch_has_every_sample_once(count, seed, epoch):
    order = training.shuffled(count, seed, epoch * count, (epoch + 1) * count)
    assert np.array_equal(np.sort(order), np.arange(count))


def test_the_order_differs_by_epoch_and_seed_and_mixes_sorted_classes():
    count = 10_000
    first, second = training.shuffled(count, 0, 0, 2 * count).reshape(2, count)
    other = training.shuffled(count, 1, 0, count)
    for a, b in [
        (first, second),
        (first, other),
        (first[1:], first[:-1]),
        (first, np.arange(count)),
    ]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.05
    assert training.shuffled(2**40, 0, 8190, 8195).max() > 2**32


def test_the_schedule():
    config = Namespace(lr=4.0, warmup=2, decay=0.5, steps=8)
    rates = [training.learning_rate(config, step) for step in range(1, 9)]
    assert rates == [2, 4, 4, 4, 4, 3, 2, 1]


def test_muon_gives_a_sharded_stack_of_experts_the_step_of_a_whole_one(tmp_path):
    def difference():
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        mesh, gradient = init_device_mesh("cpu", (2,)), torch.randn(4, 6, 8)
        whole = torch.nn.Parameter(torch.zeros_like(gradient))
        sharded = torch.nn.Parameter(distribute_tensor(whole.detach().clone(), mesh, [Shard(0)]))
        whole.grad, sharded.grad = gradient, distribute_tensor(gradient, mesh, [Shard(0)])
        group = {"params": [whole, sharded], "muon": True, "weight_decay": 0}
        training.Muon([group], lr=0.1, momentum=0.9).step()
        return ((sharded.full_tensor() - whole).norm() / whole.norm()).item()

    run = everyrank.start("test", argv=["--device", "cpu", "--out", str(tmp_path)])
    assert max(run.launch(difference)) < 1e-6


@pytest.mark.parametrize("matrix", [(16, 8), (8, 64)])
def test_muon_agrees_with_pytorchs_own_optimizers(matrix):
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.zeros(shape)) for shape in [matrix, (8,)]]
    theirs = [torch.nn.Parameter(p.detach().clone()) for p in ours]
    groups = [{"params": [p], "muon": p.dim() > 1, "weight_decay": 0.1} for p in ours]
    optimizers = [
        training.Muon(groups, lr=0.1, momentum=0.9),
        torch.optim.Muon(theirs[:1], 0.1, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], 0.1, (0.9, 0.95), weight_decay=0.1),
    ]
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours[0] - theirs[0]).norm() < 0.05 * theirs[0].norm()  # theirs computes in bf16
    assert torch.allclose(ours[1], theirs[1], atol=1e-6)


class TableWithLoss(torch.nn.Embedding):
    """The language model's step takes a model that returns its summed loss."""

    def forward(self, tokens, targets=None, _=None):
        logits = super().forward(tokens)
        if targets is None:
            return logits
        return torch.nn.functional.cross_entropy(logits[0], targets[0], reduction="sum")


@pytest.mark.parametrize("name", ["language_model", "image_classifier"])
def test_gradients_are_unscaled_before_they_are_clipped(name):
    trainer, tokens = harness.sibling(name, "main"), torch.tensor([[0, 1, 2]])
    config = replace(trainer.settings.DEMO, lr=1.0, warmup=0, clip=0.1)

    def step(scaler):
        model = TableWithLoss.from_pretrained(torch.zeros(3, 3), freeze=False)
        batch = tokens if name == "language_model" else (tokens[0, :2], tokens[0, 1:])
        optimizer = torch.optim.SGD(model.parameters())
        _, norm = trainer.train_step(config, 1, model, optimizer, scaler, batch)
        assert model.weight.grad is None
        return float(norm), float(model.weight.detach().norm())

    assert step(torch.amp.GradScaler("cpu")) == pytest.approx((3**-0.5, 0.1), rel=1e-4)


@pytest.mark.parametrize("unscale", [True, False])
def test_muon_skips_a_step_that_overflowed_and_no_other(unscale):
    def train(gradient_sizes, scaler):
        torch.manual_seed(0)
        parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in [(4, 6), (6,)]]
        groups = [{"params": [p], "muon": p.dim() > 1, "weight_decay": 0.1} for p in parameters]
        optimizer = training.Muon(groups, lr=0.1, momentum=0.9)
        for size in gradient_sizes:
            scaler.scale(size * sum(p.square().sum() for p in parameters)).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return parameters, [optimizer.state[p] for p in parameters]

    scaled = train([1, torch.inf, 2], torch.amp.GradScaler("cpu"))
    plain = train([1, 2], torch.amp.GradScaler(enabled=False))
    torch.testing.assert_close(scaled, plain, rtol=0, atol=0)

"""The short versions that a reader can paste as they stand, run on two ranks."""

import contextlib
import math
import os
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from everyrank import max_difference
from tests import harness

PADDING = -100


def snippets(name):
    """The code blocks of the short version. A diff is given as it stands after the change."""
    blocks = re.findall(
        r"code-block:: (python|diff)\n\n((?: {3}.*\n|\n)+)", harness.source(name).split('"""')[1]
    )
    found = []
    for language, block in blocks:
        lines = [line[3:] for line in block.splitlines()]
        if language == "diff":
            lines = [line[1:] for line in lines if not line.startswith("-")]
        found.append("\n".join(lines))
    return found


def new_model(seed=0):
    """Its first bias is frozen, as parts of many real models are."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)).double()
    model[0].bias.requires_grad_(False)
    return model


def samples(*shape):
    return torch.randn(*shape, 4, generator=torch.Generator().manual_seed(0)).double()


def loss_of(model, batch):
    return (model(batch) - 1).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def weights(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def one_process(batches, loss_of=loss_of):
    model = new_model()
    for batch in batches:
        model.zero_grad()
        loss_of(model, batch).backward()
        sgd(model).step()
    return weights(model)


def run(code, **names):
    """``names`` are what the reader's own script has already."""
    exec(code, names)
    return names


def test_numerics_skips_the_nan_and_the_spike_under_ddp_and_fsdp(on_two_ranks):
    (code,), batches = snippets("numerics"), samples(12, 2, 64)
    batches[2, 1, 0] = math.nan
    batches[8, 1] *= 100

    def train(rank):
        sharded = fully_shard(new_model(), mesh=init_device_mesh("cpu", (2,)))
        models = [DistributedDataParallel(new_model()), sharded]
        for model in models:
            run(code, model=model, optimizer=sgd(model), loader=batches[:, rank], loss_of=loss_of)
        return [weights(model) for model in models]

    expected = one_process([batch for step, batch in enumerate(batches) if step not in (2, 8)])
    assert max_difference(on_two_ranks(train), [[expected] * 2] * 2) < 1e-12


@pytest.mark.parametrize("k", [1, 2], ids=["kept", "grown"])
def test_batch_size_trains_as_one_process_does_on_whole_batches(k, on_two_ranks):
    (loop, grow), data = snippets("batch_size"), samples(192)

    def train(rank):
        model = DistributedDataParallel(new_model())
        names = {"model": model, "loader": data.split(4)[rank::2], "loss_of": loss_of, "k": k}
        names |= {"effective_batch": 16, "micro_batch": 4, "world_size": 2, "examples": len(data)}
        names |= {"torch": torch, "LambdaLR": LambdaLR, "lr": 0.01}
        schedule = "def warm_up_then_decay(step): return 1 - step / steps"
        run("\n".join([schedule, grow, loop]), **names)
        return weights(model)

    model, batches = new_model(), data.split(16 * k)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.01 * k * (1 - step / len(batches))
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    assert max_difference(on_two_ranks(train), [weights(model)] * 2) < 1e-12


@pytest.mark.parametrize("world_size", [3, 16])
def test_batch_size_refuses_ranks_that_cannot_keep_the_batch(world_size):
    with pytest.raises(AssertionError, match="must divide"):
        run(snippets("batch_size")[0], effective_batch=64, micro_batch=8, world_size=world_size)


def test_ddp_internals_averages_all_but_a_frozen_parameter(on_two_ranks):
    code, batches = snippets("ddp_internals")[0], samples(3, 2, 8)

    def train(rank):
        model, loader = new_model(seed=rank), batches[:, rank]
        run(code, dist=dist, model=model, optimizer=sgd(model), loader=loader, loss_of=loss_of)
        return weights(model)

    assert max_difference(on_two_ranks(train), [one_process(batches)] * 2) < 1e-12


@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=pytest.mark.full)])
def test_out_of_memory_has_three_remedies_for_a_batch_that_does_not_divide(offload, on_two_ranks):
    (accumulate, recompute, shard), batch = snippets("out_of_memory"), samples(2, 5)
    if offload:  # pinned memory needs a GPU
        policy = "offload_policy=CPUOffloadPolicy(pin_memory=False)"
        shard = re.sub(r"fully_shard\((\w+)\)", rf"fully_shard(\1, {policy})", shard)

    def train(rank):
        model, calls = new_model(), []
        vars(model)["layers"] = list(model)
        forward = model[1].forward
        model[1].forward = lambda x: calls.append(len(x)) or forward(x)
        run(f"{recompute}\n{shard}", model=model)
        run(accumulate, model=model, optimizer=sgd(model), batch=batch[rank], loss_of=loss_of)
        assert calls == [2, 2, 1, 1, 1, 1, 1, 1]  # each micro-batch, twice
        assert model[0].weight.to_local().shape == (2, 4)
        return weights(model)

    assert max_difference(on_two_ranks(train), [one_process([batch])] * 2) < 1e-12


def padded_batches(count):
    """Each has another number of tokens."""
    targets = torch.arange(count * 8).view(count, 8) % 3
    for i in range(count):
        targets[i, :i] = PADDING
    return [
        SimpleNamespace(inputs=x, targets=y)
        for x, y in zip(samples(count, 8), targets, strict=True)
    ]


def mean_over_tokens(model, batches):
    inputs = torch.cat([batch.inputs for batch in batches])
    return F.cross_entropy(model(inputs), torch.cat([batch.targets for batch in batches]))


@pytest.mark.full
def test_distributed_data_weighs_every_token_equally(on_two_ranks):
    (code,), batches = snippets("distributed_data"), padded_batches(4)

    def train(rank):
        ddp = DistributedDataParallel(new_model())
        run(
            code,
            torch=torch,
            dist=dist,
            nullcontext=contextlib.nullcontext,
            run=SimpleNamespace(device="cpu"),
            ddp=ddp,
            optimizer=sgd(ddp),
            micro_batches=batches[rank::2],
            count_tokens=lambda batch: int((batch.targets != PADDING).sum()),
            summed_loss=lambda model, b: F.cross_entropy(
                model(b.inputs), b.targets, reduction="sum"
            ),
        )
        return weights(ddp)

    expected = one_process([batches], mean_over_tokens)
    assert max_difference(on_two_ranks(train), [expected] * 2) < 1e-12


@pytest.mark.full
def test_silent_bugs_has_its_three_fixes(on_two_ranks):
    (code,), batches = snippets("silent_bugs"), padded_batches(4)

    def train(rank):
        model, epochs = new_model(), []
        run(
            code,
            torch=torch,
            dist=dist,
            F=F,
            DistributedDataParallel=DistributedDataParallel,
            PADDING=PADDING,
            run=SimpleNamespace(seed=0),
            model=model,
            optimizer=sgd(model),
            epochs=2,
            sampler=SimpleNamespace(set_epoch=epochs.append),
            loader=batches[rank::2],
        )
        return weights(model), epochs, torch.rand(()).item()

    trained, epochs, draws = zip(*on_two_ranks(train), strict=True)
    expected = one_process([batches[:2], batches[2:]] * 2, mean_over_tokens)
    assert max_difference(trained, [expected] * 2) < 1e-12
    assert epochs == ([0, 1], [0, 1]) and draws[0] != draws[1]


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("framework", ["Accelerate", "Trainer", "Lightning"])
def test_frameworks_each_take_the_step_of_one_process(framework, on_two_ranks, tmp_path):
    code = re.search(rf"# {framework}:.*\n([^#]*)", snippets("frameworks")[0])[1]
    code, batch = code.replace("TrainingArguments(...)", "arguments"), samples(8)

    def train(rank):
        import accelerate
        import lightning
        import transformers

        os.chdir(tmp_path)  # Lightning writes logs there
        os.environ["TORCHELASTIC_RUN_ID"] = "test"  # as under torchrun, so Lightning starts no rank
        os.environ["GROUP_RANK"] = "0"
        model = new_model()

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model

            def forward(self, x):
                return {"loss": loss_of(self.model, x)}

            def training_step(self, x):
                self.trainer.should_stop = True
                return loss_of(self.model, x)

            def configure_optimizers(self):
                return sgd(self)

        if framework == "Accelerate":
            prepare, backward = code.splitlines()
            loop = f"{prepare}\nloss = loss_of(model, *loader)\n{backward}\noptimizer.step()"
            names = {"model": model, "optimizer": sgd(model), "loader": DataLoader(batch, 4)}
            run(loop, accelerator=accelerate.Accelerator(cpu=True), loss_of=loss_of, **names)
        elif framework == "Trainer":
            arguments = transformers.TrainingArguments(
                use_cpu=True,
                max_steps=1,
                per_device_train_batch_size=4,
                optim="sgd",
                learning_rate=0.01,
                max_grad_norm=0,
                save_strategy="no",
                report_to="none",
            )
            names = {"model": Module(), "dataset": [{"x": x} for x in batch]}
            run(code, Trainer=transformers.Trainer, arguments=arguments, **names)
        else:
            run(code, lightning=lightning, module=Module(), loader=DataLoader(batch, 4))
        return weights(model)

    assert max_difference(on_two_ranks(train), [one_process([batch])] * 2) < 1e-12

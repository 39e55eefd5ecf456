"""What the caller meets: a plain script, errors, hangs and refusals."""

import os
import re
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

from everyrank import BadInput, RankFailure, catalog
from everyrank.tools.verify import VerificationFailed, verify
from tests import processes
from tests.verify.samples import (
    Net,
    adam,
    cases,
    entropy,
    fsdp,
    full,
    judged,
    mesh,
    rows,
    stepping,
)


def test_a_wrong_result_raises_and_the_caller_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Net()
    loader = DataLoader(TensorDataset(*rows(size=80)[0]), 8, shuffle=True)
    weights, state, env = model.up.weight.clone(), torch.get_rng_state(), dict(os.environ)
    with pytest.raises(VerificationFailed, match=r"^WRONG: .* in step 1") as caught:
        verify(model, entropy, loader, DDP, step=stepping(scale=0.5))
    assert not caught.value.report
    assert len(caught.value.report.differences) == 4
    assert model.up.weight.dtype == torch.get_default_dtype() == torch.float32
    assert torch.equal(model.up.weight, weights)
    assert torch.equal(torch.get_rng_state(), state)
    assert (list(tmp_path.iterdir()), dict(os.environ), dist.is_initialized()) == ([], env, False)


def script():
    guide = (catalog.ROOT / "guides/api.md").read_text(encoding="utf-8")
    return re.search(r"(?s)## Verifying your own model.*?```python\n(.*?)```", guide)[1]


@full
@pytest.mark.parametrize("arguments", [["check.py"], ["-B", "-c", "import check"]])
def test_the_script_in_the_guide_needs_no_guard_and_leaves_no_file(arguments, tmp_path):
    (tmp_path / "check.py").write_text('print("top level")\n' + script())
    status, output = processes.python(*arguments, cwd=tmp_path)
    assert status == 0, output
    assert [line[:9] for line in output.splitlines()] == ["top level", "EQUAL: 2 "]
    assert [path.name for path in tmp_path.iterdir()] == ["check.py"]


def failing_on(rank, world_size, action):
    def loss(model, batch):
        if dist.get_world_size() == world_size and rank in (None, dist.get_rank()):
            action()
        return entropy(model, batch)

    return loss


def fail():
    raise KeyError("labels")


def hang():
    time.sleep(60)


def skipped_barrier(model):
    if dist.get_rank() == 0:
        dist.barrier()
    return DDP(model)


FAILING = {
    "a loss raises": (
        {"loss": failing_on(1, 2, fail)},
        r"^rank 1 raised KeyError.*in fail\n +raise",
    ),
    "one process raises": ({"loss": failing_on(0, 1, fail)}, r"^one process, with the plain model"),
    "a GPU": ({"parallelize": nn.Module.cuda}, "verify runs on the CPU, and hides the GPUs"),
    "parallelize makes a second group": (
        {"parallelize": lambda _: dist.init_process_group("gloo")},
        r"^rank . raised .*initialize the default process group twice.*in <lambda>",
    ),
    "a rank hangs": ({"loss": failing_on(1, 2, hang)}, r"^rank 1 kept the others.*in hang"),
    "parallelize hangs": (
        {"parallelize": lambda _: hang()},
        r"^rank . hung.*<lambda>\n.*in hang\n +time.sleep\(60\)$",
    ),
    "one process hangs": (
        {"loss": failing_on(0, 1, hang)},
        r"^one process.* hung.*in hang\n +time.sleep\(60\)$",
    ),
    "a barrier hangs": ({"parallelize": skipped_barrier}, r"in skipped_barrier\n +dist.barrier"),
}


@pytest.mark.parametrize("case", cases({name: name for name in FAILING}, quick=["a loss raises"]))
def test_an_error_or_a_hang_names_the_process_and_the_line(case):
    options, message = FAILING[case]
    with pytest.raises(RankFailure, match=f"(?s){message}") as caught:
        judged(**options, timeout=2 if "hangs" in case else 30)
    assert not re.search("everyrank/(tools|launch)/|multiprocessing", str(caught.value))


def misspelt_plan(model):
    parallelize_module(model, mesh(), {"upp": ColwiseParallel()})


def sliced_by_hand(model):
    model.down.bias = nn.Parameter(model.down.bias.detach()[:1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "resnet18"}, r"model must be a function .* not a str"),
        ({"model": nn.Linear(2, 2, device="meta")}, "on the CPU, not on meta"),
        ({"loss": nn.CrossEntropyLoss()}, r"loss\(model, batch\), not a CrossEntropyLoss"),
        ({"loss": lambda model, x, y: 0}, "missing a required argument: 'y'"),
        ({"optimizer": torch.optim.Adam}, r"lambda model: Adam\(model.parameters\(\)\)"),
        ({"optimizer": adam(Net())}, "not a AdamW"),
        ({"step": lambda model, batch: 0}, r"step\(model, optimizer, batch\)"),
        ({"split": None}, "split must be a function"),
        ({"batches": []}, "holds 0 batches"),
        ({"batches": {"x": torch.ones(4)}}, r"pass \[batch\]"),
        ({"batches": rows() * 40}, "100 steps at most"),
        ({"batches": rows(size=1)}, "a batch of 1 does not divide between 2 ranks"),
        ({"batches": rows(size=8), "nproc": 3}, "a batch of 8 does not divide between 3 ranks"),
        ({"batches": rows()[0]}, r"the tensors of one batch. Pass \[batch\]"),
        ({"batches": TensorDataset(*rows()[0])}, "Pass a DataLoader"),
        ({"ignore": None}, "ignore must be a list of names"),
        ({"loss": lambda model, batch: model(batch[0])}, r"one value, not shape \[12, 4\]\.$"),
        ({"parallelize": misspelt_plan, "split": False}, "shard nothing and never communicate"),
        ({"batches": [(torch.ones(4), torch.ones(6))]}, r"the lengths \[4, 6\]"),
        ({"steps": 4}, "holds 3 batches, and verify needs 4"),
        ({"nproc": 1}, "nproc must be a whole number from 2 to 64"),
        ({"tolerance": float("nan")}, "tolerance must be a number"),
        ({"loss": partial(lambda lock, model, batch: 0, threading.Lock())}, "cannot send"),
        ({"loss": lambda model, batch: 0 * entropy(model, batch)}, "no weight moves"),
        *(
            pytest.param(options, message, marks=full)
            for options, message in [
                ({"loss": lambda model, b: entropy(model, b) / 0}, "NaN or infinity in step 1"),
                ({"optimizer": lambda model: None}, "must return an optimizer, not NoneType"),
                ({"parallelize": lambda m: (DDP(m), adam(m))}, "whole model or None, not a tuple"),
                ({"parallelize": lambda model: fsdp(model.up)}, "or None, not model.up"),
                ({"parallelize": sliced_by_hand}, r"down.bias has the shape \[4\].*DTensors"),
                (
                    {"model": lambda: Net(lambda x: x * (torch.rand(x.shape) < 0.3))},
                    "up.weight gets no gradient, so it cannot be judged",
                ),
            ]
        ),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(BadInput, match=message):
        judged(**options)

"""Faults that a changed program would hide, and correct programs that look like faults."""

import json
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from everyrank import BadInput
from everyrank.tools.verify import memory
from everyrank.tools.verify.gaps import in_percent
from tests import processes
from tests.verify.samples import Net, Through, adam, entropy, full, judged, stepping


def scaling(unscales):
    def step(model, optimizer, batch):
        model.scaler = getattr(model, "scaler", None) or torch.amp.GradScaler("cuda")
        optimizer.zero_grad()
        model.scaler.scale(entropy(model, batch)).backward()
        if unscales:
            model.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        model.scaler.step(optimizer)
        model.scaler.update()

    return step


@pytest.mark.parametrize(
    ("unscales", "found"),
    [
        (False, ("wrong", "clipping before unscaling")),
        pytest.param(True, ("equal", ""), marks=full),
    ],
)
def test_a_cuda_scaler_runs_as_a_cpu_one_and_the_report_says_so(unscales, found):
    report = judged(step=scaling(unscales), reference_step=stepping(clip=0.1))
    assert (report.verdict, report.cause) == found, str(report)
    assert "A CUDA GradScaler ran as a CPU one." in report.notes


@pytest.mark.parametrize(
    ("same_masks", "verdict"), [(False, "wrong"), pytest.param(True, "different", marks=full)]
)
def test_frozen_dropout_does_not_hide_a_recomputation_with_other_masks(same_masks, verdict):
    def model():
        return Net(nn.Sequential(nn.Dropout(0.5), nn.Linear(16, 16)))

    def recomputing(net):
        options = {"use_reentrant": False, "preserve_rng_state": same_masks}
        net.middle.forward = partial(checkpoint, net.middle.forward, **options)
        return DDP(net)

    report = judged(model, parallelize=recomputing)
    assert report.verdict == verdict, str(report)


@full
@pytest.mark.parametrize(
    ("loads", "found"), [(True, ("equal", "")), (False, ("wrong", "the optimizer lost its state"))]
)
def test_a_resume_is_wrong_only_if_it_loses_the_optimizer_state(loads, found, tmp_path):
    def step(model, optimizer, batch):
        model.steps = getattr(model, "steps", 0) + 1
        if model.steps == 3:
            dcp.save(dict(named_state(model, optimizer)), checkpoint_id=tmp_path)
            optimizer.state.clear()
            optimizer.zero_grad()
            if loads:
                state = dict(named_state(model, optimizer))
                dcp.load(state, checkpoint_id=tmp_path)
                set_state_dict(model, optimizer, **state)
        stepping()(model, optimizer, batch)

    def named_state(model, optimizer):
        names = ("model_state_dict", "optim_state_dict")
        return zip(names, get_state_dict(model, optimizer), strict=True)

    report = judged(optimizer=adam, step=step)
    assert (report.verdict, report.cause) == found, str(report)


@full
def test_a_lost_buffer_is_named():
    def model():
        rotary = Through(nn.Module(), lambda inner, x: torch.cos(x * inner.frequencies))
        rotary.inner.register_buffer("frequencies", torch.linspace(1, 2, 16), persistent=False)
        return Net(rotary)

    def losing(net):
        net.middle.inner.frequencies.zero_()
        return DDP(net)

    report = judged(model, parallelize=losing)
    assert report.verdict == "wrong", str(report)
    assert "middle.inner.frequencies" in report.advice
    assert "buffer" in report.cause


@full
def test_mixup_is_not_wrong():
    def mixup(model, batch):
        x = 0.7 * batch[0] + 0.3 * batch[0][torch.randperm(len(batch[0]))]
        return entropy(model, (x, batch[1]))

    assert judged(loss=mixup).verdict == "different"


@pytest.mark.parametrize(
    ("size", "words"), [(3e-5, "0.003%"), (0.5, "50%"), (99, "9,900%"), (1e99, "1e+99 times")]
)
def test_a_difference_of_any_size_takes_a_few_digits(size, words):
    assert in_percent(size).startswith(words)


def test_a_model_that_cannot_fit_is_refused_while_it_is_built(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 10**7)
    built = []

    def model():
        return nn.Sequential(*(built.append(1) or nn.Linear(1000, 1000) for _ in range(20)))

    with pytest.raises(BadInput, match=r"2 ranks need at least .* GB"):
        judged(model)
    assert len(built) < 20


CALLER = """
import json, multiprocessing, os, signal

def look():
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    print(json.dumps([os.environ["CUDA_VISIBLE_DEVICES"], sorted(blocked)]))

if __name__ == "__main__":
    from tests.verify.samples import judged
    assert judged().verdict == "equal"
    child = multiprocessing.get_context("forkserver").Process(target=look)
    child.start()
    child.join()
"""


@full
def test_the_fork_server_of_the_caller_keeps_its_gpus_and_its_signals(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)
    env = {**processes.ENV, "CUDA_VISIBLE_DEVICES": "3"}
    status, output = processes.python(tmp_path / "caller.py", env=env)
    assert status == 0, output
    assert json.loads(output.splitlines()[-1]) == ["3", []]

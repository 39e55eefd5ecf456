"""Mistakes that pass on the CPU, and fail on real GPUs, fail on simulated ones too."""

import re

import pytest

from everyrank import RankFailure
from tests import harness
from tests.harness import Break

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("four_gpus")]
TOTAL = "    total = torch.tensor(mine, device=device)\n    dist.all_reduce(total)\n"
#: Each rank sends before it receives. gloo and NCCL get away with it while the message is small.
SEND_FIRST = """    total, other = torch.tensor(mine, device=device), 1 - dist.get_rank()
    dist.send(total, other)
    dist.recv(total, other)
"""


def mistake(name, old, new, error, marks=pytest.mark.full):
    return pytest.param(Break(name, old, new, fails=()), error, id=name, marks=marks)


@pytest.mark.parametrize(
    ("broken", "error"),
    [
        mistake(
            "labels left on the CPU",
            "labels.to(logits.device)",
            "labels",
            "Expected all tensors to be on the same device",
            marks=(),
        ),
        mistake(
            "a collective on the CPU",
            "torch.tensor(mine, device=device)",
            "torch.tensor(mine)",
            "No backend type associated with device type cpu",
        ),
        mistake(
            "no set_device",
            "        torch.cuda.set_device(device)\n",
            '        device = torch.device("cuda")\n',
            "Duplicate GPU detected",
        ),
        mistake(
            "a CPU generator",
            "torch.tensor(mine, device=device)",
            "torch.rand((), device=device, generator=torch.Generator())",
            "Expected a 'cuda' device type for generator",
        ),
        mistake(
            "other collectives",
            "    dist.all_reduce(total)\n",
            "    dist.broadcast(total, 0) if dist.get_rank() else dist.all_reduce(total)\n",
            "(?is)broadcast.*allreduce|allreduce.*broadcast",
            marks=(),
        ),
        mistake("both send first", TOTAL, SEND_FIRST, "timeout"),
    ],
)
def test_a_mistake_in_the_ddp_lesson_fails(broken, error, tmp_path, capfd):
    with pytest.raises(RankFailure) as caught:
        harness.run("ddp", tmp_path, "--device", "cuda", "--timeout", 4, broken=broken)
    assert re.search(error, f"{caught.value}\n{capfd.readouterr().out}")


@pytest.mark.full
@pytest.mark.rotates(1)
@pytest.mark.parametrize("ranks", [3, 4])
def test_every_pipeline_schedule_survives_unbuffered_sends(ranks, tmp_path):
    harness.run("pipeline_parallel", tmp_path, "--device", "cuda", "--nproc", ranks, "--steps", 1)
    passed = {check["name"] for check in harness.record(tmp_path)["checks"] if check["passed"]}
    for schedule in ("GPipe", "1F1B", "interleaved", "zero bubble"):
        assert f"{schedule}: weights match one process" in passed

"""``everyrank diagnose`` on what PyTorch's real NCCL watchdog leaves, on simulated GPUs."""

import pytest

from everyrank import simulator
from tests import processes
from tests.diagnose import jobs

pytestmark = [pytest.mark.cuda, pytest.mark.full]


def test_the_log_and_the_dumps_each_name_the_rank_that_never_entered(tmp_path):
    # By default the watchdog waits a minute for the dumps before it aborts a rank.
    env = {**simulator.environment(gpus=3), "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
    jobs.run(tmp_path, "hang", "nccl", env=env)
    assert "Watchdog caught collective operation timeout" in (tmp_path / "job.log").read_text()
    for path in (tmp_path / "job.log", tmp_path / "dumps", tmp_path):
        report = jobs.found(path)
        assert (report["id"], report["ranks"], report["noticed"]) == ("absent-rank", [1], [0, 2])
    analyser = ("-m", "torch.distributed.flight_recorder.fr_trace", "--prefix", "rank_")
    assert "missing ranks: {1}" in processes.python(*analyser, tmp_path / "dumps")[1]

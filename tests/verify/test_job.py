"""The job that runs a reader's code for every tool, and its watchdog."""

import ctypes
import os
import time
from datetime import timedelta
from unittest import mock

import pytest

from everyrank import RankFailure
from everyrank.launch import torchrun
from everyrank.tools.guard import Guard
from everyrank.tools.job import Job


def job_in(folder, nproc, timeout):
    return Job(folder, Guard.create(folder / "guard", direct=[folder]), nproc, timeout)


def test_a_stopped_rank_returns_what_it_has_and_tells_where_it_was(tmp_path):
    def work(watchdog):
        watchdog.result = "so far"
        time.sleep(600)

    job = job_in(tmp_path, nproc=1, timeout=1)
    assert job.call(work) == ["so far"]
    assert (job.timed_out(), job.deadlocked()) == ({0}, False)
    file, code = job.stack(0).splitlines()
    assert (file.endswith("in work"), code.strip()) == (True, "time.sleep(600)")


@pytest.mark.full
def test_a_rank_that_hangs_with_the_gil_is_ended_too(tmp_path):
    def keep_the_gil(_):
        time.sleep(0.5)
        ctypes.PyDLL(None).sleep(600)

    job = job_in(tmp_path, nproc=1, timeout=2)
    with pytest.raises(RankFailure, match="rank 0 exited with status 1"):
        job.call(keep_the_gil)
    assert "in keep_the_gil" in job.output(0)


def test_a_rank_does_not_end_with_the_shell_that_started_the_tool(tmp_path):
    """A rank of torchrun watches the leader of its session. A tool's rank has the reader's."""

    def join(_):
        os.environ["TORCHELASTIC_RUN_ID"] = "everyrank"
        with mock.patch.object(torchrun, "_end_with_the_agent") as watch:
            torchrun.join(timedelta(seconds=30))
        return watch.called

    assert job_in(tmp_path, nproc=1, timeout=30).call(join) == [False]

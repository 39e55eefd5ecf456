"""What `everyrank gpu-check` and all that it starts listen on, with two simulated GPUs."""

import sys
import time
from contextlib import suppress

import psutil
import pytest

from everyrank import simulator
from everyrank.doctor.network import is_loopback
from tests import processes

pytestmark = [pytest.mark.cuda, pytest.mark.full]


def test_it_listens_on_loopback_only_and_leaves_only_its_archive(tmp_path):
    """One of each way that it starts ranks: doctor's probes, torchrun and our own launcher."""
    command = [sys.executable, "-m", "everyrank", "gpu-check", "doctor", "torchrun_template", "ddp"]
    command += ["--flags=torchrun_template=--epochs 1", "--flags=ddp=--steps 2"]
    command += ["--time-scale", 20, "--out", "check.zip"]
    addresses = set()
    with processes.started(*command, env=simulator.environment(gpus=2), cwd=tmp_path) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in processes.family(process):
                    sockets = member.net_connections()
                    addresses |= {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
            time.sleep(0.1)
        assert process.returncode == 0, process.stdout.read()
    assert addresses and all(map(is_loopback, addresses)), addresses
    assert [path.name for path in tmp_path.iterdir()] == ["check.zip"]

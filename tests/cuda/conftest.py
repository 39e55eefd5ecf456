import multiprocessing

import pytest

from everyrank import simulator
from everyrank.launch import local, server
from tests import processes


@pytest.fixture(autouse=True)
def _checkout_on_the_path(monkeypatch):
    """``simulator.environment()`` starts from ``os.environ``, and some children import tests/."""
    monkeypatch.setenv("PYTHONPATH", processes.ENV["PYTHONPATH"])


@pytest.fixture(scope="session")
def four_gpus():
    """For tests that run programs in this process, whose ranks then share one fork server.

    The launcher spawns CUDA ranks, and each imports torch. To save that time, these are forked
    from a server that never starts CUDA. Tests that start a process of their own cover spawning.
    """
    import torch

    if not simulator.active() or torch.cuda.device_count() != 4:
        pytest.fail(
            "pytest itself needs four simulated GPUs. Use `make test-cuda`, or "
            "`python -m everyrank.simulator --gpus 4 -m pytest -m cuda tests/cuda`.",
            pytrace=False,
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "NO_GPUS", {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})
        server.ensure_running()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "prepare", lambda _: multiprocessing.get_context("forkserver"))
        yield

import pytest

from tests import harness
from tests.lessons.pages import on_ranks


@pytest.fixture
def on_two_ranks(tmp_path):
    """Calls ``work(rank)`` on each of two ranks, for code that belongs to no page."""
    return lambda work: on_ranks(harness.definitions("ddp", tmp_path, "--nproc", 2), work)

"""Each lesson's ``minimal.py`` on simulated GPUs, over NCCL."""

import pytest

from tests import minimal_scripts as scripts

pytestmark = [pytest.mark.cuda, pytest.mark.full, pytest.mark.usefixtures("four_gpus")]


@pytest.mark.rotates(2)
@pytest.mark.parametrize("name", scripts.NAMES)
def test_in_float64_it_matches_one_process(name, tmp_path):
    settings, nproc = scripts.CLIPPED, scripts.fewest_ranks(name)
    error = scripts.error_of_a_run(name, tmp_path, nproc, settings, device="cuda")
    assert error < scripts.limit(name, settings)


@pytest.mark.rotates(2)
@pytest.mark.parametrize("name", scripts.NAMES)
def test_under_autocast_it_is_as_close_as_bfloat16_allows(name, tmp_path):
    """The reference is in float32. With no autocast, the error would be below the lower limit."""
    settings, nproc = scripts.SHORTENED, scripts.fewest_ranks(name)
    assert 1e-3 < scripts.error_of_a_run(name, tmp_path, nproc, settings, device="cuda") < 0.1

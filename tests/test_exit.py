"""A rank that has done its work exits with status 0, however late Gloo's threads are.

Those threads outlive ``destroy_process_group`` if any module of torch still refers to the group. A
barrier owns the collectives that were in flight at its start, and so their tensors. If a thread
frees it, that thread needs the GIL, and Python aborts the process if it has begun to exit.
"""

import subprocess
from pathlib import Path

import pytest

from tests import harness, outside
from tests import minimal_scripts as scripts

pytestmark = pytest.mark.clusters  # it needs Linux and g++
ONE_BATCH = scripts.Settings(characters=800)
#: Put at the end of a script, it holds the GIL from there until Python has begun to exit.
SLOW_EXIT = """
import atexit, sys, time

@atexit.register
def hold_the_gil():
    end = time.monotonic() + 0.5
    while time.monotonic() < end:
        pass

sys.setswitchinterval(60)
"""


@pytest.fixture
def run_late(tmp_path):
    library = tmp_path / "late_threads.so"
    source = Path(__file__).with_name("late_threads.cpp")
    subprocess.run([outside.tool("g++"), "-shared", "-fPIC", source, "-o", library], check=True)

    def run(text, nproc=2):
        text = text.replace("= 3, 48", "= 1, 48") + SLOW_EXIT
        return scripts.torchrun(text, tmp_path, nproc, LD_PRELOAD=str(library))

    return run


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "fsdp" else pytest.mark.full)
        for name in scripts.NAMES
        if scripts.fewest_ranks(name) > 1
    ],
)
def test_a_short_version(name, run_late):
    status, output = run_late(scripts.source(name, ONE_BATCH), scripts.fewest_ranks(name))
    assert status == 0, output


@pytest.mark.full
def test_the_template(run_late):
    text = harness.Break("", "[:30_000]", "[:1_000]", ()).apply(harness.source("torchrun_template"))
    status, output = run_late(text)
    assert status == 0, output


@pytest.mark.full
def test_a_copy_that_drops_the_barriers_handle_aborts(run_late):
    edits = {"barrier.wait()": "barrier.wait()\n    del barrier"}
    status, output = run_late(scripts.source("fsdp", ONE_BATCH, edits))
    assert status != 0 and "terminate called without an active exception" in output, output

"""What every program promises: it passes at each world size, and fails when it is broken."""

import pytest

import everyrank
from tests import harness
from tests.harness import NAMES, TESTED


def broken_copies():
    for name in TESTED:
        for i, broken in enumerate(harness.lesson(name).breaks):
            marks = [pytest.mark.full] if i else []
            yield pytest.param(name, broken, id=f"{name}-{broken.name}", marks=marks)


@pytest.mark.parametrize("name", NAMES)
def test_each_break_applies_to_the_source(name):
    breaks = harness.lesson(name).breaks
    assert breaks
    for broken in breaks:
        assert broken.fails
        text = broken.apply(harness.source(name, broken.file))
        if broken.file.endswith(".py"):
            compile(text, name, "exec")


@pytest.mark.parametrize(("name", "broken"), list(broken_copies()))
def test_a_broken_copy_fails_its_checks(name, broken, tmp_path):
    flags = harness.lesson(name).quick if broken.flags is None else broken.flags
    with harness.ending_after(broken.fails):
        harness.run(name, tmp_path, *flags, broken=broken)
    record = harness.record(tmp_path)
    assert record["status"] == "failed"
    assert set(broken.fails) <= set(harness.failed_checks(record))


@pytest.mark.full
@pytest.mark.rotates(14)
@pytest.mark.parametrize(
    ("name", "size"),
    [(name, size) for name in TESTED for size in harness.lesson(name).world_sizes[1:]],
)
def test_passes_at_each_other_world_size(name, size, tmp_path):
    """Each has another seed. The build and the launch modes run the default size."""
    harness.run(name, tmp_path, "--nproc", size, "--seed", size, *harness.lesson(name).quick)
    record = harness.record(tmp_path)
    assert (record["status"], record["world_size"], record["seed"]) == ("passed", size, size)


@pytest.mark.parametrize("name", NAMES)
def test_other_world_sizes_are_refused_before_anything_starts(name, tmp_path):
    for size in {0, 1, 2, 3, 4} - set(harness.lesson(name).world_sizes):
        with pytest.raises(everyrank.BadInput, match="It can use"):
            harness.run(name, tmp_path / "out", "--nproc", size)
    assert not (tmp_path / "out").exists()

"""A program's hash covers all that it imports from the package, and nothing else."""

import json
import shutil

import pytest

from everyrank import catalog
from tests import harness, processes

HASHES = """
import json
from everyrank import catalog
print(json.dumps({program.name: program.source_hash() for program in catalog.programs()}))
"""


def copy_the_sources(root):
    compiled = shutil.ignore_patterns("__pycache__")
    for folder in ("everyrank", *catalog.GALLERIES):
        shutil.copytree(catalog.ROOT / folder, root / folder, ignore=compiled)


def hashes(root):
    status, output = processes.python("-c", HASHES, cwd=root)
    assert status == 0, output
    return json.loads(output)


def hashes_of_the_checkout():
    return {program.name: program.source_hash() for program in catalog.programs()}


@pytest.mark.full
def test_an_edit_outdates_only_the_programs_that_import_it(tmp_path):
    copy_the_sources(tmp_path)

    def outdated_by(file):
        before = hashes(tmp_path)
        with (tmp_path / file).open("a") as source:
            source.write("\n")
        return {name for name, digest in hashes(tmp_path).items() if digest != before[name]}

    assert hashes(tmp_path) == hashes_of_the_checkout()
    assert outdated_by("everyrank/tools/cli.py") == set()
    by_doctor = outdated_by("everyrank/doctor/report.py")
    assert "slurm" in by_doctor and all(catalog.find(name).is_recipe for name in by_doctor)
    assert {"language_model", "slurm"} <= outdated_by("everyrank/gpus/specs.json")
    assert "ddp" not in outdated_by("everyrank/training/checkpoints.py")
    assert outdated_by("everyrank/launch/rank.py") >= set(harness.NAMES)


def test_no_hash_depends_on_what_python_has_compiled(tmp_path):
    copy_the_sources(tmp_path)
    for folder in {path.parent for path in tmp_path.rglob("*.py")}:  # as pip leaves them
        (folder / "__pycache__").mkdir()
        (folder / "__pycache__/module.pyc").touch()
    assert hashes(tmp_path) == hashes_of_the_checkout()


LOADED = """
import runpy, sys
from pathlib import Path

sys.argv = sys.argv[1:]
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "everyrank" and name != "everyrank.catalog":
        print("loaded", module.__file__)
"""


@pytest.mark.full
@pytest.mark.parametrize("name", harness.TESTED)
def test_a_run_loads_no_module_outside_its_hash(name, tmp_path):
    program = catalog.find(name)
    flags = ("--device", "cpu", *harness.lesson(name).quick)
    status, output = processes.python("-c", LOADED, program.main, *flags, cwd=tmp_path)
    assert status == 0, output
    loaded = {line[7:] for line in output.splitlines() if line.startswith("loaded ")}
    loaded.discard(str(catalog.PACKAGE / "sources.py"))  # only the catalog imports it
    loaded.discard(str(catalog.PACKAGE / "adapters.py"))  # for released copies alone
    assert loaded and loaded <= set(map(str, program.sources().values()))

"""What outdates a record, and what makes the build run a page again."""

import shutil

import pytest

from everyrank import catalog
from everyrank.catalog import hashes

SOURCE = '''"""A page."""

# %%
# Prose.


def step(rate):
    """One step."""
    return f"#{rate}", 1  # why
'''


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A small package, a lesson, two trainers and a recipe."""
    files = {
        "everyrank/tools/verify/worker.py": "",
        "everyrank/recipes/job.sbatch": "",
        "examples/lesson/main.py": SOURCE,
        "examples/lesson/minimal.py": "",
        "examples/lesson/README.rst": "",
        "examples/trainer/main.py": "from everyrank import training",
        "examples/other_trainer/main.py": "import everyrank.training",
        "examples/recipe/main.py": "from everyrank import recipes, training",
        "examples/recipe/job.yaml": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(catalog, "PACKAGE", tmp_path / "everyrank")
    monkeypatch.setattr(hashes, "_package_hash", hashes._package_hash.__wrapped__)
    return tmp_path


def effect(checkout, name, file, text):
    """The age of the program's record after the edit, and whether its page runs again."""
    program = catalog.Program(checkout / "examples" / name)
    record, key = hashes.for_record(program, "trainer"), hashes.for_build(program)
    (checkout / file).parent.mkdir(parents=True, exist_ok=True)
    (checkout / file).write_text(text)
    age = hashes.age(record, hashes.for_record(program, "trainer"))
    return age, hashes.for_build(program) != key


@pytest.mark.parametrize(
    ("old", "new", "age"),
    [
        ("A page.", "A page,\n\nat length.", "current"),
        ("# Prose.", "# More\n#\n# prose, in Ελληνικά.\n", "current"),
        ('    """One step."""\n', "", "current"),
        ("  # why", "", "current"),
        (", 1", ", 2", "out of date"),
        ('"#{rate}"', '"#{rate}!"', "out of date"),
        ('"""One step."""', '"""One step."""; rate += 1', "out of date"),
    ],
)
def test_prose_outdates_no_record_but_runs_its_page_again(old, new, age, checkout):
    edited = SOURCE.replace(old, new)
    assert effect(checkout, "lesson", "examples/lesson/main.py", edited) == (age, True)


@pytest.mark.parametrize(
    ("name", "file", "age", "runs_again"),
    [
        ("lesson", "everyrank/tools/verify/worker.py", "earlier package", True),
        ("lesson", "everyrank/recipes/job.sbatch", "earlier package", True),
        ("lesson", "everyrank/tools/__pycache__/cli.pyc", "current", False),
        ("lesson", "everyrank/programs/examples/lesson/main.py", "current", False),
        ("lesson", "examples/lesson/minimal.py", "current", False),
        ("lesson", "examples/lesson/README.rst", "current", False),
        ("lesson", "examples/lesson/sibling.py", "out of date", True),
        ("lesson", "examples/trainer/model.py", "current", False),
        ("recipe", "examples/recipe/job.yaml", "out of date", True),
        ("recipe", "examples/trainer/model.py", "out of date", True),
        ("recipe", "examples/other_trainer/model.py", "current", True),
    ],
)
def test_an_edit_to_another_file(name, file, age, runs_again, checkout):
    assert effect(checkout, name, file, "x = 1") == (age, runs_again)


def test_a_copy_elsewhere_has_the_same_hashes(tmp_path):
    original = catalog.find("finetune")
    copy = catalog.Program(shutil.copytree(original.folder, tmp_path / "finetune"))
    assert hashes.for_record(copy) == hashes.for_record(original)

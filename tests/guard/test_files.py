"""A guarded script sees what it would see without the guard, and the real files stay."""

import json
import os
import sqlite3
import sys
from contextlib import closing

import pytest
import safetensors.torch
import torch

from everyrank.tools.guard import Guard, describe, native_files
from tests.guard.twins import (
    SCRIPTS,
    assert_same_as_unguarded,
    bytes_in,
    guarded,
    project,
    snapshot,
)

full = pytest.mark.full


@pytest.fixture
def mine(tmp_path):
    return project(tmp_path / "mine")


@pytest.fixture
def guard(tmp_path):
    return Guard.create(tmp_path / "guard")


@pytest.mark.rotates(2)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=full) for seed in range(1, 10))])
def test_random_operations_have_the_outcome_that_the_system_gives(seed, tmp_path):
    for number in range(10):
        project(tmp_path / "mine" / str(number))
    assert_same_as_unguarded(SCRIPTS / "random_operations.py", tmp_path, seed)


def test_pythons_own_file_functions(mine, tmp_path):
    (mine / "untouched").write_text("untouched")
    preload = "import bz2, glob, pathlib, sqlite3, tarfile"  # each takes its functions at import
    assert_same_as_unguarded(SCRIPTS / "python_files.py", tmp_path, preload=preload)


def test_child_processes(tmp_path):
    assert_same_as_unguarded(SCRIPTS / "children.py", tmp_path)


@pytest.mark.parametrize(
    "preload", ["import torch, safetensors.torch", pytest.param("", marks=full)]
)
def test_libraries_that_write_in_native_code(preload, mine, tmp_path):
    (mine / "models").mkdir()
    for folder in (mine, mine / "models"):
        safetensors.torch.save_file({"real": torch.ones(1)}, folder / "real.safetensors")
    script = (SCRIPTS / "native_files.py").read_text("utf-8")
    quiet = "import os; os.dup2(os.open(os.devnull, os.O_WRONLY), 2)\n"  # the profiler logs times
    assert_same_as_unguarded(quiet + script, tmp_path, preload=preload)


def test_a_database_is_read_with_its_write_ahead_log_and_left_as_it_is(mine, guard):
    with closing(sqlite3.connect(mine / "runs.db", isolation_level=None)) as database:
        database.executescript("pragma journal_mode=wal; create table runs as select 1")
        before = {path: state[2:] for path, state in snapshot(mine).items()}
        script = """
            import sqlite3
            database = sqlite3.connect("runs.db", isolation_level=None)
            database.execute("insert into runs values (2)")
            print(database.execute("select * from runs").fetchall())
        """
        assert guarded(guard, script, mine) == "[(1,), (2,)]\n"
        assert {path: state[2:] for path, state in snapshot(mine).items()} == before


def test_a_large_file_is_copied_only_to_be_changed_in_place(mine, guard):
    for name in ("last.pt", "out/step-1/weights", "data/train"):
        os.truncate(mine / name, native_files.LARGE_FILE_BYTES + 1)
    before = snapshot(mine)
    script = """
        import numpy, os
        os.rename("last.pt", "previous.pt"), os.link("previous.pt", "again.pt")
        os.rename("out", "old")
        print(os.path.getsize("again.pt"), open("old/step-1/weights").read(8))
        open("old/step-1/weights", "w").close()
        print(bytes(numpy.memmap("data/train")[:3]))
    """
    size = native_files.LARGE_FILE_BYTES + 1
    assert guarded(guard, script, mine) == f"{size} the real\nb'the'\n"
    assert bytes_in(guard) < 10_000
    script = """
        import numpy
        array = numpy.memmap("data/train", offset=4)
        array[:4] = list(b"fake")
        array.flush()
        print(open("data/train").read(13))
    """
    assert guarded(guard, script, mine) == "the fake data\n"
    assert snapshot(mine) == before


def test_the_changes_name_each_files_writers_through_renames(mine, guard, monkeypatch):
    save = """
        import os, sys
        os.makedirs("saving", exist_ok=True)
        open(f"saving/shard{sys.argv[1]}", "w").write(sys.argv[1])
        open("last.tmp", "w").write(sys.argv[1])
        os.replace("last.tmp", "last.pt")
        open("log.txt", "r+").close()
    """
    for rank in range(2):
        guarded(guard, save, mine, rank, rank=rank)
    tidy = "import os, shutil; os.rename('saving', 'out/step-3'); shutil.rmtree('out/step-1')"
    guarded(guard, tidy, mine)
    changes = guard.changes()
    found = {
        str(path.relative_to(mine)): (saved.copy.read_text(), sorted(saved.ranks))
        for path, saved in changes.saved.items()
    }
    assert found == {
        "last.pt": ("1", [0, 1]),
        "out/step-3/shard0": ("0", [0]),
        "out/step-3/shard1": ("1", [1]),
    }
    monkeypatch.chdir(mine)
    assert describe([changes]) == [
        "Its writes were kept from your files. It would have changed last.pt; deleted out/step-1; "
        "created out/step-3."
    ]


def test_processes_that_append_at_once_lose_no_line(mine, guard):
    script = """
        import os
        for child in range(4):
            if not os.fork():
                for number in range(50):
                    os.makedirs(f"out/step-1/{number}", exist_ok=True)
                    open("log.txt", "a").write("line\\n")
                os._exit(0)
        print([os.wait()[1] for _ in range(4)], len(open("log.txt").readlines()))
    """
    assert guarded(guard, script, mine) == "[0, 0, 0, 0] 201\n"


def test_a_cache_keeps_what_a_run_adds_and_loses_nothing(mine, tmp_path):
    script = """
        import os, pathlib, shutil
        os.environ["HF_HOME"] = os.path.expanduser("~/.cache/huggingface")
        model = pathlib.Path(os.environ["HF_HOME"], "hub/model")
        if (model / "weights").exists():
            print((model / "weights").read_text())
            (model / "weights").write_text("fine-tuned")
            shutil.rmtree(model)
        else:
            model.mkdir(parents=True)
            (model / "partial").write_text("downloaded")
            (model / "partial").rename(model / "weights")
        pathlib.Path("~/.cache/checkpoint").expanduser().write_text("not a library's")
    """
    (home := tmp_path / "home").mkdir()
    env = {"HOME": str(home), "XDG_CACHE_HOME": "", "HF_HUB_CACHE": "."}
    guards = [Guard.create(tmp_path / f"guard{number}") for number in range(2)]
    assert [guarded(guard, script, mine, env=env) for guard in guards] == ["", "downloaded\n"]
    files = {path: path.read_text() for path in home.rglob("*") if path.is_file()}
    assert files == {home / ".cache/huggingface/hub/model/weights": "downloaded"}
    guarded(guards[0], "open('new.pt', 'w')", mine, env=env)
    assert not (mine / "new.pt").exists()


def test_temporary_files_are_real_and_go_with_the_guard(mine, guard):
    script = """
        import json, os, subprocess, tempfile
        with open(name := os.path.join(tempfile.mkdtemp(), "source"), "w") as file:
            file.write("real")
        open(os.path.join(tempfile.gettempdir(), "last.pt"), "a").write("more")
        print(json.dumps([name, subprocess.check_output(["cat", name], text=True)]))
    """
    before = snapshot(mine)
    name, content = json.loads(guarded(guard, script, mine, env={"TMPDIR": str(mine)}))
    assert (name.startswith(guard.folder), content, snapshot(mine)) == (True, "real", before)


def test_a_child_still_gets_the_environments_own_sitecustomize(mine, guard):
    (mine / "sitecustomize.py").write_text("import sys; sys.customized = True")
    script = """
        import os, subprocess, sys
        os.environ["PYTHONPATH"] += os.pathsep + os.getcwd()
        subprocess.run([sys.executable, "-c", "import sys; print(sys.customized)"])
    """
    assert guarded(guard, script, mine) == "True\n"


def test_a_python_that_lacks_the_package_is_guarded_too(mine, guard):
    before = snapshot(mine)
    script = """
        import subprocess, sys
        subprocess.run([sys.argv[1], "-c", "open('last.pt', 'w').write('new')"])
        print(open("last.pt").read())
    """
    outside_the_venv = sys._base_executable
    assert guarded(guard, script, mine, outside_the_venv, env={"PYTHONPATH": ""}) == "new\n"
    assert snapshot(mine) == before

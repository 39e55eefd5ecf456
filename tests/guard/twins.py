"""Running one script in two equal folders: plainly in one, and guarded in the other."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

from everyrank.tools.guard import Guard
from tests import processes

SCRIPTS = Path(__file__).parent / "scripts"
_ENTER = """
import runpy, sys
from everyrank.tools.guard import Guard
{preload}
{guard!r}.enter({rank})
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def snapshot(folder):
    """All that a write could change. Even a second name for a file changes its ctime."""
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        content = path.read_bytes() if path.is_file() and status.st_size < 2**20 else None
        found[path] = (content, status.st_mode, status.st_mtime_ns, status.st_ctime_ns)
    return found


def project(folder):
    """A user's folder, with a few files of an earlier run."""
    for name in ("last.pt", "log.txt", "out/step-1/weights", "out/step-2/weights", "data/train"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the real {name}\n")
    (folder / "latest").symlink_to("out/step-2")
    (folder / "best.pt").symlink_to("last.pt")
    return folder


def script_file(script, folder):
    if isinstance(script, Path):
        return script
    (file := folder / f"script_{os.urandom(4).hex()}.py").write_text(textwrap.dedent(script))
    return file


def guarded(guard, script, cwd, *arguments, rank=0, preload="", env=None, prefix=()):
    """The output of a script that must succeed. ``preload`` runs before the guard is entered."""
    file = script_file(script, Path(guard.folder).parent)
    code = _ENTER.format(guard=guard, rank=rank, preload=preload)
    command = [*prefix, sys.executable, "-c", code, file, *arguments]
    status, output = processes.finished(*command, cwd=cwd, env=processes.ENV | (env or {}))
    assert status == 0, output
    return output


def assert_same_as_unguarded(script, tmp_path, *arguments, preload=""):
    """It prints what it prints without a guard, and changes nothing. Returns the guard."""
    mine = tmp_path / "mine" if (tmp_path / "mine").exists() else project(tmp_path / "mine")
    twin = shutil.copytree(mine, tmp_path / "twin", symlinks=True)
    file, guard = script_file(script, tmp_path), Guard.create(tmp_path / "guard")
    before, twin_before = snapshot(mine), snapshot(twin)
    status, expected = processes.python(file, *arguments, cwd=twin)
    assert (status, snapshot(twin) != twin_before) == (0, True), expected
    output = guarded(guard, file, mine, *arguments, preload=preload)
    assert snapshot(mine) == before
    expected = expected.replace(str(twin), str(mine))
    for line, wanted in zip(output.splitlines(), expected.splitlines(), strict=True):
        assert line == wanted, f"\nguarded: {line}\nplain:   {wanted}"
    return guard


def bytes_in(guard):
    walk = os.walk(guard.folder)
    return sum(Path(place, name).lstat().st_size for place, _, names in walk for name in names)

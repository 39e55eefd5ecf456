"""How the simulated GPUs are compiled and started, and what they say where they cannot be."""

import os
import shutil
import sys
from contextlib import ExitStack

import pytest

from _ext import package
from everyrank import BadInput, catalog, simulator
from everyrank.tools.guard import Guard
from tests import processes

pytestmark = pytest.mark.cuda
SIMULATOR = (sys.executable, "-m", "everyrank.simulator")
ON_A_GPU = """
import torch
print(torch.cuda.device_count(), torch.cuda.get_device_name(), torch.ones(5).cuda().sum().item())
"""


@pytest.fixture
def first_use(tmp_path):
    """The variables of a user who has no simulated GPUs yet, and an empty cache."""
    env = {name: value for name, value in processes.ENV.items() if not name.startswith("LD_")}
    return env | {"PYTHONPATH": str(catalog.ROOT), "XDG_CACHE_HOME": str(tmp_path / "cache")}


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "absent", "need g++ 12 or newer, and PATH has no g++"),
        ("PATH", "old", "need g++ 12 or newer, and the first on PATH is 9"),
        ("PYTHONPATH", ".", "need a CUDA build of torch"),
        ("XDG_CACHE_HOME", "my cache", "has a space or a colon. Set XDG_CACHE_HOME"),
        ("XDG_CACHE_HOME", "old/g++", "Not a directory. Set XDG_CACHE_HOME"),
    ],
)
def test_what_the_machine_lacks_is_said_in_one_line(variable, value, message, first_use, tmp_path):
    write(tmp_path / "old/g++", "#!/bin/sh\necho 9\n")
    write(tmp_path / "torch/__init__.py", "")
    write(tmp_path / "torch/version.py", "cuda: Optional[str] = None\n")
    env = first_use | {variable: str(tmp_path / value)}
    status, output = processes.finished(*SIMULATOR, "-c", "", env=env, cwd=catalog.ROOT)
    (line,) = output.splitlines()
    assert (status, line.startswith("error: simulated GPUs"), message in line) == (2, True, True)


def test_another_system_and_too_many_gpus_are_refused(monkeypatch):
    with pytest.raises(BadInput, match="0 to 64 GPUs, not 65"):
        simulator.environment(gpus=65)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(BadInput, match="need Linux"):
        simulator.environment()


def test_a_process_that_has_the_library_compiles_no_other(tmp_path):
    env = simulator.environment() | {"XDG_CACHE_HOME": str(tmp_path)}
    assert processes.finished(*SIMULATOR, "-c", "raise SystemExit(7)", env=env) == (7, "")
    assert list(tmp_path.iterdir()) == []


def test_a_change_to_the_source_or_the_flags_or_torch_changes_the_key(monkeypatch, tmp_path):
    build = simulator.build
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "library"))
    keys = [build._cache_key("one build"), build._cache_key("another")]
    monkeypatch.setattr(build, "FLAGS", [*build.FLAGS, "-g"])
    keys.append(build._cache_key("another"))
    (build.SOURCES / "driver.h").write_text("")
    assert len({*keys, build._cache_key("another")}) == 4


GUARDED = """
import os, subprocess, sys
from everyrank import simulator
from everyrank.tools.guard import Guard

{guard!r}.enter(0)
subprocess.run([sys.executable, "-c", sys.argv[1]], env={env}, check=True)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    "env", ["os.environ", "simulator.environment()"], ids=["guard first", "simulator first"]
)
def test_each_sitecustomize_on_the_path_runs(env, tmp_path):
    write(tmp_path / "mine/sitecustomize.py", "import sys; sys.customized = True")
    variables = simulator.environment()
    variables["PYTHONPATH"] += os.pathsep + str(tmp_path / "mine")
    parent = GUARDED.format(guard=Guard.create(tmp_path / "guard"), env=env)
    child = f"import sys; print(sys.customized, file=open('written', 'w')){ON_A_GPU}"
    found = processes.python("-c", parent, child, env=variables, cwd=tmp_path / "mine")
    assert found == (0, "2 Simulated GPU 5.0\n")
    assert not (tmp_path / "mine/written").exists()


@pytest.mark.full
def test_from_an_installed_wheel_two_first_uses_at_once_compile_once(first_use, tmp_path):
    package._build_wheel(catalog.ROOT, tmp_path)
    installed, calls = tmp_path / "installed", tmp_path / "calls"
    pip = ("-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", installed)
    status, output = processes.python(*pip, *tmp_path.glob("*.whl"), env=first_use)
    assert status == 0, output
    write(tmp_path / "bin/g++", f'#!/bin/sh\necho "$*" >> {calls}\nexec {shutil.which("g++")} "$@"')
    env = first_use | {"PYTHONPATH": str(installed)}
    env["PATH"] = os.pathsep.join([str(tmp_path / "bin"), env["PATH"]])
    script = f"{ON_A_GPU}import everyrank; print(everyrank.simulator.kernels.__file__)"
    command = (*SIMULATOR, "--gpus", 3, "-c", script)
    with ExitStack() as stack:
        uses = [
            stack.enter_context(processes.started(*command, env=env, cwd=tmp_path))
            for _ in range(2)
        ]
        outputs = [use.communicate(timeout=300)[0] for use in uses]
    assert outputs == [f"3 Simulated GPU 5.0\n{installed}/everyrank/simulator/kernels.py\n"] * 2
    assert calls.read_text().count("-shared") == 1
    assert f"{installed}/everyrank/simulator/library/driver.cpp" in calls.read_text()
    assert len(list(tmp_path.glob("cache/everyrank/simulator/*/libcuda.so.1"))) == 1

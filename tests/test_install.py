"""From the site alone to a passing run: its own commands, in an empty folder."""

import json
import re
import shlex
import shutil
import site
import sysconfig
from pathlib import Path

import pytest

from everyrank import BadInput, catalog
from everyrank.catalog import hashes
from everyrank.tools import cli
from tests import browsing, harness, outside
from tests.readers import ACTIVATE, new_reader


@pytest.fixture
def offline(tmp_path, address):
    """A reader whose pip has no index, and finds all but everyrank in this environment."""
    (borrowed := tmp_path / "borrowed").mkdir()
    found = {p.name: p for folder in site.getsitepackages() for p in Path(folder).glob("*")}
    for name, path in found.items():
        if not re.match(r"everyrank|pip\b", name):
            (borrowed / name).symlink_to(path)
    reader = new_reader(tmp_path, address)
    reader.env |= {"PYTHONPATH": str(borrowed), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}
    return reader


def try_a_download_and_the_commands(reader):
    (reader.folder / "main.py").write_bytes(reader.download("ddp", ".py"))
    assert "checks passed" in reader.run(ACTIVATE, "python main.py --steps 5")
    listed = [line.split()[0] for line in reader.run(ACTIVATE, "everyrank list").splitlines()]
    assert listed == [program.name for program in catalog.programs()]
    reader.run(ACTIVATE, "everyrank copy ddp 'my lesson'")
    assert (reader.folder / "my lesson/main.py").read_text("utf-8") == harness.source("ddp")


HASHES = """
import json
from everyrank.catalog import find, hashes
print(json.dumps(hashes.for_record(find("slurm"), "finetune")))
"""


@pytest.mark.site
def test_the_home_pages_commands(offline):
    """The wheel has the checkout's hashes, so a reader's records count."""
    assert "checks passed" in offline.run(offline.commands("index.html", "python3 -m venv"))
    assert list(offline.folder.glob(".venv/lib/*/site-packages/everyrank/programs"))
    installed = offline.run(ACTIVATE, f"python -c {shlex.quote(HASHES)}")
    assert json.loads(installed) == hashes.for_record(catalog.find("slurm"), "finetune")


@pytest.mark.site
def test_the_install_page_has_the_home_pages_commands():
    theirs = "\n".join(browsing.commands("guides/install.html", "")).splitlines()
    home = browsing.commands("index.html", "pip install")
    assert len(home) == 2
    assert set("\n".join(home).splitlines()) <= set(theirs)


@pytest.mark.full
def test_the_commands_for_an_extra_and_for_an_update(offline):
    offline.run("python3 -m venv .venv")
    offline.run(ACTIVATE, offline.commands("guides/install.html", "everyrank["))
    (installed,) = offline.folder.glob(".venv/lib/*/site-packages/everyrank/tools/cli.py")
    installed.write_text("raise SystemExit('an older wheel of the same version')")
    update = offline.commands("guides/install.html", "pip uninstall")
    assert "ddp" in offline.run(ACTIVATE, update, "everyrank list")


@pytest.mark.full
def test_a_notebook_installs_the_package_in_its_kernel(offline):
    text = offline.download("ddp", ".ipynb").decode()
    built = re.search(r"-c (\S+/)constraints.txt", text)[1]
    (offline.folder / "main.ipynb").write_text(text.replace(built, offline.address), "utf-8")
    execute = "from nbclient.cli import main; main()"
    offline.run("python3 -m venv .venv", ACTIVATE, f"python -c '{execute}' main.ipynb")
    assert list(offline.folder.glob(".venv/lib/*/site-packages/everyrank/programs"))
    assert harness.record(next(offline.folder.glob("runs/*")))["status"] == "passed"


@pytest.mark.full
def test_from_a_git_url(offline):
    url = shlex.quote(f"git+{catalog.ROOT.as_uri()}")
    offline.run("python3 -m venv .venv", ACTIVATE, f"pip install --no-build-isolation {url}")
    try_a_download_and_the_commands(offline)


@pytest.fixture(params=["python3 -m venv", "uv venv"], ids=["pip", "uv"])
def online(request, tmp_path, address):
    """A reader who took every dependency from the package index, and so lacks any that we forgot
    to declare. That is several gigabytes.
    """
    reader = new_reader(tmp_path, address)
    if request.param.startswith("uv"):
        uv = shutil.which("uv", path=sysconfig.get_path("scripts")) or outside.tool("uv")
        (tmp_path / "bin/uv").symlink_to(uv)
    try:
        install = reader.commands("index.html", request.param).removesuffix("everyrank run ddp")
        reader.run(install, timeout=3600)
        yield reader
    finally:
        reader.run("rm -rf .venv")


IMPORT_EVERYTHING = """
import ast, importlib, pkgutil
import everyrank.catalog

# These are not for importing. The fork server's `preload` would hide a failure behind status 0,
# and `against_trl` is a benchmark's script, which needs the extra `bench`.
SCRIPTS = (".__main__", ".launch.preload", ".gpu_check.against_trl")
for module in pkgutil.walk_packages(everyrank.__path__, "everyrank."):
    if not module.name.endswith(SCRIPTS):
        importlib.import_module(module.name)
for program in everyrank.catalog.programs():
    tree = ast.parse(program.main.read_bytes())
    tree.body = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    with program.importable():
        exec(compile(tree, program.main, "exec"), {})
    print(program.name)
"""


@pytest.mark.full
@pytest.mark.rotates(1)
def test_the_declared_dependencies_cover_a_lesson_the_tools_and_every_import(online):
    online.run(ACTIVATE, "pip check")
    try_a_download_and_the_commands(online)
    tested = harness.record(catalog.ROOT / "_build/runs/ddp")["torch"]
    installed = harness.record(next(online.folder.glob("runs/ddp-*")))["torch"]
    assert installed.partition("+")[0] == tested.partition("+")[0]

    assert json.loads(online.run(ACTIVATE, "everyrank plan llama3-8b --gpus 8 --json"))["layouts"]
    online.run(ACTIVATE, "everyrank doctor")
    output = online.run(ACTIVATE, f"python -c {shlex.quote(IMPORT_EVERYTHING)}")
    assert set(harness.NAMES) <= set(output.splitlines())


def test_copy_overwrites_nothing(tmp_path):
    (tmp_path / "main.py").write_text("mine")
    with pytest.raises(BadInput, match="exists already"):
        cli.copy(catalog.find("ddp"), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_names_are_found_as_people_type_them():
    assert catalog.find("intermediate_source/GPU-Training/").name == "gpu_training"
    with pytest.raises(BadInput, match=r"There are: .*ddp"):
        catalog.find("dpp")

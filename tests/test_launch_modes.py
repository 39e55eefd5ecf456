"""The same file by itself, under torchrun, on two nodes and as the downloaded notebook.

Every night, each program starts cold once: on two nodes or, if it is a driver, by itself.
"""

import gzip
import json
import re
import sys

import pytest

from everyrank import catalog
from everyrank.common.wording import counted
from everyrank.data import images
from tests import browsing, harness, namespaces, processes, records


def cases(wanted=lambda name: True):
    """``ddp`` in the quick suites, and the rest in `make test-full`."""
    names = filter(wanted, harness.TESTED)
    return [pytest.param(n, marks=[] if n == "ddp" else [pytest.mark.full]) for n in names]


def takes_torchrun(name):
    return not harness.lesson(name).driver


def command(name, *flags):
    return [catalog.find(name).main, "--device", "cpu", *harness.lesson(name).quick, *flags]


def only_record(folder):
    (out,) = (folder / "runs").iterdir()
    return harness.record(out)


def run_by_itself(name, folder):
    status, output = processes.python(*command(name, "--seed", 1), cwd=folder)
    assert status == 0, output
    ranks = counted(harness.lesson(name).world_sizes[0], "rank")
    assert output.startswith(f"{name}: {ranks} on cpu")
    assert "checks passed" in output.splitlines()[-1]  # no report of leaks follows it
    assert only_record(folder)["status"] == "passed"


@pytest.mark.rotates(2)
@pytest.mark.parametrize("name", cases(takes_torchrun))
def test_by_itself(name, tmp_path):
    run_by_itself(name, tmp_path)


@pytest.mark.rotates(2)
@pytest.mark.parametrize("name", cases(lambda name: not takes_torchrun(name)))
def test_a_driver_by_itself(name, tmp_path):
    run_by_itself(name, tmp_path)


@pytest.mark.rotates(2)
@pytest.mark.parametrize("name", cases(takes_torchrun))
def test_under_torchrun(name, tmp_path):
    size = harness.lesson(name).world_sizes[0]
    status, output = processes.torchrun(tmp_path, size, *command(name))
    assert status == 0, output
    assert output.count("checks passed") == 1
    record = only_record(tmp_path)
    assert (record["status"], record["world_size"]) == ("passed", size)


@pytest.mark.full
def test_torchrun_gives_the_same_refusal(tmp_path):
    status, output = processes.torchrun(tmp_path, 1, *command("ddp", "--data", "missing"))
    assert status != 0
    assert re.search(r"^error: .*missing is not a folder", output, re.M)


@pytest.mark.clusters
@pytest.mark.parametrize("name", cases(takes_torchrun))
def test_on_two_nodes(name, tmp_path):
    size = harness.lesson(name).world_sizes[0]
    with namespaces.two_nodes(tmp_path) as nodes:
        results = namespaces.torchrun(nodes, size, [command(name, "--seed", 1)] * 2)
    assert [status for status, _ in results] == [0, 0], results
    record = only_record(nodes[0].disk)
    assert (record["status"], record["world_size"]) == ("passed", size)
    summary = "Under torchrun, in two network namespaces."
    records.save(name, "Two nodes", summary, run=record, stand_in_nodes=True)


@pytest.mark.full
@pytest.mark.clusters
def test_nodes_with_different_data_stop_with_a_message(tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    for path in images.SAMPLE.glob("*.gz"):
        body = bytearray(gzip.decompress(path.read_bytes()))
        body[-1] ^= 1
        (other / path.stem).write_bytes(body)
    with namespaces.two_nodes(tmp_path) as nodes:
        results = namespaces.torchrun(nodes, 2, [command("ddp"), command("ddp", "--data", other)])
    for status, output in results:
        assert status != 0
        assert "the ranks disagree on the data" in output


@pytest.mark.full
@pytest.mark.clusters
def test_a_host_name_that_does_not_resolve(tmp_path):
    script = 'hostname nowhere.invalid && ip link set lo up && ! getent hosts "$(hostname)" && "$@"'
    alone = ["unshare", "--uts", "--net", "sh", "-c", script, "sh", sys.executable]
    status, output = processes.finished(*alone, *command("ddp"), cwd=tmp_path)
    assert status == 0, output
    assert "resolve" not in output


@pytest.mark.site
@pytest.mark.rotates(3)
@pytest.mark.parametrize("name", cases(lambda name: catalog.find(name).is_one_file))
def test_as_the_downloaded_notebook(name, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(browsing.SITE / browsing.download(name, ".ipynb"), as_version=4)
    nbformat.validate(notebook)
    resources = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=300, resources=resources).execute(env=processes.ENV)
    assert only_record(tmp_path)["status"] == "passed"
    assert "%pip install" in notebook.cells[1].source
    assert notebook.cells[1].outputs == []  # the kernel has the package, so pip did not run
    assert "image/svg+xml" in json.dumps([cell.get("outputs") for cell in notebook.cells])

"""The commands of guides/platforms.md, as they stand on the page."""

import os
import re
import secrets
import sys
from pathlib import Path

import pytest

from everyrank import catalog
from tests import harness, namespaces, processes
from tests.outside import PATH

pytestmark = pytest.mark.clusters
GUIDE = (catalog.ROOT / "guides" / "platforms.md").read_text(encoding="utf-8")
LOOPBACK, NAMESPACES = re.findall(r"```bash\n(.*?)```", GUIDE, re.S)


def rehearse(script, folder):
    """The run.json, which only one node may have."""
    env = {**processes.ENV, "PATH": os.pathsep.join([str(Path(sys.executable).parent), PATH])}
    status, output = processes.finished("bash", "-ec", script, env=env, cwd=folder)
    assert status == 0, output
    assert "checks passed" in output, output
    assert "Traceback" not in output, output
    (path,) = folder.glob("node*/run/run.json")
    return harness.record(path.parent)


@pytest.mark.full
def test_two_agents_on_loopback(tmp_path):
    record = rehearse(LOOPBACK, tmp_path)
    assert (record["status"], record["world_size"]) == ("passed", 4)


@pytest.mark.full
def test_two_network_namespaces(tmp_path):
    name = f"everyrank-{secrets.token_hex(3)}-"

    def left():
        return re.findall(rf"{name}\d", namespaces.ip("netns list"))

    try:
        record = rehearse(NAMESPACES.replace("rehearsal", name), tmp_path)
        assert (record["status"], record["world_size"]) == ("passed", 2)
        assert not left()
    finally:
        for namespace in left():
            namespaces.Node(namespace, "", tmp_path).kill()
            namespaces.ip(f"netns delete {namespace}")

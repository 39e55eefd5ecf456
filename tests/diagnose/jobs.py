"""Real jobs that fail, and what ``everyrank diagnose`` makes of the files that they leave."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from everyrank.tools import cli
from tests import processes

SCRIPT = Path(__file__).with_name("train.py")


def run(folder, fault, backend="gloo", *options, env=processes.ENV):
    """Three ranks under torchrun. They leave ``job.log`` and ``dumps/`` in the folder."""
    (folder / "dumps").mkdir(parents=True)
    env = {**env, "GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_DUMP_TEMP_FILE": f"{folder}/dumps/rank_"}
    status, output = processes.torchrun(folder, 3, *options, SCRIPT, fault, backend, env=env)
    (folder / "rendezvous").unlink(missing_ok=True)  # torchrun's store, which is no log
    (folder / "job.log").write_text(output, encoding="utf-8")
    assert (status == 0) == (fault == "none"), output
    return folder


def printed(*arguments):
    """The command's status and output. It wraps both streams, so both are put back."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8")
    with (
        mock.patch.object(sys, "argv", ["everyrank", "diagnose", *map(str, arguments)]),
        redirect_stdout(output),
        redirect_stderr(sys.stderr),
        pytest.raises(SystemExit) as ended,
    ):
        cli.main()
    output.seek(0)
    return ended.value.code, output.read()


def found(*paths):
    """The JSON report, once its status and the places of its evidence have been checked."""
    status, output = printed("--json", *paths)
    report = json.loads(output)
    assert status == (report["id"] is not None)
    for item in report["evidence"]:
        if item["line"] and not item["file"].endswith(".gz"):
            lines = Path(item["file"]).read_bytes().decode(errors="replace").split("\n")
            assert item["text"].removesuffix("…").split()[-1] in lines[item["line"] - 1], item
    return report


def verdict(*paths):
    report = found(*paths)
    return report["id"], report["ranks"]

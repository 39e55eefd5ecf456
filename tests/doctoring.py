"""Planting faults in the doctor's probes, and reading its reports."""

import json
import os
import sys
import textwrap

from tests import processes

DOCTOR = (sys.executable, "-m", "everyrank", "doctor", "--device", "cpu")
ENV = {name: value for name, value in processes.ENV.items() if not name.endswith("_IFNAME")}

OTHER_TORCH = "import torch; torch.__version__ = '2.11.0'"
SLOW_PROCESSOR = """
import time, torch
mm = torch.mm
torch.mm = lambda *args, **options: (time.sleep(0.05), mm(*args, **options))[1]
"""
#: Every other product waits, so the mean is slow and the best try is not.
SHARED_CORE = """
import itertools, time, torch
mm, pauses = torch.mm, itertools.cycle([0, 0.05])
def after_a_pause(*args, **options):
    if pause := next(pauses):
        time.sleep(pause)
    return mm(*args, **options)
torch.mm = after_a_pause
"""


def planted(folder, code):
    """Variables with which Python runs ``code`` as a probe starts."""
    folder.mkdir()
    body = textwrap.indent(textwrap.dedent(code), "    ")
    (folder / "sitecustomize.py").write_text(f"import sys\nif sys.argv[0] == '-c':\n{body}\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder), ENV["PYTHONPATH"]])}


def reports(output):
    """The JSON reports among a launcher's other lines. Each fault must come with its fix."""
    found = [json.loads(line) for line in output.splitlines() if line.startswith('{"format"')]
    assert found, output
    for report in found:
        assert report["passed"] == (not faults(report))
        for finding in report["findings"]:
            assert bool(finding["fix"]) == (finding["status"] in ("warning", "failure"))
    return found


def faults(report, status="failure"):
    """The check and the ranks of each finding with that status."""
    return [(f["check"], f["ranks"]) for f in report["findings"] if f["status"] == status]


def said(report, check):
    """All messages and fixes of one check."""
    return " ".join(f"{f['message']} {f['fix']}" for f in report["findings"] if f["check"] == check)


def skipped(report):
    return [check for check, _ in faults(report, "skipped")]

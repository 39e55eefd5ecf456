"""Writing a record: what a test saw on hardware or a service that the site's builder lacks."""

import json
import re
from datetime import UTC, datetime

from everyrank import catalog
from everyrank.catalog import hashes
from everyrank.launch import devices
from everyrank.tools.gpu_check.importing import is_simulated

#: `make records` copies them from here to records/, so that no test changes a tracked file.
FOLDER = catalog.ROOT / "_build" / "records"


def save(
    name,
    place,
    summary=None,
    *,
    run=None,
    versions=None,
    validated_only=False,
    stand_in=False,
    stand_in_nodes=False,
):
    """Call it last, after the test's assertions. It writes <name>/<place>.json in ``FOLDER``.

    :param name: the program whose page shows the record.
    :param place: a short label, which starts with its platform: "Slurm", "Slurm, preempted".
    :param summary: one sentence on what happened, made from the test's own measurements.
    :param run: the job's parsed ``run.json``, if a job ran.
    :param versions: those of the outside software, such as ``{"Slurm": "22.05.8"}``.
    :param validated_only: the real software accepted files or requests, and no job ran on it.
    :param stand_in: a job ran, but on a stand-in for the service.
    :param stand_in_nodes: the software was real, and its nodes were network namespaces.
    """
    record = {
        "date": datetime.now(UTC).date().isoformat(),
        "hardware": devices.describe("cpu"),
        **(run or {}),
        "place": place,
        "summary": summary,
        "versions": versions or {},
        "validated_only": validated_only,
        "stand_in": stand_in,
        "stand_in_nodes": stand_in_nodes,
    }
    record |= hashes.for_record(catalog.find(name), record.get("program", ""))
    if place.upper().startswith("GPU") and is_simulated(record["hardware"]):
        raise ValueError(f'{record["hardware"]} is no GPU. Its place is "Simulated GPUs".')
    path = FOLDER / name / (re.sub(r"\W+", "-", place.lower()) + ".json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")

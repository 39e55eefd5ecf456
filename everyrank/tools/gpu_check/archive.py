"""The archive: a zip file with ``report.json`` and a log for each program or benchmark."""

import json
import zipfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from everyrank.common.files import replacing
from everyrank.errors import BadInput
from everyrank.tools.gpu_check import privacy
from everyrank.tools.gpu_check.machine import Machine

FORMAT = 1
REPORT = "report.json"
#: "partial" is a failure after which something less was still run or measured.
STATUSES = ("passed", "CPU only", "partial", "failed", "missing package", "not run")


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    #: One line: how it ran, or why it did not.
    note: str
    #: A program's ``run.json`` or a benchmark's rows, with the hashes of what ran.
    record: dict[str, Any] | None = None
    #: What ``--flags`` added.
    flags: list[str] = field(default_factory=list)
    seconds: float = 0

    def __str__(self) -> str:
        return f"{self.status:16}{self.name:20}{self.seconds:4.0f} s  {self.note}"


class Archive:
    """It is whole on the disk at every moment, and names what has not finished as "not run"."""

    def __init__(self, path: Path, machine: Machine, names: Iterable[str]) -> None:
        _create(path)
        self.path, self.machine = path, machine
        self.date = datetime.now(UTC).date().isoformat()
        self.results = {name: Result(name, "not run", "the check was stopped") for name in names}
        self.logs: dict[str, str] = {}
        self._write()

    def add(self, result: Result, log: str) -> Result:
        """Returns the result as it was saved, without this machine's names."""
        record = result.record
        if record and "metrics" in record:  # the one part of a run.json that is free in form
            record = record | {"metrics": privacy.redact_all(record["metrics"])}
        note, flags = privacy.redact(result.note), privacy.redact_all(result.flags)
        self.results[result.name] = replace(result, note=note, record=record, flags=flags)
        if log:
            self.logs[result.name] = privacy.redact(log)
        self._write()
        return self.results[result.name]

    @property
    def passed(self) -> bool:
        return all(result.status in ("passed", "CPU only") for result in self.results.values())

    def tally(self) -> str:
        counts = Counter(result.status for result in self.results.values())
        return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])

    def report(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "date": self.date,
            "machine": asdict(self.machine),
            "results": [asdict(result) for result in self.results.values()],
        }

    def _write(self) -> None:
        try:
            with (
                replacing(self.path) as partial,
                zipfile.ZipFile(partial, "x", zipfile.ZIP_DEFLATED) as archive,
            ):
                archive.writestr(REPORT, json.dumps(self.report(), indent=2))
                for name, log in self.logs.items():
                    archive.writestr(f"logs/{name}.log", log)
        except OSError as error:
            raise BadInput(f"--out: {error}") from None


def _create(path: Path) -> None:
    """Take the name in one step, so that it is no link's, and two checks cannot both have it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    except FileExistsError as error:
        raise BadInput(f"{error.filename} exists already. Choose another --out.") from None
    except OSError as error:
        raise BadInput(f"--out: {error}") from None

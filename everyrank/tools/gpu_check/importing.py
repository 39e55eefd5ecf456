"""Turning archives into files under records/. An archive may come from anyone.

Nothing is unpacked. Only ``report.json`` is read, and no path is taken from it.
"""

import json
import math
import os
import re
import shlex
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from everyrank import catalog
from everyrank.catalog import hashes
from everyrank.common.files import replacing
from everyrank.errors import BadInput
from everyrank.tools.gpu_check import benchmarks, schedule
from everyrank.tools.gpu_check.archive import FORMAT, REPORT, STATUSES

MAX_ARCHIVE_BYTES = 32 * 2**20
MAX_REPORT_BYTES = 4 * 2**20
MAX_RECORD_BYTES = 2**17
#: The folder under records/ for the benchmarks.
BENCHMARKS = "benchmarks"

#: What each key holds: a type, or a pattern for a string.
Schema = Mapping[str, Any]
_ANY_RECORD: Schema = {
    "date": r"\d{4}-\d\d-\d\d",
    "torch": r"[\w.+-]{1,60}",
    "hardware": r"\d{1,3} × [\w .,()/+-]{1,80}",
    "source_hash": r"[0-9a-f]{16}",
}
_RUN: Schema = {
    "status": "passed",
    "device": "cuda",
    "backend": "nccl|gloo",
    "world_size": int,
    "checks": list,
}
_OPTIONAL: Schema = {"steps": int, "default_steps": int, "shared_gpu": bool}
#: The first archives had only ``source_hash``.
_PACKAGE_HASH: Schema = {"package_hash": _ANY_RECORD["source_hash"]}


def import_archives(paths: Sequence[Path], folder: Path) -> int:
    """Write nothing unless every archive is valid, and would replace only earlier records.

    Of two like records, the last is kept.
    """
    if not folder.is_dir():
        raise BadInput(f"there is no folder {folder}. Import in a checkout, or give --records.")
    results = [result for path in paths for result in read(path)]
    for result in results:
        if result["record"]:
            _earlier_record(result["name"], folder / _file(result["name"], result["record"]))
    for result in results:
        if result["record"]:
            outcome = _save(result["name"], result["record"], folder)
        else:
            outcome = "no record"
        if result["status"] != "passed":
            outcome += f" ({_printable(result['note'])})"
        print(f"{result['status']:16}{result['name']:20}{outcome}")
    return 0


def read(path: Path) -> list[dict[str, Any]]:
    """The archive's results, each with its ``record`` as it is to be saved, or with None."""
    try:
        report = _report(path)
        _require(report, {"format": int, "machine": dict, "results": list}, REPORT)
        if report["format"] != FORMAT:
            raise BadInput(f"its format is {report['format']}, and this version reads {FORMAT}.")
        _require(report["machine"], {"hardware": str, "nccl": r"[\w.]{1,20}"}, "machine")
        _refuse_simulated(report["machine"]["hardware"])
        return [_result(result, report["machine"]) for result in report["results"]]
    except BadInput as error:
        raise BadInput(f"{path}: {error} Nothing was imported.") from None


def _report(path: Path) -> Any:
    def finite(text: str) -> float:
        if not math.isfinite(float(text)):
            raise ValueError(f"{text[:20]} is not a finite number")
        return float(text)

    try:
        if path.stat().st_size > MAX_ARCHIVE_BYTES:
            raise BadInput(f"it is over the limit of {MAX_ARCHIVE_BYTES >> 20} MiB.")
        with zipfile.ZipFile(path) as archive:
            member = archive.getinfo(REPORT)
            # zipfile expands the other methods whole, however little is read.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise BadInput(f"{REPORT} is compressed in a way that gpu-check does not use.")
            with archive.open(member) as file:
                content = file.read(MAX_REPORT_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read it: {error.strerror or error}.") from None
    except KeyError:
        raise BadInput(f"it has no {REPORT}. If it holds another zip file, unpack it.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        raise BadInput("it is not a zip file, or it is damaged.") from None
    if len(content) > MAX_REPORT_BYTES:
        raise BadInput(f"{REPORT} is over the limit of {MAX_REPORT_BYTES >> 20} MiB.")
    try:
        return json.loads(content, parse_float=finite, parse_constant=finite)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{REPORT} is not JSON: {error}.") from None


def _require(value: Any, schema: Schema, where: str) -> None:
    if not isinstance(value, dict):
        raise BadInput(f"{where} is not an object.")
    for key, kind in schema.items():
        found = value.get(key)
        if isinstance(kind, str):
            valid = isinstance(found, str) and bool(re.fullmatch(kind, found, re.ASCII))
        else:
            valid = type(found) is kind
        if not valid:
            raise BadInput(f'in {where}, "{key}" cannot be {json.dumps(found)[:40]}.')


def _present(schema: Schema, record: dict[str, Any]) -> Schema:
    return {key: kind for key, kind in schema.items() if key in record}


def is_simulated(hardware: str) -> bool:
    """By the GPUs' name. In the first archives, the simulator's was "Stand-in GPU"."""
    return bool(re.search("simulated|stand-in", hardware, re.IGNORECASE))


def _refuse_simulated(hardware: str) -> None:
    if is_simulated(hardware):
        raise BadInput("it was made on simulated GPUs, which never count as a GPU run.")


def _result(result: Any, machine: dict[str, Any]) -> dict[str, Any]:
    schema = {"name": r"\w{1,60}", "status": "|".join(STATUSES), "note": str, "flags": list}
    _require(result, schema, "a result")
    name, record = result["name"], result.get("record")
    if not any(name in names for names in schedule.contents().values()):
        raise BadInput(f"there is no program or benchmark {name!r} in this version.")
    if record is None or name == "doctor" or result["status"] not in ("passed", "partial"):
        return result | {"record": None}
    where = f"the record of {name}"
    _require(record, _ANY_RECORD, where)
    _require(record, _present(_PACKAGE_HASH, record), where)
    _refuse_simulated(record["hardware"])
    if len(json.dumps(record)) > MAX_RECORD_BYTES:
        raise BadInput(f"{where} is over the limit of {MAX_RECORD_BYTES >> 10} KiB.")
    if name in benchmarks.BENCHMARKS:
        return result | {"record": _benchmark(name, record, where)}
    return result | {"record": _run(result, machine, where)}


def _benchmark(name: str, record: dict[str, Any], where: str) -> dict[str, Any]:
    _require(record, {"rows": list}, where)
    for row in record["rows"]:
        _require(row, {"measure": r"[\w ,:.-]{1,200}", "ours": float}, where)
        if row.setdefault("baseline", None) is not None:
            _require(row, {"baseline": float}, where)
        if row["ours"] <= 0 or (row["baseline"] is not None and row["baseline"] <= 0):
            raise BadInput(f"in {where}, a figure is not above 0.")
    keys = (*_ANY_RECORD, *_present(_PACKAGE_HASH, record), "rows")
    return {"benchmark": name} | {key: record[key] for key in keys}


def _run(result: dict[str, Any], machine: dict[str, Any], where: str) -> dict[str, Any]:
    record = result["record"]
    _require(record, {**_RUN, **_present(_OPTIONAL, record), "program": result["name"]}, where)
    for check in record["checks"]:
        _require(check, {"name": str, "passed": bool}, where)
    if not record["checks"] or not all(check["passed"] for check in record["checks"]):
        raise BadInput(f"{where} is of a run that did not pass its checks.")
    sentences = []
    if result["status"] == "partial":
        sentences.append(
            "It failed with several NCCL ranks on one GPU. This run had one rank, so nothing "
            "crossed between ranks."
        )
    if result["flags"]:
        sentences.append(f"Run with {_printable(shlex.join(map(str, result['flags'])))}.")
    return record | {
        "place": f"GPU, {record['hardware']}",
        "summary": " ".join(sentences) or None,
        "versions": {"NCCL": machine["nccl"]} if record["backend"] == "nccl" else {},
        "validated_only": False,
        "stand_in": False,
        "stand_in_nodes": False,
    }


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text[:300])


def _file(name: str, record: dict[str, Any]) -> Path:
    """One file for each kind of machine, so that a reader's T4 does not replace an H100."""
    machine = re.sub(r"[^a-z0-9]+", "-", record["hardware"].lower()).strip("-")
    if name in benchmarks.BENCHMARKS:
        return Path(BENCHMARKS, f"{name}-{machine}.json")
    return Path(name, f"gpu-{machine}.json")


def _earlier_record(name: str, path: Path) -> dict[str, Any] | None:
    """What an earlier import left at ``path``. Anything else there is refused."""
    if os.path.lexists(path.parent) and not path.parent.is_dir():
        raise BadInput(f"{path.parent} is not a folder. Move it away. Nothing was imported.")
    if not os.path.lexists(path):
        return None
    kind = "benchmark" if name in benchmarks.BENCHMARKS else "program"
    with suppress(OSError, ValueError, BadInput):
        record = json.loads(path.read_bytes())
        _require(record, {**_ANY_RECORD, kind: name}, path.name)
        if not path.is_symlink():
            return dict(record)
    raise BadInput(
        f"{path} exists, and is no record that gpu-check wrote. Move it away. Nothing was imported."
    )


def _save(name: str, record: dict[str, Any], folder: Path) -> str:
    if name in benchmarks.BENCHMARKS:
        current = benchmarks.record_hashes(name)
    else:
        current = hashes.for_record(catalog.find(name))
    file, stale = _file(name, record), hashes.age(record, current) == "out of date"
    earlier = _earlier_record(name, folder / file)
    if stale and earlier and hashes.age(earlier, current) != "out of date":
        return f"out of date, so {file.as_posix()} stays as it is"
    try:
        (folder / file).parent.mkdir(exist_ok=True)
        with replacing(folder / file) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise BadInput(f"--records: {error}") from None
    return file.as_posix() + (", out of date: the program has changed since" if stale else "")

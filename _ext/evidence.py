"""Where each program has run, from the build's own runs and the files in records/."""

import json
from dataclasses import dataclass
from typing import Any

from _ext import layout
from everyrank.catalog import Program, hashes
from everyrank.common.wording import counted
from everyrank.tools.gpu_check.importing import is_simulated

SIMULATED = "Simulated GPUs"
#: The order of a stamp's lines, and the columns of the status table.
PLATFORMS = ("CPU", "GPU", SIMULATED, "Two nodes", "Slurm", "Kubernetes", "Ray", "SageMaker")
#: Each with its words in a table. A platform shows the first of these that one of its records has.
STATES = {
    "failed": "failed",
    "passed": "ran",
    "stand-in-nodes": "stand-in nodes",
    "stand-in": "stand-in service",
    "simulated": "simulated",
    "validated": "validated",
    "stale": "out of date",
    "absent": "not run",
}
#: What a reader must know of a record before its result.
_CAVEATS = {
    "stand-in-nodes": "Real software on stand-in nodes, all on one machine.",
    "stand-in": "On a stand-in, not the service itself.",
    "simulated": "A simulation on CPUs, which cannot show speed, real memory use, real kernels' "
    "rounding, races between streams or NCCL's transports.",
    "validated": "Validated only, with no job run.",
}


@dataclass(frozen=True)
class Evidence:
    """Its texts may come from a reader's file. Each is one line, and none is markup."""

    #: The program that made it and, if that is a recipe, the trainer that it ran.
    programs: tuple[str, ...]
    place: str
    state: str
    #: For a page's stamp.
    brief: str
    #: For the lists of records. Empty if this is no record.
    full: str = ""

    @property
    def platform(self) -> str:
        return self.place.partition(",")[0].strip()


def _line(*parts: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in " ".join(parts)).split())


def _length(record: dict[str, Any]) -> str:
    steps, default = record.get("steps", 0), record.get("default_steps", 0)
    if not steps:
        return ""
    if steps < default:
        return f"a run cut short to {steps:,} of {default:,} steps"
    return f"a run of {counted(steps, 'step')}"


def _outcome(record: dict[str, Any], earlier_package: bool = False) -> str:
    """What ran, and then on what and when."""
    setting = [f"{name} {version}" for name, version in record.get("versions", {}).items()]
    length, result = _length(record), ""
    if "checks" in record:
        ranks, checks = record["world_size"], record["checks"]
        result = (
            f"{sum(check['passed'] for check in checks)} of {len(checks)} checks passed on "
            f"{counted(ranks, 'rank')} over {record['backend']}"
        )
        result += f", in {length}." if length else "."
    elif length:
        result = f"It was {length}."
    if record.get("shared_gpu"):
        result += " Several ranks shared one GPU."
    if "checks" in record or record.get("device") == "cuda":
        setting.append(record["hardware"])
    if "torch" in record:
        setting.append(f"torch {record['torch']}")
    setting.append(record["date"])
    if earlier_package:
        setting.append("with an earlier package")
    return _line(result, ", ".join(setting) + ".")


def _kind(record: dict[str, Any]) -> str:
    if record["place"].startswith(SIMULATED) or is_simulated(record["hardware"]):
        return "simulated"
    if record.get("validated_only"):
        return "validated"
    if record.get("stand_in"):
        return "stand-in"
    return "stand-in-nodes" if record.get("stand_in_nodes") else "passed"


def from_record(program: Program, record: dict[str, Any]) -> Evidence:
    kind, place = _kind(record), _line(record["place"])
    if kind == "simulated" and place.startswith("GPU"):
        place = SIMULATED
    age = hashes.age(record, hashes.for_record(program, record.get("program", "")))
    state, warning = kind, ""
    if age == "out of date":
        state, warning = "stale", "Out of date: the program has changed since this."
    elif record.get("status", "passed") != "passed":
        state, warning = "failed", "The run did not pass."
    start = _line(warning, _CAVEATS.get(kind, ""))
    outcome = _outcome(record, earlier_package=age == "earlier package")
    full = _line(start, record.get("summary") or "", outcome)
    brief = _line(start, outcome) if "checks" in record else full
    return Evidence((program.name, record.get("program", program.name)), place, state, brief, full)


def read_records(programs: list[Program]) -> list[Evidence]:
    return [
        from_record(program, json.loads(path.read_bytes()))
        for program in programs
        for path in sorted(layout.records_folder(program).glob("*.json"), key=lambda p: p.stem)
    ]


def by_platform(program: Program, records: list[Evidence]) -> dict[str, list[Evidence]]:
    """All that is known of the program on each platform, in the order of ``STATES``."""

    def absent(place: str, sentence: str) -> list[Evidence]:
        return [Evidence((program.name,), place, "absent", sentence)]

    found = {"CPU": absent("CPU", "Not run for this build.")}
    if program.is_template:
        found["CPU"] = absent("CPU", "This page only shows the source. The tests run it.")
    elif own := layout.own_run(program):
        found["CPU"] = [Evidence((program.name,), "CPU", "passed", _outcome(own))]
    mine = (record for record in records if program.name in record.programs)
    for record in sorted(mine, key=lambda record: list(STATES).index(record.state)):
        found.setdefault(record.platform, []).append(record)
    why = "needs no GPU, and uses none" if program.is_cpu_only else "has not run on a GPU"
    found.setdefault("GPU", absent("GPU", f"This program {why}."))
    if program.is_recipe:
        found.setdefault("Cloud", absent("Cloud", "This recipe has not run in a cloud."))
    return {name: found[name] for name in (*PLATFORMS, *found) if name in found}

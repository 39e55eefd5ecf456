"""Findings, and the report that they make up, as text or JSON."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from everyrank.common.wording import beside, counted

CHECKS = (
    "start",
    "rendezvous",
    "layout",
    "versions",
    "devices",
    "shm",
    "open_files",
    "interface",
    "storage",
    "links",
    "collectives",
    "bandwidth",
    "speed",
)
_LABELS = {"ok": "ok", "warning": "WARN", "failure": "FAIL", "skipped": "-"}


@dataclass(frozen=True)
class Finding:
    check: str
    status: str  # a key of _LABELS
    message: str
    fix: str | None = None
    #: The ranks that it is about. Empty if it is about the job as a whole.
    ranks: list[int] = field(default_factory=list)


def ok(check: str, message: str) -> Finding:
    return Finding(check, "ok", message)


def skipped(check: str, reason: str) -> Finding:
    return Finding(check, "skipped", reason)


def warning(check: str, message: str, fix: str, ranks: Iterable[int] = ()) -> Finding:
    return Finding(check, "warning", message, fix, sorted(set(ranks)))


def failure(check: str, message: str, fix: str, ranks: Iterable[int] = ()) -> Finding:
    return Finding(check, "failure", message, fix, sorted(set(ranks)))


def failed(findings: Iterable[Finding]) -> bool:
    return any(finding.status == "failure" for finding in findings)


def clauses(texts: Iterable[str], most: int = 6) -> str:
    """``listed``, for texts that have commas of their own. It stays short on a thousand nodes."""
    texts = list(texts)
    rest = [f"and {len(texts) - most} more"] if len(texts) > most else []
    return "; ".join([*texts[:most], *rest])


def by_value(values: Mapping[int, Any]) -> dict[Any, list[int]]:
    """The ranks that have each value, the most common value first."""
    groups: dict[Any, list[int]] = {}
    for rank, value in sorted(values.items()):
        groups.setdefault(value, []).append(rank)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def size(nbytes: float) -> str:
    unit, name = (2**30, "GiB") if nbytes >= 2**30 else (2**20, "MiB")
    return f"{nbytes / unit:,.{int(nbytes < 10 * unit)}f} {name}"


@dataclass
class Report:
    launcher: str
    world_size: int
    #: The rank that wrote it.
    rank: int
    device: str | None = None
    backend: str | None = None
    seconds: float = 0
    findings: list[Finding] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    ranks: list[dict[str, Any]] = field(default_factory=list)
    #: Whether rank 0 has these findings too. A rank that is cut off has to speak for itself.
    agreed: bool = False

    @property
    def passed(self) -> bool:
        return not failed(self.findings)

    def all_findings(self) -> list[Finding]:
        reached = {"start", *(finding.check for finding in self.findings)}
        rest = [skipped(c, "not run, after a failure") for c in CHECKS if c not in reached]
        return sorted([*self.findings, *rest], key=lambda finding: CHECKS.index(finding.check))

    def verdict(self) -> str:
        if checks := [f.check for f in self.all_findings() if f.status == "failure"]:
            return f"Failed: {', '.join(dict.fromkeys(checks))}."
        warnings = sum(finding.status == "warning" for finding in self.findings)
        return f"Passed, with {counted(warnings, 'warning')}." if warnings else "Passed."

    def as_json(self) -> str:
        fields = asdict(self) | {"findings": [asdict(f) for f in self.all_findings()]}
        del fields["agreed"]
        return json.dumps({"format": 1, "passed": self.passed, **fields}, allow_nan=False)

    def as_text(self) -> str:
        where = f" on {self.device} over {self.backend}" if self.device else ""
        voice = "" if self.agreed else f", as rank {self.rank} saw it"
        lines = [f"doctor: {counted(self.world_size, 'rank')}{where} ({self.launcher}){voice}"]
        for finding in self.all_findings():
            lines.append(_wrap(f"{_LABELS[finding.status]:6}{finding.check:13}", finding.message))
            if finding.fix:
                lines.append(_wrap(f"{'Fix: ':>24}", finding.fix))
        return "\n".join([*lines, f"{self.verdict()} It took {self.seconds:g} s."])


def _wrap(head: str, text: str) -> str:
    return beside(head, "".join(c if c.isprintable() else " " for c in text), 100)

"""Running the commands of one program or benchmark, within its time, and keeping their output."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any

import psutil

from everyrank import catalog
from everyrank.tools.gpu_check.machine import Machine

#: Bytes kept from each end of a long log.
_KEPT = 30_000


@dataclass(frozen=True)
class Completed:
    #: The exit status, or None if the command was ended from here.
    status: int | None
    output: str
    #: What went wrong, in one line.
    error: str
    #: The ``run.json``, if a program wrote one.
    record: dict[str, Any] = field(default_factory=dict)


@dataclass
class Runner:
    machine: Machine
    #: An empty folder, which is deleted afterwards.
    scratch: Path
    #: What ``--flags`` adds.
    flags: list[str]
    #: The seconds that one command may take.
    limit: float
    #: When the part ends, by ``time.monotonic``.
    deadline: float
    stop: Event
    log: list[str] = field(default_factory=list)

    @property
    def out_of_time(self) -> bool:
        return self.stop.is_set() or time.monotonic() >= self.deadline

    @property
    def rank_timeout(self) -> int:
        """A rank that is stuck should be named by the command, before it is ended from here."""
        return max(1, round(self.limit / 3))

    def python(self, *arguments: object, **variables: str) -> Completed:
        words = list(map(str, arguments))
        env = {"NCCL_DEBUG": "WARN", **os.environ, "PYTHONUNBUFFERED": "1", **variables}
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):  # a pod's, and not ours
            env.pop(name, None)
        if catalog.PACKAGE.parent == catalog.ROOT:  # a checkout need not be installed
            paths = [str(catalog.ROOT), *env.get("PYTHONPATH", "").split(os.pathsep)]
            env["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in paths if path)
        began, file = time.monotonic(), self.scratch / "output"
        with file.open("wb") as output:
            process = psutil.Popen(
                [sys.executable, *words],
                cwd=self.scratch,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        while (status := process.poll()) is None:
            if self.out_of_time or time.monotonic() > began + self.limit:
                _kill_with_descendants(process)
                break
            time.sleep(0.02)
        text, seconds = _read(file), time.monotonic() - began
        if status is None:
            cause = "the check was stopped" if self.stop.is_set() else "its time was up"
            ending = error = f"ended after {seconds:.0f} s, because {cause}"
        else:
            ending = f"exit status {status} after {seconds:.0f} s"
            error = (_error_line(text) or ending) if status else ""
        self.log.append(f"$ python {shlex.join(words)}\n{text}[{ending}]\n")
        return Completed(status, text, error)

    def program(self, program: catalog.Program, *flags: object) -> Completed:
        """Run it on CUDA, in a new ``--out``."""
        out = self.scratch / f"run-{len(self.log)}"
        common = ("--device", "cuda", "--timeout", self.rank_timeout, "--out", out)
        done = self.python(program.main, *common, *flags)
        file = out / "run.json"
        if done.status != 0:
            for path in [*sorted(out.rglob("*.log"))[:16], *out.glob(file.name)]:
                self.log.append(f"--- {path.relative_to(out)}\n{_read(path)}")
        record = json.loads(file.read_bytes()) if file.exists() else {}
        return Completed(done.status, done.output, done.error, record)


def _kill_with_descendants(process: psutil.Popen) -> None:
    """Ranks leave their launcher's process group, so a signal to the group would miss them."""
    family: list[psutil.Process] = [process]
    with suppress(psutil.NoSuchProcess):
        family += process.children(recursive=True)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def _read(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_KEPT)
        if (cut := path.stat().st_size - 2 * _KEPT) > 0:
            file.seek(cut, os.SEEK_CUR)
            content += f"\n[{cut:,} bytes left out]\n".encode()
        return (content + file.read(_KEPT)).decode(errors="replace")


def _error_line(output: str) -> str:
    """The program's own message, or else the last exception."""
    own = re.findall(r"^error: (.+)", output, re.M)
    lines = own or re.findall(r"\b[\w.]*(?:Error|Exception): .+", output)
    return lines[-1].strip()[:500] if lines else ""

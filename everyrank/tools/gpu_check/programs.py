"""Running a program, the template or ``doctor`` on the GPUs that there are.

No list here says what a program needs. It refuses what it cannot do, and names what it can.
"""

import json
import re
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from everyrank.catalog import Program, hashes
from everyrank.common.wording import counted
from everyrank.tools.gpu_check.archive import Result
from everyrank.tools.gpu_check.runner import Completed, Runner

REFUSED = 2
_NO_PACKAGE = re.compile(r"pip install|No module named '\w+'")


def ranks_on_gpus(record: dict[str, Any]) -> int:
    if "ranks_on_gpus" in record["metrics"]:  # a driver whose ranks are torchrun's counts them
        return record["metrics"]["ranks_on_gpus"]
    return max((sum(map(bool, launch["gpu_bytes"])) for launch in record["launches"]), default=0)


def failure(name: str, error: str) -> Result:
    return Result(name, "missing package" if _NO_PACKAGE.search(error) else "failed", error)


def check_program(program: Program, runner: Runner) -> Result:
    done, shared = _on_several_ranks(program, runner)
    if done.status == REFUSED and "CPU only" in done.error:
        return Result(program.name, "CPU only", "it uses no GPU")
    if not (error := _fault(done, ranks=2)):
        return _with_record(program, done.record, "passed", _placement(done.record))
    if not shared or _NO_PACKAGE.search(error):
        return failure(program.name, error)
    error = f"with --share-gpus: {error.rstrip('.')}."
    alone = runner.program(program, "--nproc", 1, *runner.flags)
    if alone.status == REFUSED:
        return failure(program.name, f"{error} It cannot run on one rank.")
    if second := _fault(alone, ranks=1):
        return failure(program.name, f"{error} On one rank: {second}")
    return _with_record(program, alone.record, "partial", f"{error} It passed on one NCCL rank.")


def _on_several_ranks(program: Program, runner: Runner) -> tuple[Completed, bool]:
    """The first run that it does not refuse, and whether that had ``--share-gpus``.

    Ranks that can share a GPU over gloo do so, as they do for a reader who gives no flag.
    """
    gpus = runner.machine.gpus
    ranks, share = 4 if gpus >= 4 else 2, False
    tried = set()
    while (ranks, share) not in tried:
        tried.add((ranks, share))
        flags = ["--nproc", ranks, *(["--share-gpus"] if share else [])]
        done = runner.program(program, *flags, *runner.flags)
        if done.status != REFUSED:
            break
        offer = done.error.partition("It can use")[2]
        if sizes := [size for size in map(int, re.findall(r"\d+", offer)) if size >= 2]:
            ranks = max((size for size in sizes if size <= gpus), default=min(sizes))
        elif "NCCL" in done.error:
            share = True
    return done, share


def _fault(done: Completed, ranks: int) -> str:
    """Why this is no passing run on GPUs, or nothing if it is one."""
    if done.status != 0:
        return done.error
    if (done.record.get("status"), done.record.get("device")) != ("passed", "cuda"):
        return "its run.json does not show a passing run on CUDA"
    if (used := ranks_on_gpus(done.record)) < ranks:
        return f"only {used} of its ranks used GPU memory"
    return ""


def _placement(record: dict[str, Any]) -> str:
    sharing = ", sharing a GPU" if record.get("shared_gpu") else ""
    return f"{counted(record['world_size'], 'rank')} over {record['backend']}{sharing}"


def _with_record(program: Program, record: dict[str, Any], status: str, note: str) -> Result:
    return Result(program.name, status, note, record | hashes.for_record(program))


def check_template(program: Program, runner: Runner) -> Result:
    """A plain torchrun script writes no ``run.json``, so the record is made from its output."""
    from everyrank.launch import store
    from everyrank.runtime.checks import Check  # these import torch

    ranks = min(2, runner.machine.gpus)
    # --standalone would listen on every interface.
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", ranks]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", runner.scratch / "rendezvous"]
    torchrun += ["--rdzv-conf", "store_type=file", "--local-addr", store.LOOPBACK]
    flags = ["--init-method", (runner.scratch / "store").as_uri(), *runner.flags]
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", **store.loopback_variables()}
    done = runner.python(*torchrun, program.main, *flags, **variables)
    losses = re.findall(r"held-out loss (\S+)", done.output)
    if done.status != 0 or not losses or "on cuda over nccl" not in done.output:
        return failure(program.name, done.error or "it did not train on CUDA over NCCL")
    check = Check("held-out loss", float(losses[-1]), "<=", 3)
    if not check.passed:
        return failure(program.name, f"its held-out loss is {losses[-1]}")
    record = {
        "program": program.name,
        "status": "passed",
        "date": datetime.now(UTC).date().isoformat(),
        "torch": runner.machine.torch,
        "hardware": runner.machine.hardware,
        "device": "cuda",
        "backend": "nccl",
        "world_size": ranks,
        "checks": [asdict(check) | {"passed": check.passed}],
    }
    return _with_record(program, record, "passed", _placement(record))


def check_doctor(runner: Runner) -> Result:
    timeout = min(runner.rank_timeout, 3600)  # the most that doctor takes
    flags = ("--device", "cuda", "--timeout", timeout, "--json", *runner.flags)
    done = runner.python("-m", "everyrank", "doctor", *flags)
    if not (lines := re.findall(r'^\{"format".+', done.output, re.M)):
        return failure("doctor", done.error or "it printed no report")
    report = json.loads(lines[-1])
    if faults := [f["message"] for f in report["findings"] if f["status"] == "failure"]:
        return failure("doctor", "; ".join(faults))
    return Result("doctor", "passed", _placement(report))

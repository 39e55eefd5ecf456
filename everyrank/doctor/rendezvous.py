"""How the probes talk: through the job's key-value store, which works where collectives do not.

In each stage, every rank does some work and stores the result. Rank 0 judges the results, and
publishes a verdict. So all ranks have the same findings, and take the same next step.
"""

import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from everyrank.common.wording import counted, name_ranks
from everyrank.doctor import network
from everyrank.doctor.jobs import RankInfo
from everyrank.doctor.report import Finding, by_value, clauses, failed, failure, ok
from everyrank.doctor.supervisor import GRACE
from everyrank.launch import store as stores

_TOKENS = "everyrank/doctor/tokens"


class Ended(Exception):
    """The checks cannot go on. ``agreed`` says whether rank 0 knows why."""

    def __init__(self, *findings: Finding, agreed: bool = False) -> None:
        self.findings, self.agreed = findings, agreed


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    #: What every rank needs for the stages that follow.
    result: Any = None
    metrics: dict[str, Any] = field(default_factory=dict)
    final: bool = False


def attempt(work: Callable[[], Any], seconds: float) -> dict[str, Any]:
    """``{"value": ...}`` or ``{"error": text}``. Stuck work is left behind in its thread."""
    outcomes: list[dict[str, Any]] = []

    def run() -> None:
        try:
            outcomes.append({"value": work()})
        except Exception as error:
            text = " ".join(str(error).split("Exception raised from")[0].split())
            outcomes.append({"error": text[:300] or type(error).__name__})

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return outcomes[0] if outcomes else {"error": f"no answer within {seconds:g} s"}


def polling(seconds: float) -> Iterator[None]:
    """A loop that ends with one more turn after the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while time.monotonic() < deadline:
        yield
        time.sleep(pause := min(pause * 1.3, 0.2))
    yield


class Rendezvous:
    store: dist.Store

    def __init__(self, job: RankInfo, emit: Callable[..., None]) -> None:
        self.job, self.emit = job, emit
        self.name = ""  # of this rendezvous. torchrun's store still holds the keys of earlier ones
        self.present = 0  # how many ranks came
        self.step = 0  # counts the stages, each of which has its own keys

    def open(self) -> None:
        """Reach the store, and see that every rank is there, once."""
        job = self.job
        self.emit(stage=("rendezvous", 2 * job.timeout + 4 * GRACE))
        reached = attempt(self._connect, job.timeout + GRACE)
        if "error" in reached:
            raise Ended(
                failure(
                    "rendezvous",
                    f"rank {job.rank} found no store at {job.address}:{job.port}: "
                    + reached["error"],
                    "Set MASTER_ADDR to an address of rank 0's node that every node can reach, and "
                    "MASTER_PORT to a free port that the firewall lets through. See that rank 0 "
                    "starts within --timeout of the others.",
                    [job.rank],
                )
            )
        self.store = reached["value"]
        with self._reporting_lost_store("rendezvous"):
            token = secrets.token_hex(8)
            identity = json.dumps([job.rank, job.world_size, socket.gethostname()])
            self._add_line(_TOKENS, token)
            if job.rank == 0:
                self.name = f"everyrank/doctor/{token}"
                self._publish(self._check_membership(token, identity))
            else:
                self.store.wait([f"{_TOKENS}/{token}"], timedelta(seconds=job.timeout + GRACE))
                self.name = self._lines(f"{_TOKENS}/{token}")[0]
                self._add_line(f"{self.name}/arrivals", identity)
            self._receive()

    def stage(
        self,
        check: str,
        work: Callable[[], Any],
        judge: Callable[[dict[int, Any]], Verdict],
        fix: str,
        explain: Callable[[str], str] = str,
        essential: bool = True,
        only: Container[int] | None = None,
    ) -> Verdict:
        """Do ``work`` on every rank, or ``only`` those, and let ``judge`` give the verdict.

        If the work raises or is stuck anywhere, the verdict is a failure with ``fix``, and it is
        the last one if the stage is ``essential``.
        """
        job = self.job
        self.emit(stage=(check, 2 * job.timeout + 4 * GRACE))
        self.step += 1
        deadline = time.monotonic() + job.timeout + GRACE
        outcome = attempt(work, job.timeout) if only is None or job.rank in only else {}
        if "error" in outcome:
            outcome["error"] = explain(outcome["error"])
        with self._reporting_lost_store(check):
            self._add_line(f"{self.name}/{self.step}/results", json.dumps([job.rank, outcome]))
            if job.rank == 0:
                outcomes = self._collect(deadline - time.monotonic())
                verdict = self._silence(check, outcomes) or _errors(check, outcomes, fix, essential)
                values = {rank: o["value"] for rank, o in outcomes.items() if "value" in o}
                self._publish(verdict or judge(values))
            return self._receive()

    def leave(self) -> None:
        """Wait until every report is printed, and until the port is free for the real job."""
        job = self.job
        ours = not job.served and not job.store_file
        with suppress(RuntimeError):  # the store has closed
            if self.present:
                self.store.add(f"{self.name}/left", 1)
                for _ in polling(GRACE):
                    gone = self.store.add(f"{self.name}/left", 0) >= self.present
                    if gone and (job.rank == 0 or not ours):
                        return

    def _connect(self) -> dist.Store:
        job, timeout = self.job, timedelta(seconds=self.job.timeout)
        if job.store_file:
            return dist.FileStore(job.store_file, -1)
        serves = job.rank == 0 and not job.served
        # Plain sockets first: they say what is wrong, where the store only says that time is up.
        problem = None
        for _ in polling(job.timeout):
            if not (problem := network.probe_port(job.address, None if serves else job.port)):
                break
        if problem:
            raise ConnectionError(problem)
        if serves:
            return stores.host(job.address, timeout, job.port)
        return dist.TCPStore(job.address, job.port, is_master=False, timeout=timeout)

    def _check_membership(self, token: str, identity: str) -> Verdict:
        """Send this rendezvous's name to each token in the store. Stale tokens never answer."""
        invited: set[str] = set()
        answered: set[str] = set()
        for _ in polling(self.job.timeout):
            for other in set(self._lines(_TOKENS)) - invited:
                self._add_line(f"{_TOKENS}/{other}", self.name)
                invited.add(other)
            for name in set(self._lines(f"{_TOKENS}/{token}")) - answered:  # a second rank 0's too
                self._add_line(f"{name}/arrivals", identity)
                answered.add(name)
            arrivals = [json.loads(line) for line in self._lines(f"{self.name}/arrivals")]
            if len(arrivals) >= self.job.world_size:
                break
        findings = judge_arrivals(arrivals, self.job)
        return Verdict(findings, final=failed(findings))

    def _collect(self, seconds: float) -> dict[int, Any]:
        for _ in polling(seconds):
            lines = self._lines(f"{self.name}/{self.step}/results")
            if len(lines) >= self.job.world_size:
                break
        return dict(sorted(map(json.loads, lines), key=lambda result: result[0]))

    def _silence(self, check: str, outcomes: dict[int, Any]) -> Verdict | None:
        if not (silent := set(range(self.job.world_size)) - set(outcomes)):
            return None
        message = f"{name_ranks(silent)} stopped answering: dead, frozen or cut off"
        fix = "Read the output of those ranks, and their node's kernel log. Replace a node that "
        return Verdict([failure(check, message, fix + "does this again.", silent)], final=True)

    def _publish(self, verdict: Verdict) -> None:
        self.store.set(f"{self.name}/{self.step}/verdict", json.dumps(asdict(verdict)))

    def _receive(self) -> Verdict:
        key = f"{self.name}/{self.step}/verdict"
        self.store.wait([key], timedelta(seconds=self.job.timeout + 2 * GRACE))
        fields = json.loads(self.store.get(key))
        verdict = Verdict(**fields | {"findings": [Finding(**f) for f in fields["findings"]]})
        self.present = self.present or len(self._lines(f"{self.name}/arrivals"))
        self.emit(findings=verdict.findings, metrics=verdict.metrics)
        if verdict.final:
            raise Ended(agreed=True)
        return verdict

    def _add_line(self, key: str, line: str) -> None:
        self.store.append(key, line + "\n")  # type: ignore[attr-defined]

    def _lines(self, key: str) -> list[str]:
        return self.store.get(key).decode().splitlines() if self.store.check([key]) else []

    @contextmanager
    def _reporting_lost_store(self, check: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # all the store's errors are of this kind
            self.present = 0
            other = "rank 0" if self.job.rank else "the store"
            message = f"rank {self.job.rank} lost touch with {other}: {str(error).splitlines()[0]}"
            fix = "Read rank 0's output. If it has none, check its node and the network to it."
            raise Ended(failure(check, message, fix, [0])) from None


def _errors(check: str, outcomes: dict[int, Any], fix: str, final: bool) -> Verdict | None:
    errors = {rank: outcome["error"] for rank, outcome in outcomes.items() if "error" in outcome}
    if not errors:
        return None
    rarest_first = reversed(by_value(errors).items())
    message = clauses((f"{name_ranks(ranks)}: {text}" for text, ranks in rarest_first), 3)
    return Verdict([failure(check, message, fix, errors)], final=final)


def judge_arrivals(arrivals: list[list[Any]], job: RankInfo) -> list[Finding]:
    """``arrivals`` has the rank, the world size and the host of each process that came."""
    hosts: dict[int, list[str]] = {}
    for rank, _, host in arrivals:
        hosts.setdefault(rank, []).append(host)
    if repeats := {rank: names for rank, names in hosts.items() if len(names) > 1}:
        claims = (f"rank {r} is claimed on {' and '.join(names)}" for r, names in repeats.items())
        fix = "Give each process its own RANK, or each node its own --node-rank. Under Slurm, read "
        fix += "SLURM_PROCID inside the task, not in the batch script."
        return [failure("rendezvous", clauses(claims), fix, repeats)]
    if others := {rank: size for rank, size, _ in arrivals if size != job.world_size}:
        sizes = clauses(f"{size} on {name_ranks(r)}" for size, r in by_value(others).items())
        message = f"WORLD_SIZE is {job.world_size} on rank 0, but {sizes}"
        fix = "Set WORLD_SIZE to the number of processes on all nodes together."
        return [failure("rendezvous", message, fix, others)]
    if absent := set(range(job.world_size)) - set(hosts):
        message = f"{name_ranks(absent)} of {job.world_size} did not come within {job.timeout:g} s"
        fix = "Read the output of those ranks. See that they start, with this MASTER_ADDR and "
        fix += "MASTER_PORT, and that WORLD_SIZE is right. Raise --timeout if they start late."
        return [failure("rendezvous", message, fix, absent)]
    place = "on this machine" if job.store_file else f"at {job.address}:{job.port}"
    return [ok("rendezvous", f"{counted(job.world_size, 'rank')} met {place}")]

"""The checks, in their order. Each stage has work for every rank, and a judge on rank 0."""

import os
from functools import partial
from statistics import median_high
from typing import Any

import torch.distributed as dist

from everyrank.common.wording import counted, name_ranks
from everyrank.doctor import facts, network
from everyrank.doctor.machines import Machines
from everyrank.doctor.rendezvous import Rendezvous, Verdict
from everyrank.doctor.report import Finding, clauses, failed, failure, ok, size, skipped, warning
from everyrank.doctor.storage import StorageProbe
from everyrank.doctor.workload import Workload
from everyrank.launch.store import loopback_variables

#: Between nodes, fewer Gbit/s than this get a warning.
SLOW_NETWORK = 0.5
#: How many times slower than the median a rank must be for a warning, and for a failure.
SLOW_RANK = {"cpu": 3.0, "cuda": 1.3}
BROKEN_RANK = 10.0

Plan = dict[str, Any]


def examine(rendezvous: Rendezvous) -> None:
    job = rendezvous.job
    if job.launcher == "alone":
        os.environ.update(loopback_variables())
    elif job.one_machine:  # check its own settings, if it has any
        os.environ.update(loopback_variables() | dict(os.environ))
    rendezvous.open()
    mine: dict[str, Any] = {}
    plan = _machines(rendezvous, mine)
    rendezvous.tell(device=plan["device"], backend=plan["backend"])
    _storage(rendezvous, plan)
    if not plan["reachable"]:
        return
    slowest_link = _links(rendezvous, plan, mine["address"])
    gpu = mine["gpu"]["index"] if plan["device"] == "cuda" else None
    _backend(rendezvous, plan, Workload(job, plan["backend"], gpu), slowest_link)


def _machines(rendezvous: Rendezvous, mine: dict[str, Any]) -> Plan:
    def work() -> dict[str, Any]:
        mine.update(facts.gather(rendezvous.job))
        return mine

    def judge(ranks: dict[int, Any]) -> Verdict:
        machines = Machines(ranks)
        findings = machines.findings()
        nodes = {rank: i for i, node in enumerate(machines.nodes) for rank in node}
        rendezvous.tell(
            ranks=[f | {"node": nodes[r], "cores": len(f["cores"])} for r, f in ranks.items()]
        )
        plan = {
            "device": machines.device,
            "backend": machines.backend,
            "firsts": [node[0] for node in machines.nodes],  # each speaks for its node
            "hosts": [each["host"] for each in ranks.values()],
            "shared": next((f["shared"] for f in ranks.values() if f["shared"]), None),
            "reachable": not failed(f for f in findings if f.check == "interface"),
        }
        return Verdict(findings, plan)

    fix = "Reading the machine's facts failed. Try nvidia-smi and getent hosts $(hostname) on it."
    return rendezvous.stage("devices", work, judge, fix).plan


def _name(plan: Plan, rank: int) -> str:
    return f"rank {rank} ({plan['hosts'][rank]})"


def _storage(rendezvous: Rendezvous, plan: Plan) -> None:
    job, firsts = rendezvous.job, plan["firsts"]
    if not plan["shared"]:
        rendezvous.tell(findings=[skipped("storage", "name a folder with --shared to check it")])
        return
    probe = StorageProbe(job.shared or plan["shared"], rendezvous.name)
    takes_part = job.rank in firsts
    fix = "Create the folder on storage that every node mounts, such as NFS or Lustre, and let "
    fix += "the job's user write there. If it does not answer, the mount is stale."

    def write() -> int | None:
        return probe.write(job.rank) if takes_part else None

    def look() -> list[int]:
        return probe.missing(firsts, min(job.timeout / 2, 30)) if takes_part else []

    def least(free: dict[int, Any]) -> Verdict:
        return Verdict(plan=min(free[rank] for rank in firsts))

    def judge(missing: dict[int, Any]) -> Verdict:
        if blind := {rank: others for rank, others in missing.items() if others}:
            gaps = (f"{_name(plan, r)} misses what {name_ranks(o)} wrote" for r, o in blind.items())
            message = f"{probe.folder} is not shared: {clauses(gaps, 3)}"
            fix = "Mount one volume there on every node, or a checkpoint ends up in pieces."
            most = max(map(len, blind.values()))
            odd = [rank for rank, others in blind.items() if len(others) == most]
            return Verdict([failure("storage", message, fix, odd)])
        message = f"{probe.folder} works on {counted(len(firsts), 'node')}, with {size(free)} free"
        if free < 2**30:
            return Verdict([warning("storage", message, "Make room for the checkpoints.")])
        return Verdict([ok("storage", message)])

    def remove() -> None:
        if takes_part:
            probe.remove(job.rank)

    free = rendezvous.stage("storage", write, least, fix, essential=False).plan
    if free is not None:
        rendezvous.stage("storage", look, judge, fix, essential=False)
    rendezvous.stage("storage", remove, lambda _: Verdict(), fix, essential=False)


def _links(rendezvous: Rendezvous, plan: Plan, address: str) -> str | None:
    """Returns the slowest link, in words."""
    job, firsts = rendezvous.job, plan["firsts"]
    if len(firsts) == 1:
        rendezvous.tell(findings=[skipped("links", "there is only one node")])
        return None
    fix = "Allow all TCP ports between the job's nodes, in both directions, in the firewall, the "
    fix += "security group or the network policy. Check the routes and the MTU."
    patience = min(job.timeout / 2, 15)

    def listen() -> list[Any] | None:
        return [job.rank, address, network.listen(address)] if job.rank in firsts else None

    def call() -> list[list[Any]]:
        return network.blocked_peers(job.rank, listeners, patience) if job.rank in firsts else []

    def judge(calls: dict[int, Any]) -> Verdict:
        addresses = {rank: address for rank, address, _ in listeners}
        if blocked := [(a, b, why) for a in firsts for b, why in calls[a]]:
            texts = (
                f"{_name(plan, a)} cannot reach {_name(plan, b)} at {addresses[b]}: {why}"
                for a, b, why in blocked
            )
            ends = (rank for link in blocked for rank in link[:2])
            return Verdict([failure("links", clauses(texts, 4), fix, ends)], final=True)
        return Verdict()

    listeners = rendezvous.stage(
        "links", listen, lambda ranks: Verdict(plan=[ranks[rank] for rank in firsts]), fix
    ).plan
    rendezvous.stage("links", call, judge, fix)
    links = _time_links(rendezvous, listeners, patience, fix)
    reached = ok("links", f"{len(firsts)} nodes reach each other over TCP")
    rendezvous.tell(findings=[reached], metrics={"links": links})
    worst = min(links, key=lambda link: link["gbit"])
    ends = f"{_name(plan, worst['from'])} to {_name(plan, worst['to'])}"
    return f"{ends}, at {worst['gbit']:.3g} Gbit/s"


def _time_links(
    rendezvous: Rendezvous, listeners: list[list[Any]], patience: float, fix: str
) -> list[dict[str, Any]]:
    """Each node's link to the next. A turn is a stage, so it begins when the last one has ended."""
    rank, nodes = rendezvous.job.rank, len(listeners)

    def time_link(peer: list[Any] | None) -> dict[str, Any] | None:
        if peer is None:
            return None
        return {"from": rank, "to": peer[0], "gbit": network.link_gbit(peer, patience)}

    def collect(results: dict[int, Any]) -> Verdict:
        return Verdict(plan=[link for link in results.values() if link])

    links = []
    for senders in network.turns(nodes):
        peers = {listeners[node][0]: listeners[(node + 1) % nodes] for node in senders}
        links += rendezvous.stage("links", partial(time_link, peers.get(rank)), collect, fix).plan
    return sorted(links, key=lambda link: link["from"])


def _backend(
    rendezvous: Rendezvous, plan: Plan, workload: Workload, slowest_link: str | None
) -> None:
    job = rendezvous.job
    variable = "NCCL_DEBUG" if plan["backend"] == "nccl" else "TORCH_CPP_LOG_LEVEL"
    fix = f"Run again with {variable}=INFO to see the backend's own log, and check the interface "
    fix += "that it picks. If the machines are only slow, raise --timeout."

    def stage(check: str, work: Any, judge: Any) -> None:
        rendezvous.stage(check, work, judge, fix, lambda error: f"in {workload.call}, {error}")

    def collectives() -> dict[str, bool]:
        # A clone, since a connection that waits for a dead rank can carry nothing else.
        own = rendezvous.store.clone()
        return workload.collectives(dist.PrefixStore(f"{rendezvous.name}/group", own))

    def judge_bandwidth(results: dict[int, Any]) -> Verdict:
        nbytes, seconds = results[0]
        gbit = 2 * (job.world_size - 1) / job.world_size * nbytes * 8e-9 / seconds
        finding = bandwidth_finding(gbit, nbytes, slowest_link, job.min_bandwidth)
        return Verdict([finding], metrics={"bandwidth_gbit": gbit, "bandwidth_bytes": nbytes})

    stage("collectives", collectives, judge_collectives)
    if job.world_size > 1:
        stage("bandwidth", workload.bandwidth, judge_bandwidth)
    else:
        rendezvous.tell(findings=[skipped("bandwidth", "there is only one rank")])
    stage("speed", workload.speed, lambda speeds: judge_speeds(speeds, plan))


def judge_collectives(results: dict[int, dict[str, bool]]) -> Verdict:
    fix = "Do not train here: data is corrupted on its way. Check the versions, then leave out "
    fix += "one node at a time to find the one at fault."
    findings = [
        failure("collectives", f"{call} gave a wrong result on {name_ranks(ranks)}", fix, ranks)
        for call in results[0]
        if (ranks := [rank for rank, right in results.items() if not right[call]])
    ]
    return Verdict(findings or [ok("collectives", "right: " + ", ".join(results[0]))])


def bandwidth_finding(gbit: float, nbytes: int, slowest_link: str | None, least: float) -> Finding:
    message = f"an all-reduce of {size(nbytes)} moves {gbit:.3g} Gbit/s through each rank"
    if slowest_link:
        message += f". The slowest TCP link is from {slowest_link}"
    fix = "Check that the job uses the fast interface, that its nodes are in one zone or placement "
    fix += "group, and that nothing else is using them."
    if gbit < least:
        return failure("bandwidth", f"below --min-bandwidth {least:g}: {message}", fix)
    if slowest_link and gbit < SLOW_NETWORK:
        return warning("bandwidth", message, fix)
    return ok("bandwidth", message)


def judge_speeds(speeds: dict[int, Any], plan: Plan) -> Verdict:
    """Only the best tries can fail a rank, because a busy machine hardly changes them."""
    best, mean = ([speed[i] for speed in speeds.values()] for i in (0, 1))
    metrics = {"best_gflops": best, "mean_gflops": mean}
    fix = "Every step waits for the slowest rank. Look there for other processes, a CPU limit or a "
    fix += "hot, throttled GPU (nvidia-smi -q -d PERFORMANCE), or leave that node out."
    limits = ((failure, best, BROKEN_RANK), (warning, mean, SLOW_RANK[plan["device"]]))
    for kind, values, limit in limits:
        typical = median_high(values)
        if slow := {r: typical / v for r, v in enumerate(values) if typical / v > limit}:
            texts = (f"{_name(plan, r)} is {times:.1f} times slower" for r, times in slow.items())
            message = clauses(texts) + " than the median rank"
            return Verdict([kind("speed", message, fix, slow)], metrics=metrics)
    message = f"the ranks multiply matrices at {min(mean):,.0f} to {max(mean):,.0f} GFLOP/s"
    return Verdict([ok("speed", message)], metrics=metrics)

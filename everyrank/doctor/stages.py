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
from everyrank.doctor.trials import BackendTrials
from everyrank.launch.store import loopback_variables

#: Between nodes, fewer Gbit/s than this get a warning.
SLOW_NETWORK = 0.5
#: How many times slower than the median a rank must be for a warning, and for a failure.
SLOW_RANK = {"cpu": 3.0, "cuda": 1.3}
BROKEN_RANK = 10.0

#: What rank 0 made of the machines, for the later stages: the device, the backend, the hosts.
Setup = dict[str, Any]


def examine(rendezvous: Rendezvous) -> None:
    job = rendezvous.job
    if job.launcher == "alone":
        os.environ.update(loopback_variables())
    elif job.one_machine:  # check its own settings, if it has any
        os.environ.update(loopback_variables() | dict(os.environ))
    rendezvous.open()
    own_facts: dict[str, Any] = {}
    setup = _machines(rendezvous, own_facts)
    rendezvous.emit(device=setup["device"], backend=setup["backend"])
    _storage(rendezvous, setup)
    if not setup["reachable"]:
        return
    slowest_link = _links(rendezvous, setup, own_facts["address"])
    gpu = own_facts["gpu"]["index"] if setup["device"] == "cuda" else None
    _backend(rendezvous, setup, BackendTrials(job, setup["backend"], gpu), slowest_link)


def _machines(rendezvous: Rendezvous, own_facts: dict[str, Any]) -> Setup:
    def work() -> dict[str, Any]:
        own_facts.update(facts.gather(rendezvous.job))
        return own_facts

    def judge(ranks: dict[int, Any]) -> Verdict:
        machines = Machines(ranks)
        findings = machines.findings()
        nodes = {rank: i for i, node in enumerate(machines.nodes) for rank in node}
        rendezvous.emit(
            ranks=[f | {"node": nodes[r], "cores": len(f["cores"])} for r, f in ranks.items()]
        )
        setup = {
            "device": machines.device,
            "backend": machines.backend,
            "leaders": [node[0] for node in machines.nodes],  # one rank acts for each node
            "hosts": [each["host"] for each in ranks.values()],
            "shared": next((f["shared"] for f in ranks.values() if f["shared"]), None),
            "reachable": not failed(f for f in findings if f.check == "interface"),
        }
        return Verdict(findings, setup)

    fix = "Reading the machine's facts failed. Try nvidia-smi and getent hosts $(hostname) on it."
    return rendezvous.stage("devices", work, judge, fix).result


def _name(setup: Setup, rank: int) -> str:
    return f"rank {rank} ({setup['hosts'][rank]})"


def _gathered(results: dict[int, Any]) -> Verdict:
    """No judgement: every rank gets the results, in the order of the ranks."""
    return Verdict(result=list(results.values()))


def _storage(rendezvous: Rendezvous, setup: Setup) -> None:
    job, leaders = rendezvous.job, setup["leaders"]
    if not setup["shared"]:
        rendezvous.emit(findings=[skipped("storage", "name a folder with --shared to check it")])
        return
    probe = StorageProbe(job.shared or setup["shared"], rendezvous.name)
    fix = "Create the folder on storage that every node mounts, such as NFS or Lustre, and let "
    fix += "the job's user write there. If it does not answer, the mount is stale."
    stage = partial(rendezvous.stage, "storage", fix=fix, essential=False, only=leaders)

    def judge(missing: dict[int, Any]) -> Verdict:
        if unseen := {rank: others for rank, others in missing.items() if others}:
            gaps = (
                f"{_name(setup, r)} misses what {name_ranks(o)} wrote" for r, o in unseen.items()
            )
            message = f"{probe.folder} is not shared: {clauses(gaps, 3)}"
            fix = "Mount one volume there on every node, or a checkpoint ends up in pieces."
            most = max(map(len, unseen.values()))
            odd = [rank for rank, others in unseen.items() if len(others) == most]
            return Verdict([failure("storage", message, fix, odd)])
        free = min(free_bytes)
        message = f"{probe.folder} works on {counted(len(leaders), 'node')}, with {size(free)} free"
        if free < 2**30:
            return Verdict([warning("storage", message, "Make room for the checkpoints.")])
        return Verdict([ok("storage", message)])

    if free_bytes := stage(lambda: probe.write(job.rank), _gathered).result:
        stage(lambda: probe.missing(leaders, min(job.timeout / 2, 30)), judge)
    stage(lambda: probe.remove(job.rank), _gathered)


def _links(rendezvous: Rendezvous, setup: Setup, address: str) -> str | None:
    """Returns the slowest link, in words."""
    job, leaders = rendezvous.job, setup["leaders"]
    if len(leaders) == 1:
        rendezvous.emit(findings=[skipped("links", "there is only one node")])
        return None
    fix = "Allow all TCP ports between the job's nodes, in both directions, in the firewall, the "
    fix += "security group or the network policy. Check the routes and the MTU."
    timeout = min(job.timeout / 2, 15)
    stage = partial(rendezvous.stage, "links", fix=fix, only=leaders)

    def judge(calls: dict[int, Any]) -> Verdict:
        addresses = {rank: address for rank, address, _ in listeners}
        if blocked := [(a, b, why) for a in leaders for b, why in calls[a]]:
            texts = (
                f"{_name(setup, a)} cannot reach {_name(setup, b)} at {addresses[b]}: {why}"
                for a, b, why in blocked
            )
            ends = (rank for link in blocked for rank in link[:2])
            return Verdict([failure("links", clauses(texts, 4), fix, ends)], final=True)
        return Verdict()

    def time_link() -> dict[str, Any]:
        peer = listeners[(leaders.index(job.rank) + 1) % len(leaders)]
        return {"from": job.rank, "to": peer[0], "gbit": network.link_gbit(peer, timeout)}

    listeners = stage(lambda: [job.rank, address, network.listen(address)], _gathered).result
    stage(lambda: network.blocked_peers(job.rank, listeners, timeout), judge)
    # Each node's link to the next. A turn is a stage, so it begins when the last one has ended.
    links = []
    for senders in network.turns(len(leaders)):
        links += stage(time_link, _gathered, only=[leaders[node] for node in senders]).result
    links.sort(key=lambda link: link["from"])
    reached = ok("links", f"{len(leaders)} nodes reach each other over TCP")
    rendezvous.emit(findings=[reached], metrics={"links": links})
    worst = min(links, key=lambda link: link["gbit"])
    ends = f"{_name(setup, worst['from'])} to {_name(setup, worst['to'])}"
    return f"{ends}, at {worst['gbit']:.3g} Gbit/s"


def _backend(
    rendezvous: Rendezvous, setup: Setup, trials: BackendTrials, slowest_link: str | None
) -> None:
    job = rendezvous.job
    variable = "NCCL_DEBUG" if setup["backend"] == "nccl" else "TORCH_CPP_LOG_LEVEL"
    fix = f"Run again with {variable}=INFO to see the backend's own log, and check the interface "
    fix += "that it picks. If the machines are only slow, raise --timeout."

    def stage(check: str, work: Any, judge: Any) -> None:
        rendezvous.stage(check, work, judge, fix, lambda error: f"in {trials.call}, {error}")

    def collectives() -> dict[str, bool]:
        # A clone, since a connection that waits for a dead rank can carry nothing else.
        own = rendezvous.store.clone()
        return trials.collectives(dist.PrefixStore(f"{rendezvous.name}/group", own))

    def judge_bandwidth(results: dict[int, Any]) -> Verdict:
        nbytes, seconds = results[0]
        gbit = 2 * (job.world_size - 1) / job.world_size * nbytes * 8e-9 / seconds
        finding = bandwidth_finding(gbit, nbytes, slowest_link, job.min_bandwidth)
        return Verdict([finding], metrics={"bandwidth_gbit": gbit, "bandwidth_bytes": nbytes})

    stage("collectives", collectives, judge_collectives)
    if job.world_size > 1:
        stage("bandwidth", trials.bandwidth, judge_bandwidth)
    else:
        rendezvous.emit(findings=[skipped("bandwidth", "there is only one rank")])
    stage("speed", trials.speed, lambda speeds: judge_speeds(speeds, setup))


def judge_collectives(results: dict[int, dict[str, bool]]) -> Verdict:
    fix = "Do not train here: data is corrupted on its way. Check the versions, then leave out "
    fix += "one node at a time to find the one at fault."
    findings = [
        failure("collectives", f"{call} gave a wrong result on {name_ranks(ranks)}", fix, ranks)
        for call in results[0]
        if (ranks := [rank for rank, right in results.items() if not right[call]])
    ]
    return Verdict(findings or [ok("collectives", "right: " + ", ".join(results[0]))])


def bandwidth_finding(
    gbit: float, nbytes: int, slowest_link: str | None, minimum: float
) -> Finding:
    message = f"an all-reduce of {size(nbytes)} moves {gbit:.3g} Gbit/s through each rank"
    if slowest_link:
        message += f". The slowest TCP link is from {slowest_link}"
    fix = "Check that the job uses the fast interface, that its nodes are in one zone or placement "
    fix += "group, and that nothing else is using them."
    if gbit < minimum:
        return failure("bandwidth", f"below --min-bandwidth {minimum:g}: {message}", fix)
    if slowest_link and gbit < SLOW_NETWORK:
        return warning("bandwidth", message, fix)
    return ok("bandwidth", message)


def judge_speeds(speeds: dict[int, Any], setup: Setup) -> Verdict:
    """Only the best tries can fail a rank, because a busy machine hardly changes them."""
    best, mean = ([speed[i] for speed in speeds.values()] for i in (0, 1))
    metrics = {"best_gflops": best, "mean_gflops": mean}
    fix = "Every step waits for the slowest rank. Look there for other processes, a CPU limit or a "
    fix += "hot, throttled GPU (nvidia-smi -q -d PERFORMANCE), or leave that node out."
    limits = ((failure, best, BROKEN_RANK), (warning, mean, SLOW_RANK[setup["device"]]))
    for kind, values, limit in limits:
        typical = median_high(values)
        if slow := {r: typical / v for r, v in enumerate(values) if typical / v > limit}:
            texts = (f"{_name(setup, r)} is {times:.1f} times slower" for r, times in slow.items())
            message = clauses(texts) + " than the median rank"
            return Verdict([kind("speed", message, fix, slow)], metrics=metrics)
    message = f"the ranks multiply matrices at {min(mean):,.0f} to {max(mean):,.0f} GFLOP/s"
    return Verdict([ok("speed", message)], metrics=metrics)

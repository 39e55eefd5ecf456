"""Judging the facts of all ranks: their layout, versions, devices, limits and interfaces."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from everyrank.common.wording import counted, listed, name_ranks
from everyrank.doctor.network import is_loopback
from everyrank.doctor.report import Finding, by_value, clauses, failure, ok, size, skipped, warning

Facts = dict[str, Any]


class Machines:
    def __init__(self, ranks: dict[int, Facts]) -> None:
        self.ranks = ranks
        #: The ranks of each node.
        self.nodes = sorted(self.grouped(lambda facts: facts["node"]).values())
        wanted = any(f["gpu"] or f["asked_device"] == "cuda" for f in ranks.values())
        self.without_gpu = self.having(lambda facts: not facts["gpu"]) if wanted else []
        self.device = "cuda" if wanted and not self.without_gpu else "cpu"
        cards = self.grouped(lambda facts: facts["gpu"] and facts["gpu"]["uuid"])
        self.sharing = [r for gpu, group in cards.items() if gpu and len(group) > 1 for r in group]
        has_nccl = self.device == "cuda" and all(facts["nccl"] for facts in ranks.values())
        self.backend = "nccl" if has_nccl and not self.sharing else "gloo"

    def grouped(self, key: Callable[[Facts], Any]) -> dict[Any, list[int]]:
        return by_value({rank: key(facts) for rank, facts in self.ranks.items()})

    def having(self, test: Callable[[Facts], Any]) -> list[int]:
        return [rank for rank, facts in self.ranks.items() if test(facts)]

    def name(self, ranks: Iterable[int]) -> str:
        ranks = list(ranks)
        hosts = dict.fromkeys(self.ranks[rank]["host"] for rank in ranks)
        return f"{name_ranks(ranks)} ({listed(hosts, 6)})"

    def findings(self) -> list[Finding]:
        checks = self.layout, self.versions, self.devices, self.shm, self.open_files, self.interface
        found = []
        for check in checks:
            # Each check yields its faults, and last what to say if there are none.
            *faults, fine = check()
            found += faults or [fine]
        return found

    def differing(
        self, check: str, kind: Callable[..., Finding], what: str, key: Callable[..., Any], fix: str
    ) -> Iterator[Finding]:
        groups = self.grouped(key)
        if len(groups) > 1:
            values = (f"{value} on {self.name(ranks)}" for value, ranks in groups.items())
            minority = [rank for ranks in list(groups.values())[1:] for rank in ranks]
            yield kind(check, f"{what} differs: {clauses(values)}", fix, minority)

    def layout(self) -> Iterator[Finding]:
        counts = sorted({len(node) for node in self.nodes})
        if len(counts) > 1:
            message = "nodes have unequal numbers of ranks: " + clauses(map(self.name, self.nodes))
            yield warning("layout", message, "Give every node the same number of processes.")
        if split := [node for node in self.nodes if node[-1] - node[0] >= len(node)]:
            yield warning(
                "layout",
                f"a node's ranks are not consecutive: {self.name(split[0])}",
                "A device mesh expects that they are. With srun, use --distribution=block.",
                (rank for node in split for rank in node),
            )
        misnumbered, crowded = [], []
        for node in self.nodes:
            local = [self.ranks[rank]["local_rank"] for rank in node]
            if None not in local and sorted(local) != list(range(len(node))):
                misnumbered += node
            if len(node) > len({core for rank in node for core in self.ranks[rank]["cores"]}):
                crowded += node
        if misnumbered:
            yield warning(
                "layout",
                f"LOCAL_RANK does not count from 0 on the node of {self.name(misnumbered)}",
                "Start one launcher on each node. With srun and torchrun, set --ntasks-per-node=1.",
                misnumbered,
            )
        if crowded:
            yield warning(
                "layout",
                f"{self.name(crowded)} have less than one CPU core each",
                "Ask for more cores (in Slurm, --cpus-per-task), or start fewer ranks.",
                crowded,
            )
        yield ok("layout", f"{counted(len(self.nodes), 'node')} with {counted(counts[0], 'rank')}")

    def versions(self) -> Iterator[Finding]:
        fix = "Use one image, or one environment, on every node."
        names = {"torch": ("torch", failure), "python": ("Python", warning)}
        if self.device == "cuda":
            names |= {"cuda": ("CUDA", failure), "nccl": ("NCCL", failure)}
            names |= {"driver": ("driver", warning)}
        for key, (name, kind) in names.items():
            yield from self.differing("versions", kind, name, lambda f, key=key: f[key], fix)
        for name in sorted({name for facts in self.ranks.values() for name in facts["variables"]}):
            yield from self.differing(
                "versions",
                warning,
                name,
                lambda facts, name=name: facts["variables"].get(name, "unset"),
                "Export it in the job's script, so that every rank has the same value.",
            )
        versions = (f"{name} {self.ranks[0][key]}" for key, (name, _) in names.items())
        yield ok("versions", ", ".join(versions) + " on every rank")

    def devices(self) -> Iterator[Finding]:
        fix = "Ask the scheduler for GPUs (--gpus-per-node, nvidia.com/gpu), then check nvidia-smi "
        fix += "and CUDA_VISIBLE_DEVICES inside the job. Use --device cpu for a job without GPUs."
        kind = failure if self.without_gpu else warning
        gpuless = self.without_gpu or self.having(
            lambda facts: facts["driver"] and not facts["gpu"] and facts["asked_device"] != "cpu"
        )
        if blocked := self.having(lambda facts: facts["gpu_obstacle"]):
            obstacle = self.ranks[blocked[0]]["gpu_obstacle"]
            message = f"{self.name(blocked)} cannot use the GPU, because {obstacle['cause']}"
            yield kind("devices", message, obstacle["remedy"], blocked)
        if gpuless := [rank for rank in gpuless if rank not in blocked]:
            if not all(self.ranks[rank]["cuda"] for rank in gpuless):
                fix = "This torch has no CUDA support. Install a build that has, or use "
                fix += "--device cpu."
            yield kind("devices", f"no GPU is visible to {self.name(gpuless)}", fix, gpuless)
        if self.device == "cpu":
            yield ok("devices", "every rank computes on the CPU")
            return
        if self.sharing:
            # On one machine, that is how to try distributed code with a single GPU.
            yield (failure if len(self.nodes) > 1 else warning)(
                "devices",
                f"{self.name(self.sharing)} share GPUs, which NCCL refuses",
                "Start one rank for each GPU. With srun and torchrun, set --ntasks-per-node=1.",
                self.sharing,
            )
        if idle := [r for node in self.nodes for r in node if self.ranks[r]["gpus"] > len(node)]:
            message = f"the GPUs outnumber {self.name(idle)}, so some stay idle and unchecked"
            yield warning("devices", message, "Start one rank for each GPU.", idle)
        yield from self.differing(
            "devices",
            warning,
            "the GPU",
            lambda facts: facts["gpu"]["name"],
            "Use one type of node. The slowest and smallest GPU limits them all.",
        )
        if full := self.having(lambda f: f["gpu"]["free_bytes"] < 0.75 * f["gpu"]["total_bytes"]):
            message = f"over a quarter of the GPU memory is taken on {self.name(full)}"
            yield warning("devices", message, "Look for an old job in nvidia-smi.", full)
        card = self.ranks[0]["gpu"]
        yield ok("devices", f"one {card['name']} ({size(card['total_bytes'])}) for each rank")

    def shm(self) -> Iterator[Finding]:
        fix = "DataLoader workers and NCCL need it. In Docker, pass --shm-size=8g. In Kubernetes, "
        fix += "mount an emptyDir with medium: Memory there. Otherwise, delete old files in it."
        yield from self.limit("shm", "shm_bytes", 2**25, 2**30, "/dev/shm has {} free", size, fix)

    def open_files(self) -> Iterator[Finding]:
        needed = 128 + len(self.ranks)  # a group has a socket for each other rank
        fix = "Sockets and DataLoader tensors count as files. Run ulimit -n 65536 before the job."
        text = "a process may open {} files"
        yield from self.limit("open_files", "open_files", needed, 4096, text, "{:,}".format, fix)

    def limit(
        self,
        check: str,
        key: str,
        needed: int,
        advised: int,
        text: str,
        show: Callable[[int], str],
        fix: str,
    ) -> Iterator[Finding]:
        values = {rank: facts[key] for rank, facts in self.ranks.items() if facts[key] is not None}
        if not values:
            yield skipped(check, "this system has no such limit")
            return
        least = min(values.values())
        kind, bound = (failure, needed) if least < needed else (warning, advised)
        if low := [rank for rank, value in values.items() if value < bound]:
            message = f"{text.format(show(least))} on {self.name(low)}, below {show(bound)}"
            yield kind(check, message, fix, low)
        yield ok(check, text.format(show(least)))

    def interface(self) -> Iterator[Finding]:
        def export(variable: str, ranks: list[int]) -> str:
            facts = self.ranks[ranks[0]]
            route = shlex.quote(facts["route"] or facts["interfaces"][0])
            return f"export {variable}={route} (that node has {listed(facts['interfaces'], 6)})"

        is_multi_node = len(self.nodes) > 1
        if ranks := self.having(lambda facts: facts["unknown_interfaces"]):
            name = self.ranks[ranks[0]]["unknown_interfaces"][0]
            message = f"GLOO_SOCKET_IFNAME names {name!r}, which has no address on "
            fix = export("GLOO_SOCKET_IFNAME", ranks)
            yield failure("interface", message + self.name(ranks), fix, ranks)
        ranks = self.having(lambda f: is_loopback(f["address"]) and not f["unknown_interfaces"])
        if ranks and is_multi_node:
            message = f"gloo would listen on loopback on {self.name(ranks)}, where no other node "
            message += "can reach it. It takes the address of the host name, unless told otherwise"
            yield failure("interface", message, export("GLOO_SOCKET_IFNAME", ranks), ranks)
        unusable = ([], ["lo"]) if is_multi_node else ([],)
        ranks = self.having(lambda facts: facts["nccl_interfaces"] in unusable)
        if ranks and self.backend == "nccl":
            message = f"NCCL_SOCKET_IFNAME matches no usable interface on {self.name(ranks)}"
            yield failure("interface", message, export("NCCL_SOCKET_IFNAME", ranks), ranks)
        if not self.having(lambda facts: is_loopback(facts["address"])):
            fix = "Set one MTU on every node and switch."
            yield from self.differing("interface", warning, "the MTU", lambda f: f["mtu"], fix)
        leaders = [self.ranks[node[0]] for node in self.nodes]
        message = "gloo uses " + listed([f"{f['interface']} ({f['address']})" for f in leaders])
        if self.backend == "nccl" and leaders[0]["nccl_interfaces"]:
            message += f", and NCCL may use {listed(leaders[0]['nccl_interfaces'], 6)}"
        yield ok("interface", message)

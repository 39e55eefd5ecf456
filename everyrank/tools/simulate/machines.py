"""The simulated cluster: its GPUs, and the ranks that stand for it. It imports no torch."""

from everyrank import simulator
from everyrank.gpus import GPUS
from everyrank.launch import server
from everyrank.plan import Cluster

#: With two, ranks that go through a set do so in different orders. Each costs an import of torch.
HASH_SEEDS = 2


def capacity(cluster: Cluster) -> int:
    """The bytes that CUDA reports for a GPU."""
    spec = GPUS[cluster.gpu]
    return round(spec["capacity"] * cluster.memory / spec["memory"] * 2**30)


def environment(cluster: Cluster) -> dict[str, str]:
    spec = GPUS[cluster.gpu]
    return simulator.environment(
        gpus=cluster.gpus_per_node,
        capability=spec["capability"],
        memory=capacity(cluster),
        model=spec["device_names"][0],
        hollow=True,
    )


def sample_ranks(cluster: Cluster) -> list[int]:
    """The first, the last, and the first of the second node."""
    second_node = [cluster.gpus_per_node] if cluster.gpus > cluster.gpus_per_node else []
    return list(dict.fromkeys([0, cluster.gpus - 1, *second_node]))


def start_importing(cluster: Cluster) -> None:
    """The ranks' fork servers import torch while this process does."""
    with server.environment(environment(cluster)):
        for number in range(min(HASH_SEEDS, cluster.gpus)):
            server.ensure_running(number)

"""The CPU memory that a fine-tune needs: to load the model, and to hold what it offloads."""

import math

from everyrank.plan.footprint import frozen_tensors, state, tower_bytes
from everyrank.plan.shapes import Cluster, Job, Layout, numel


def loading_bytes(block: int, matrix: int) -> int:
    """Each rank reads the files a whole block or one large matrix at a time, as float32.

    Experts are stored one by one, so it holds a block twice while it stacks them.
    """
    return 4 * max(2 * block, matrix)


def host_bytes_per_node(job: Job, layout: Layout, cluster: Cluster) -> float:
    """``language_model`` has no weights to load, and offloads nothing."""
    if job.trainer != "finetune":
        return 0
    model, ranks = job.model, cluster.gpus_per_node
    loading = loading_bytes(numel(model.block()), model.vocabulary * model.width)
    if not job.offload:
        return ranks * loading

    def pinned(block: list[float], root: list[float]) -> float:
        """PyTorch rounds each tensor in pinned memory up to a power of two."""
        sizes = ([2 ** math.ceil(math.log2(size)) for size in part] for part in (block, root))
        in_block, in_root = map(sum, sizes)
        return model.layers * in_block + in_root

    trained = ([4.0 * numel([shape], layout.fsdp) for shape in part] for part in job.trained())
    weights_and_gradients = 2 * pinned(*trained)
    frozen = pinned(*frozen_tensors(job, layout)) + tower_bytes(job, layout)
    return ranks * (loading + weights_and_gradients + frozen + state(job, layout).optimizer)

"""What one GPU sends in a step, and how long the step takes, with the simulator's constants."""

from dataclasses import dataclass

from everyrank.gpus.speed import constants_of
from everyrank.plan.activations import number_bytes, saved_activations
from everyrank.plan.footprint import frozen_bytes, state
from everyrank.plan.shapes import Cluster, Job, Layout, numel
from everyrank.plan.tables import ASSUMPTIONS, GPUS


@dataclass(frozen=True)
class Traffic:
    """Bytes that one GPU sends in a step, along each dimension of the mesh, by ring collectives."""

    dp: float
    fsdp: float
    tp: float

    @property
    def total(self) -> float:
        return self.dp + self.fsdp + self.tp


@dataclass(frozen=True)
class Seconds:
    """A step's compute, and its wait for the traffic that the compute cannot hide."""

    compute: float
    waiting: float

    @property
    def total(self) -> float:
        return self.compute + self.waiting


def traffic(job: Job, layout: Layout) -> Traffic:
    model, dp, fsdp, tp = job.model, layout.dp, layout.fsdp, layout.tp
    product, weight = number_bytes(job, layout)
    block, root = (numel(part, fsdp) for part in job.trained(tp))
    blocks, (frozen_block, frozen_root) = model.layers * block, frozen_bytes(job, layout)
    # FSDP reduces in every pass, and DDP only in the last. Gradients travel in float32.
    rounds = layout.passes(job) if layout.uses_fsdp(job) else 1
    dp_bytes = rounds * 2 * (dp - 1) / dp * 4 * (blocks + root)
    # A block is gathered for each direction. The root stays gathered in between.
    gathered = weight * (2 * blocks + root) + 2 * model.layers * frozen_block + frozen_root
    fsdp_bytes = rounds * (fsdp - 1) * (gathered + 4 * (blocks + root))
    # Attention and the MLP each gather their input and scatter their output, in both directions.
    # Recomputation repeats all of the forward ones but the last.
    sent = 4 * weight + 4 * product + (2 * weight + product) * layout.activation_checkpointing
    # The loss all-reduces three float32 numbers for each token.
    token = (model.layers * sent + 4 * weight) * model.width + 2 * 3 * 4
    tp_bytes = (tp - 1) / tp * token * layout.local_batch(job) * job.context
    if job.optimizer == "muon":  # it gathers each matrix
        fsdp_bytes += (fsdp - 1) * 4 * model.layers * numel(job.trained_matrices(tp), fsdp)
        tp_bytes += (tp - 1) * 4 * model.layers * numel(model.matrices(tp))
    return Traffic(dp_bytes, fsdp_bytes, tp_bytes)


def flops_for_a_token(job: Job, recompute: bool) -> float:
    """Two for each weight and four for each pair in attention, and twice that to go backward.

    A frozen weight needs no gradient of its own, which saves half of its backward pass.
    """
    model = job.model
    attention = 4 * model.heads * model.head_width * job.context
    weights = numel(model.matrices()) + model.active_experts * 3 * model.hidden * model.width
    trained = numel(job.trained_matrices()) if job.lora else weights
    forward = 2 * (weights + trained * bool(job.lora)) + attention
    block = (3 if recompute else 2) * forward + 2 * trained + attention
    return model.layers * block + (4 if job.lora else 6) * model.vocabulary * model.width


def _compute(job: Job, layout: Layout, cluster: Cluster) -> float:
    """Matrix products, attention, and the kernels that only move numbers, each at its own speed."""
    model, gpu, k = job.model, GPUS[cluster.gpu], constants_of(cluster.gpu)
    recompute = layout.activation_checkpointing
    peak = gpu["tflops_fp32" if job.precision == "fp32" else "tflops"] * 1e12
    matmul_speed = peak * k.matmul / (1 + k.matmul_ramp * layout.tp / model.width)
    ramp = 1 + k.attention_ramp / job.context + k.head_ramp / model.head_width
    pairs = model.layers * 4 * model.heads * model.head_width * job.context
    products = flops_for_a_token(job, recompute) - (3 + recompute) * pairs
    # A causal mask saves half of attention, and its backward pass makes the scores again.
    attention = (3.5 + recompute) * pairs / 2
    arithmetic = products / matmul_speed + attention / (peak * k.attention / ramp)
    # Norms, activations, sums and the softmax read and write what the forward pass keeps.
    kept = model.layers * saved_activations(job, layout).block * (3 + recompute) / 3
    logits = number_bytes(job, layout)[0] * model.vocabulary / layout.tp
    tokens = layout.local_batch(job) * job.context
    moved = ASSUMPTIONS["activation_passes"] * tokens * (kept + logits)
    if not job.offload:
        moved += ASSUMPTIONS["optimizer_passes"] * state(job, layout).gradients
    seconds = tokens * arithmetic / layout.tp + moved / (gpu["bandwidth"] * 1e9 * k.memory)
    if job.optimizer == "muon":  # every rank makes five iterations on each whole matrix
        sides = [sorted(shape) for shape in job.trained_matrices()]
        flops = model.layers * sum(5 * m * m * (4 * n + 2 * m) for m, n in sides)
        seconds += flops / (gpu["tflops_fp32"] * 1e12 * k.matmul)
    return seconds


def _sending(size: float, calls: int, ranks: int, stride: int, cluster: Cluster) -> float:
    """The seconds for ``calls`` collectives among ``ranks`` ranks that are ``stride`` apart."""
    if ranks == 1:
        return 0
    k = constants_of(cluster.gpu)
    speed = GPUS[cluster.gpu]["link"] * 1e9 * k.link
    if cluster.gpus_per_node % (ranks * stride):  # the rings that leave a node share its network
        network = cluster.network * 1e9 / 8 * k.network
        speed = min(speed, network / min(stride, cluster.gpus_per_node))
    return size / speed + calls * (ranks - 1) * k.hop


def _offloading(job: Job, layout: Layout, cluster: Cluster) -> float:
    """In each pass, the weights come to the GPU for each direction, and the gradients go back."""
    if not job.offload:
        return 0
    held, speed = state(job, layout), constants_of(cluster.gpu).host_link * 1e9
    return layout.passes(job) * (2 * held.weights + held.gradients) / speed


def seconds(job: Job, layout: Layout, cluster: Cluster) -> Seconds:
    model, dp, fsdp, tp = job.model, layout.dp, layout.fsdp, layout.tp
    sent, compute, passes = traffic(job, layout), _compute(job, layout, cluster), layout.passes(job)
    units, sharded = passes * (model.layers + 1), layout.uses_fsdp(job)
    tp_time = _sending(sent.tp, 8 * units, tp, 1, cluster)
    dp_time = _sending(sent.fsdp, 3 * units, fsdp, tp, cluster)
    dp_time += _sending(sent.dp, units if sharded else model.layers, dp, fsdp * tp, cluster)
    # The blocks' weights and gradients travel during compute: under DDP, during the last backward
    # pass. Nothing hides FSDP's root, DDP's embedding, tensor parallelism or the copies to the CPU.
    cover = compute if sharded else compute * 2 / 3 / passes
    exposed = numel(model.root()) if sharded else model.vocabulary * model.width
    hidden = min(cover, dp_time * (1 - exposed / model.parameters))
    return Seconds(compute, tp_time + dp_time - hidden + _offloading(job, layout, cluster))

"""
Context parallelism for long sequences
======================================

Activations grow with the length of a sequence, until a single sequence does not fit on a GPU. Data
parallelism and FSDP cannot help, because they give each rank whole sequences. **Context
parallelism** gives each rank a part of every sequence. It adds traffic to every layer, so while
whole sequences fit, split the batch instead.

Most of a :doc:`transformer </guides/transformer>` treats each token alone, and needs no change.
Only attention reads other tokens, which now live on other ranks. You will build two ways to reach
them, ring attention and an all-to-all, and train a small Llama with each.

.. diagram:: context_parallel

   A sequence is cut into eight chunks, and each of four ranks holds an early one and a late one.
   Queries stay on their rank, while keys and values travel around the ring.

The short version
-----------------

Start from a :doc:`DDP </intermediate/ddp/main>` script, and remove its sampler: every rank loads
the *same* batch, and keeps some positions of each sequence. ``layout`` says which positions, and
``attend`` is an attention function that talks to the other ranks. This page builds both.

.. code-block:: diff

   +positions = positions_of(dist.get_rank(), layout)
   +for module in model.modules():
   +    if isinstance(module, Attention):
   +        module.attend = attend
    model = DistributedDataParallel(model)
    for batch in batches:
        inputs, targets = batch[:, :-1], batch[:, 1:]
   -    logits = model(inputs)
   +    inputs, targets = inputs[:, positions], targets[:, positions]
   +    logits = model(inputs, positions)

.. fold:: Imports and flags
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.types import Device

import everyrank
from everyrank import plots
from everyrank.data import TEXT_HELP, load_text
from everyrank.models import Llama, LlamaConfig
from everyrank.models.llama import Attention

LENGTH, BATCH = 192, 2
CONFIG = LlamaConfig(width=96, heads=24, kv_heads=4)
run = everyrank.start(
    "context_parallel",
    nproc=4,
    world_sizes=everyrank.divisors(LENGTH // 2),
    steps=4,
    max_steps=100,  # rounding errors grow with every step
    data=TEXT_HELP,
    gpu_per_rank=True,
)
data = run.load(load_text)

# %%
# Split the sequence
# ------------------
#
# Cut the sequence into two **chunks** for each rank: four ranks make eight chunks, numbered 0 to 7.
# A **layout** says which two chunks a rank holds.
#
# The obvious layout is contiguous: rank 0 holds chunks 0 and 1, and rank 3 holds 6 and 7. But
# attention is causal, so a token looks only at itself and at earlier tokens. Chunk 0 looks at one
# chunk, and chunk 7 at all eight. Rank 0 then has 1 + 2 = 3 units of work, and waits for rank 3,
# which has 7 + 8 = 15.
#
# The **zigzag** layout pairs an early chunk with a late one. Rank 0 holds chunks 0 and 7, rank 1
# holds 1 and 6, and so on. Every rank now has 9 units.


# Runs on every rank
class SequenceLayout(Protocol):
    def __call__(self, rank: int) -> tuple[int, int]: ...


def contiguous(rank: int) -> tuple[int, int]:
    return 2 * rank, 2 * rank + 1


def zigzag(rank: int) -> tuple[int, int]:
    return rank, 2 * run.world_size - 1 - rank


def positions_of(rank: int, layout: SequenceLayout) -> Tensor:
    return torch.arange(LENGTH).view(2 * run.world_size, -1)[list(layout(rank))].flatten()


# %%
# Pass keys and values around a ring
# ----------------------------------
#
# Each token has a query, a key and a value, and its query must meet the keys and values of all
# earlier tokens. In **ring attention** the queries stay on their rank, while each rank's **block**
# of keys and values travels from rank to rank.
#
# Four ranks take four **rounds**. Rank 2 works on its own block in round 0, on rank 1's in round 1,
# then on rank 0's, and last on rank 3's. During a round, a rank sends the block that it is using to
# the next rank, and receives a new block from the previous rank. So the traffic overlaps with the
# arithmetic, and no rank collects the whole sequence.
#
# ``batch_isend_irecv`` starts the send and the receive together. If every rank made a blocking send
# first, each could wait for ever for a neighbour that is also sending.

# Runs on every rank
SENT: list[int] = []  # the bytes of each message to other ranks, for the checks


def start_exchange(block: Tensor) -> Callable[[], Tensor]:
    """Send to the next rank, and return a function that waits for the previous rank's block."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if world_size == 1:
        return lambda: block
    arriving = torch.empty_like(block)
    send = dist.P2POp(dist.isend, block, (rank + 1) % world_size)
    receive = dist.P2POp(dist.irecv, arriving, (rank - 1) % world_size)
    requests = dist.batch_isend_irecv([send, receive])
    SENT.append(block.nbytes)

    def wait() -> Tensor:
        for request in requests:
            request.wait()
        return arriving

    return wait


def around_the_ring(block: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each rank's block in turn, with the rank that owns it. This rank's own comes first."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    for turn in range(world_size - 1):
        wait = start_exchange(block)
        yield (rank - turn) % world_size, block  # the caller computes while the next one travels
        block = wait()
    yield (rank + 1) % world_size, block


# %%
# In a round, a rank has two chunks of queries and two chunks of keys, which make four pairs. Each
# pair is a **tile** of the whole table of attention scores. Take the queries of chunk 5:
#
# * The keys of chunks 0 to 4 are all earlier, so every query sees every key.
# * The keys of chunk 5 are the same tokens, so mask each key that comes after its query.
# * The keys of chunks 6 and 7 are all later, so skip those tiles.


# Runs on every rank
def tiles(
    q: Tensor, k: Tensor, owner: int, layout: SequenceLayout
) -> Iterator[tuple[int, int, Tensor]]:
    for i, query_chunk in enumerate(layout(dist.get_rank())):
        for j, key_chunk in enumerate(layout(owner)):
            if key_chunk <= query_chunk:
                scores = q[i] @ k[j].mT  # [..., queries, keys]
                if key_chunk == query_chunk:
                    is_future = torch.ones_like(scores, dtype=torch.bool).triu(1)
                    scores = scores.masked_fill(is_future, -torch.inf)
                yield i, j, scores


# %%
# Forward: merge the tiles with online softmax
# --------------------------------------------
#
# For one query, attention is a weighted average of the values, with the weights exp(score). A rank
# sees one tile at a time, so it must merge averages. Say that tile A's weights sum to 2 and its
# average is 10, and that tile B's weights sum to 6 and its average is 20. Together they give
#
#    (2 × 10 + 6 × 20) / 8 = 2/8 × 10 + 6/8 × 20 = 17.5
#
# So a query needs to remember only its output so far and its sum of weights so far. When a tile
# arrives, multiply the old output by old sum / new sum, here 2/8. Then add the tile's values, each
# times its weight / new sum. This is **online softmax**, the idea behind FlashAttention, and the
# result is exact.
#
# The exponential of a large score overflows, so the code keeps the logarithm of the sum, called the
# **log-sum-exp** or ``lse``. Old sum / new sum is then ``exp(lse - new_lse)``, and weight / new sum
# is ``exp(score - new_lse)``.

# Runs on every rank
COMPUTED: list[tuple[int, int, int]] = []  # each tile's round, query chunk and key chunk


def ring_forward(q: Tensor, kv: Tensor, layout: SequenceLayout) -> tuple[Tensor, Tensor]:
    out, lse = torch.zeros_like(q), torch.full_like(q[..., :1], -torch.inf)
    for turn, (owner, (k, v)) in enumerate(around_the_ring(kv)):
        for i, j, scores in tiles(q, k, owner, layout):
            new_lse = torch.logaddexp(lse[i], scores.logsumexp(-1, keepdim=True))
            out[i] = out[i] * (lse[i] - new_lse).exp() + (scores - new_lse).exp() @ v[j]
            lse[i] = new_lse
            COMPUTED.append((turn, layout(dist.get_rank())[i], layout(owner)[j]))
    return out, lse


# %%
# Backward: go around again
# -------------------------
#
# Autograd cannot follow a tensor to another process, so you write the backward pass yourself. It
# needs every block of keys and values again. Keeping them all would undo the saving in memory, so
# they go around the ring a second time.
#
# Derive the gradients for one query *q*, and one key *k* with its value *v*. Here is the forward
# pass. The probability *p* is this key's weight, divided by the sum of all the weights:
#
# .. code-block:: text
#
#    score = q · k
#    p     = exp(score − lse)
#    out   = the sum of p × v over all keys
#
# You are given ``grad_out``, the gradient of the loss with respect to ``out``. Work back in three
# steps.
#
# **The value** enters ``out`` multiplied by *p*. So its gradient is *p* × ``grad_out``.
#
# **The score** pulls the average toward its own value. In the example above, let tile B be a single
# key, with *v* = 20 and *p* = 6/8. Raise its score by 0.01, and its weight grows by about 1%, from
# 6 to 6.06. The output becomes (20 + 6.06 × 20) / 8.06, a rise of about 0.019.
#
# In general, raising a score by a small ε adds ε × weight × *v* to the numerator of the average,
# and ε × weight to its denominator. By the quotient rule, ``out`` moves by ε × *p* × (*v* −
# ``out``). Check it: 0.01 × 6/8 × (20 − 17.5) is 0.019 too. The chain rule then multiplies by
# ``grad_out``, which gives ``grad_score`` below.
#
# **The query and the key** meet only in the dot product ``score``. So the gradient of each is the
# other, times ``grad_score``.
#
# .. code-block:: text
#
#    grad_v    += p × grad_out
#    grad_score = p × (grad_out · v − grad_out · out)
#    grad_q    += grad_score × k
#    grad_k    += grad_score × q
#
# The other keys appear in these lines only through ``lse`` and ``out``, and the forward pass saved
# both. So a rank can compute each tile's gradients with no other tile at hand. The code does so
# with matrix products, for all the queries and keys of a tile at once.
#
# ``grad_q`` adds up on the rank that owns the queries. But a block of keys and values gets a
# gradient from the queries of many ranks. So ``grad_kv`` travels with its block, and each rank adds
# its part. After the last round, one more hop brings ``grad_kv`` to the block's owner.


# Runs on every rank
def ring_backward(
    grad_out: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor, layout: SequenceLayout
) -> tuple[Tensor, Tensor]:
    grad_q, grad_kv = torch.zeros_like(q), torch.zeros_like(kv)
    grad_dot_out = (grad_out * out).sum(-1, keepdim=True)  # one number for each query
    for owner, (k, v) in around_the_ring(kv):
        for i, j, scores in tiles(q, k, owner, layout):
            p = (scores - lse[i]).exp()
            grad_scores = p * (grad_out[i] @ v[j].mT - grad_dot_out[i])
            grad_q[i] += grad_scores @ k[j]
            grad_kv[0, j] += (grad_scores.mT @ q[i]).sum(2, keepdim=True)  # the keys'
            grad_kv[1, j] += (p.mT @ grad_out[i]).sum(2, keepdim=True)  # the values'
        grad_kv = start_exchange(grad_kv)()  # send, and wait at once
    return grad_q, grad_kv


# %%
# An ``autograd.Function``, as in :doc:`the lesson on data </intermediate/distributed_data/main>`,
# tells autograd that these two functions belong together. ``ring_attention`` wraps it to take the
# same tensors as ordinary causal attention, and scales the queries by 1/√(head size).
#
# This model has **grouped-query attention**: its 24 query heads share 4 key-value heads, in groups
# of 6. The queries get a dimension for the group, and the keys and values broadcast along it, so
# the ring carries each key once and not six times. The two ``sum(2)`` above add up a group's
# gradients.


# Runs on every rank
class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, layout: SequenceLayout) -> Tensor:
        out, lse = ring_forward(q, kv, layout)
        ctx.save_for_backward(q, kv, out, lse)
        ctx.layout = layout
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        q, kv, out, lse = ctx.saved_tensors
        return *ring_backward(grad_out, q, kv, out, lse, ctx.layout), None


def ring_attention(q: Tensor, k: Tensor, v: Tensor, layout: SequenceLayout) -> Tensor:
    def chunks(x: Tensor) -> Tensor:  # to [2, batch, kv_heads, group or 1, chunk, head_width]
        return torch.stack(x.unflatten(1, (k.shape[1], -1)).chunk(2, dim=-2))

    kv = torch.stack([chunks(k), chunks(v)]).contiguous()
    out = RingAttention.apply(chunks(q) * q.shape[-1] ** -0.5, kv, layout)
    return torch.cat(out.unbind(), dim=-2).flatten(1, 2)  # [batch, heads, my tokens, head_width]


# %%
# The alternative: trade tokens for heads
# ---------------------------------------
#
# Attention heads do not depend on each other, so the ranks can split the heads for as long as
# attention lasts. Here each of four ranks starts with 48 of the 192 tokens, for all 24 heads. An
# :doc:`all-to-all </intermediate/collectives/main>` leaves it with all 192 tokens, for 6 heads.
# Ordinary attention runs on those, and a second all-to-all restores the split by tokens.
#
# This is the method of DeepSpeed-Ulysses. You keep your attention kernel, and every rank has the
# same work with no zigzag. But the number of ranks must divide the number of heads. The ring has no
# such limit.


# Runs on every rank
class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor) -> Tensor:  # parts[r] goes to rank r
        parts = parts.contiguous()
        arrived = torch.empty_like(parts)
        dist.all_to_all_single(arrived, parts)
        SENT.append(parts[1:].nbytes)  # one part stays here
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return AllToAll.apply(grad)  # the same exchange takes each part back


def all_to_all(x: Tensor, scatter_dim: int, gather_dim: int) -> Tensor:
    parts = AllToAll.apply(torch.stack(x.chunk(dist.get_world_size(), dim=scatter_dim)))
    return torch.cat(parts.unbind(), dim=gather_dim)


def all_to_all_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if k.shape[1] % dist.get_world_size():  # the key-value heads do not split: repeat them
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    # From [batch, all heads, my tokens, head_width] to [batch, my heads, all tokens, head_width]
    q, k, v = (all_to_all(x, scatter_dim=1, gather_dim=2) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return all_to_all(out, scatter_dim=2, gather_dim=1)


# %%
# That makes three methods, each an attention function with its layout. A rank runs a task with each
# method in turn.

# Runs once
METHODS: dict[str, tuple[Callable[..., Tensor], SequenceLayout]] = {
    "contiguous ring": (partial(ring_attention, layout=contiguous), contiguous),
    "zigzag ring": (partial(ring_attention, layout=zigzag), zigzag),
    "all-to-all": (all_to_all_attention, contiguous),
}
if CONFIG.heads % run.world_size:
    print(f"No all-to-all here: {run.world_size} ranks cannot share {CONFIG.heads} heads.")
    del METHODS["all-to-all"]


# Runs on every rank
def init_distributed() -> None:
    if run.device_type == "cuda":
        torch.cuda.set_device(run.device)
    dist.init_process_group(run.backend, timeout=run.timeout)


def with_each_method(task: Callable[..., Any]) -> dict[str, Any]:
    init_distributed()
    results = {}
    for name, (attend, layout) in METHODS.items():
        positions = positions_of(dist.get_rank(), layout)
        results[name] = task(attend, positions, run.device)
    dist.destroy_process_group()
    return results


# %%
# The proof: outputs and gradients
# --------------------------------
#
# Draw random queries, keys and values for a whole sequence, and give each rank its positions. The
# rank's output and its three gradients must equal those of PyTorch's own attention on the whole
# sequence, at the same positions. The same run counts the bytes that the forward pass sends, and
# those that it keeps for the backward pass.
#
# .. fold:: Run attention once, and compare


def attend_once(attend: Callable[..., Tensor], positions: Tensor, device: Device) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(run.seed)
    q, k, v, grad_out = (
        torch.randn(BATCH, heads, LENGTH, CONFIG.head_width, generator=generator)[:, :, positions]
        for heads in (CONFIG.heads, CONFIG.kv_heads, CONFIG.kv_heads, CONFIG.heads)
    )
    inputs = [x.to(device, torch.float64).requires_grad_() for x in (q, k, v)]
    kept = []

    def keep(tensor: Tensor) -> Tensor:
        kept.append(tensor.nbytes)
        return tensor.detach()

    SENT.clear()
    COMPUTED.clear()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        out = attend(*inputs)
    counts = {"sent": sum(SENT), "kept": sum(kept), "tiles": list(COMPUTED)}
    grads = torch.autograd.grad(out, inputs, grad_out.to(out))
    return {"tensors": [x.detach().cpu() for x in (out, *grads)], **counts}


results = run.launch(with_each_method, attend_once)
full_attention = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
whole = attend_once(full_attention, torch.arange(LENGTH), "cpu")
for name, (_, layout) in METHODS.items():
    rank_positions = [positions_of(rank, layout) for rank in range(run.world_size)]
    expected = [[x[:, :, positions] for x in whole["tensors"]] for positions in rank_positions]
    gap = everyrank.max_difference([result[name]["tensors"] for result in results], expected)
    run.check(f"{name}: output and gradients equal full attention", gap, at_most=1e-12)

# %%
# What it saves, and what it sends
# --------------------------------
#
# With *n* ranks, a rank of the ring keeps 1/*n* of what one process keeps for the backward pass.
# The two methods differ in what a rank sends in a forward pass:
#
# * In the ring, it passes on all the blocks but one: 3/4 of the whole sequence's keys and values on
#   four ranks, and 7/8 on eight. More ranks do not reduce its traffic.
# * In the all-to-all, it sends most of the queries, keys, values and outputs of its *own* tokens:
#   3/4 × 1/4 of the whole sequence's on four ranks, and 7/8 × 1/8 on eight. More ranks do reduce
#   its traffic.
#
# The ring never sends queries or outputs, so it sends less when the ranks and the key-value heads
# are few. And only the ring can compute while it sends.
#
# .. fold:: Count the bytes

world_size = run.world_size
for name, result in results[0].items():
    run.metrics[f"{name} bytes sent"] = result["sent"]
    print(f"{name:15}  sends {result['sent']:9,} bytes from each rank in a forward pass")
ring = [result["zigzag ring"] for result in results]
kv_bytes = 2 * BATCH * CONFIG.kv_heads * LENGTH * CONFIG.head_width * 8
run.check(
    "bytes that the ring sends", ring[0]["sent"], equals=kv_bytes * (world_size - 1) // world_size
)
run.check(
    "bytes that a rank keeps",
    max(result["kept"] for result in ring),
    at_most=whole["kept"] / world_size,
)

# %%
# Now test the zigzag. A round lasts until its busiest rank is done, so take the most tiles that any
# rank computed in each round, and add up the rounds.
#
# .. fold:: Count the tiles

work = {}
for name in ("contiguous ring", "zigzag ring"):
    turns = [torch.tensor([turn for turn, _, _ in result[name]["tiles"]]) for result in results]
    work[name] = torch.stack([row.bincount(minlength=world_size) for row in turns])  # [rank, round]
    print(f"{name:15}  the busiest ranks compute {work[name].amax(0).sum()} tiles, end to end")
spread = work["zigzag ring"].amax(0) - work["zigzag ring"].amin(0)
run.check("zigzag: tiles between the busiest and the idlest rank", spread.max(), equals=0)

# %%
# Each square below is a tile. Its colour is the rank that computed it, and its number is the round.
# In the contiguous layout, the last rank has the two longest rows. In the zigzag layout, each rank
# has a long row and a short one, and as many tiles as the others in every round.
#
# .. fold:: Plot the tiles

figure, panels = plots.subplots(height=3.3, ncols=2, sharey=True)
for axes, name in zip(panels, work, strict=True):
    for rank, result in enumerate(results):
        rows, columns = ([tile[i] for tile in result[name]["tiles"]] for i in (1, 2))
        bottoms = [row - 0.45 for row in rows]
        axes.bar(columns, 0.9, 0.9, bottoms, color=plots.rank_color(rank), alpha=0.55)
        for turn, row, column in result[name]["tiles"] if world_size <= 6 else []:
            axes.text(column, row, turn, ha="center", va="center", fontsize=10)
    axes.set(title=name, xlabel="key chunk", ylim=(2 * world_size - 0.5, -0.5), aspect="equal")
    axes.locator_params(integer=True)
panels[0].set(ylabel="query chunk")
names = [f"rank {rank}" for rank in range(min(world_size, 4))]
panels[0].legend(names, loc="upper right", fontsize=10, handlelength=1, borderaxespad=0)
run.show(figure, "tiles", "The causal triangle by rank: uneven if contiguous, even in a zigzag.")

# %%
# Train with it
# -------------
#
# The training loop changes in two places. First, shift the targets by one token *before* you split
# the sequence, because the target of a chunk's last token is in the next chunk. Second, tell the
# model each token's position in the whole sequence. Its rotary embedding would otherwise count from
# 0 on every rank.


# Runs on every rank, and in the reference
def new_model() -> Llama:
    torch.manual_seed(run.seed)
    return Llama(CONFIG).double()


def train(model: nn.Module, positions: Tensor, device: Device) -> list[Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    positions = positions.to(device)
    for batch in data.batches(run.steps, BATCH, LENGTH, run.seed).to(device):
        inputs, targets = batch[:, :-1], batch[:, 1:]
        inputs, targets = inputs[:, positions], targets[:, positions]
        logits = model(inputs, positions)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [weight.detach().cpu() for weight in model.parameters()]


# %%
# Every rank holds all the weights, and its loss is the mean over its own tokens. The ranks have
# equally many tokens, so the loss of the whole batch is the mean of the ranks' losses. Data
# parallelism has the same arithmetic, so DDP's average of the gradients is the right one here too.


# Runs on every rank
def train_split(attend: Callable[..., Tensor], positions: Tensor, device: Device) -> list[Tensor]:
    model = new_model().to(device)
    for module in model.modules():
        if isinstance(module, Attention):
            module.attend = attend
    return train(DistributedDataParallel(model), positions, device)


# Runs once
trained = run.launch(with_each_method, train_split)

# %%
# With each method, every rank must end with the weights of one process that trains on whole
# sequences with ordinary attention.
#
# .. fold:: Compare the weights

reference = train(new_model(), torch.arange(LENGTH), "cpu")
for name in METHODS:
    gap = everyrank.max_difference([result[name] for result in trained], [reference] * world_size)
    run.check(f"{name}: weights match one process", gap, at_most=1e-10)
moved = everyrank.max_difference(reference, list(new_model().parameters()))
run.check("the weights moved", moved, at_least=1e-4)
run.finish()

# %%
# On GPUs and on several machines
# -------------------------------
#
# .. code-block:: bash
#
#    python main.py --device cuda --nproc 4
#
# Double the tokens on a rank, and a round has four times the arithmetic but only twice the traffic.
# So with long chunks, the ring can hide even a slow :doc:`link between nodes </guides/hardware>`.
# The all-to-all waits for its traffic, so keep it inside a node.
#
# **With FSDP.** ``fully_shard`` can take the place of DDP. Its mesh must span *all* the ranks,
# because it averages gradients only over its mesh. Say that eight ranks form two rings of four, and
# each ring has half the batch. Give the ring's calls a process group of four, and give :doc:`FSDP
# </intermediate/fsdp/main>` one flat mesh of eight. Keep each rank's loss a mean over its own
# tokens: FSDP divides by eight for you.
#
# **With a fused kernel.** For real work, compute each tile with a kernel that returns its
# log-sum-exp, and merge in float32. PyTorch has an experimental API that does so, with the zigzag
# layout. Its attention needs GPUs, and is not run here.
#
# .. code-block:: python
#
#    from torch.distributed.tensor.experimental import context_parallel
#
#    inputs, targets = batch[:, :-1].clone(), batch[:, 1:].clone()
#    with context_parallel(mesh, buffers=[inputs, targets, positions], buffer_seq_dims=[1, 1, 0]):
#        loss = F.cross_entropy(model(inputs, positions).flatten(0, 1), targets.flatten())
#        loss.backward()
#
# The ``with`` block replaces ``F.scaled_dot_product_attention`` while it lasts, so the backward
# pass belongs inside. It also cuts the buffers *in place*. Without ``clone()``, the inputs and the
# targets are views of one tensor, and one overwrites the other with no error. You still need DDP or
# FSDP to average the gradients.
#
# What goes wrong
# ---------------
#
# No error, but a worse model than on one process
#    The positions start from 0 on each rank, or the targets were shifted after the split. With
#    padding or masked targets, ranks have unequal numbers of tokens, and you must
#    :doc:`weight the loss by tokens </intermediate/distributed_data/main>`.
#
# ``Timed out waiting 60000ms for recv operation``
#    A rank with no tile in a round skipped the exchange. It must still pass the block on.
#
# ``stack expects each tensor to be equal size``
#    The ranks do not divide the heads, or a rank has an odd number of tokens. Pad each sequence to
#    a multiple of twice the world size.
#
# Check yourself
# --------------
#
# In ``train``, change ``model(inputs, positions)`` to ``model(inputs)``. Which checks fail?
#
# .. dropdown:: Answer
#
#    The three that compare the weights. Every rank now numbers its tokens from 0, so the rotary
#    embedding sees wrong distances between tokens, and nothing raises an error. The checks of
#    attention alone still pass, because they do not use the model.
#
# In ``ring_backward``, delete the line that sends ``grad_kv`` on. Does the run hang?
#
# .. dropdown:: Answer
#
#    No, because every rank skips the same exchange. But each rank now adds the gradients of all the
#    blocks into one tensor, and takes the sum for the gradient of its own block. Both rings fail
#    the check of their gradients, and the check of their weights.
#
# Make ``zigzag`` return ``rank, run.world_size + rank``, so that rank 0 holds chunks 0 and 4. Are
# the weights still right?
#
# .. dropdown:: Answer
#
#    Yes. ``tiles`` masks by the chunks' numbers, so the ring is exact with any layout. Only the
#    check of the balance fails: rank 0 has 1 + 5 = 6 tiles, and rank 3 has 4 + 8 = 12.
#
# Read next
# ---------
#
# :doc:`Expert parallelism </advanced/expert_parallel/main>` uses an all-to-all whose sizes change
# with every batch. The papers are `Ring Attention <https://arxiv.org/abs/2310.01889>`__ (Liu et
# al., 2023), `DeepSpeed-Ulysses <https://arxiv.org/abs/2309.14509>`__ (Jacobs et al., 2023) and,
# for attention in tiles, `FlashAttention <https://arxiv.org/abs/2205.14135>`__ (Dao et al., 2022).

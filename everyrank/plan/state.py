"""The memory of a model whose activations are not known: its state, and what FSDP gathers.

That can show that a job does not fit, and never that it does.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

from everyrank.errors import BadInput
from everyrank.plan.host import loading_bytes
from everyrank.plan.shapes import Cluster
from everyrank.plan.tables import ASSUMPTIONS

_COUNT = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,9})?) ?([mbt])", re.IGNORECASE)


@dataclass(frozen=True)
class Counts:
    """How many parameters a model has."""

    parameters: int
    #: Those in the blocks' linear layers, which a 4-bit base quantises.
    linear: int
    #: Those of the largest block, and those outside the blocks. 0 if they are not known.
    block: int = 0
    root: int = 0


def parse_count(text: str) -> int | None:
    """The number that ``7.5B`` stands for, or ``None`` if the text is of another form."""
    if not (match := _COUNT.fullmatch(text)):
        return None
    found = math.floor(float(match[1]) * {"m": 1e6, "b": 1e9, "t": 1e12}[match[2].lower()] + 0.5)
    if not found:
        raise BadInput(f"a model needs some parameters, and {text} is none.")
    return found


def zero_stages(
    trained: int, frozen_bytes: float, gpus: int, precision: str, optimizer: str
) -> list[float]:
    """The bytes on each GPU under stages 0 to 3, counted as the ZeRO paper counts them."""
    number = 4 if precision == "fp32" else 2
    weights, gradients = trained * number + frozen_bytes, trained * number
    # In mixed precision, the optimizer also has the weights in float32.
    state = trained * ((4 if optimizer == "muon" else 8) + 4 * (number < 4))
    return [
        float(weights + gradients + state),
        weights + gradients + state / gpus,
        weights + gradients / gpus + state / gpus,
        weights / gpus + gradients / gpus + state / gpus,
    ]


def _frozen_bytes(counts: Counts, job: dict[str, Any]) -> float:
    if not job["lora"]:
        return 0
    number = 4 if job["precision"] == "fp32" else 2
    quantized = counts.linear if job["four_bit"] else 0
    return quantized * ASSUMPTIONS["quantized_bits"] / 8 + number * (counts.parameters - quantized)


def _gathered_bytes(counts: Counts, job: dict[str, Any], several_gpus: bool) -> int:
    """What FSDP holds whole on every GPU, however many share the state."""
    block, root = counts.block, counts.root
    if job["lora"]:
        number = 4 if job["precision"] == "fp32" else 2
        # Each is copied out of an all-gather's buffer, beside the buffer before it.
        return number * (root + block + (max(root + block, 2 * block) if several_gpus else 0))
    weight = 2 if job["precision"] == "bf16" else 4
    # The root and a block with their gradients, the next block, and the last one's reduce-scatter.
    in_backward = weight * (2 * root + (3 if several_gpus else 2) * block) + 4 * block
    return max(in_backward, (weight + 4) * root)


def _notes(counts: Counts, job: dict[str, Any]) -> list[str]:
    notes = ["Activations, the loss and other buffers are not counted, and can be larger."]
    if not counts.block:
        notes.append("Nor are the blocks that FSDP gathers, since their size is not known.")
    if job["lora"]:
        notes.append("Nor are LoRA's adapters, whose size depends on the architecture.")
    if job["offload"]:
        notes.append("Offloaded, this state lies in the CPU's memory.")
    return notes


def state_report(
    counts: Counts, notes: list[str], job: dict[str, Any], cluster: Cluster
) -> dict[str, Any]:
    """``job`` has ``precision``, resolved, ``optimizer``, ``lora``, ``offload``, ``four_bit``."""
    trained, room = 0 if job["lora"] else counts.parameters, cluster.usable_bytes
    frozen_bytes = _frozen_bytes(counts, job)
    stages = zero_stages(trained, frozen_bytes, cluster.gpus, job["precision"], job["optimizer"])
    gathered = _gathered_bytes(counts, job, several_gpus=True)
    if job["offload"]:  # a GPU still holds its shard of the gradients until the backward pass ends
        divided, per_rank = 4.0 * trained, stages[3] + loading_bytes(counts.block, 0)
        alone = divided + _gathered_bytes(counts, job, several_gpus=False)
    else:
        divided, alone, per_rank = stages[0], stages[0], 0
    gpu_bytes = min(alone, divided / cluster.gpus + gathered) if cluster.gpus > 1 else alone
    host_bytes = per_rank * cluster.gpus_per_node
    if alone <= room:
        least_gpus = 1
    elif gathered < room:
        least_gpus = max(2, math.ceil(divided / (room - gathered)))
    else:
        least_gpus = None
    return {
        "format": 1,
        "parameters": counts.parameters,
        "job": job,
        "cluster": cluster.as_json(),
        "notes": [*notes, *_notes(counts, job)],
        "zero_state_bytes": stages,
        "gpu_bytes": gpu_bytes,
        "host_bytes_per_node": host_bytes,
        "state_fits": gpu_bytes <= room and host_bytes <= cluster.usable_host_bytes,
        "least_gpus": least_gpus,
    }

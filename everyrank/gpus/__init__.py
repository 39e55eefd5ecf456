"""The table of GPUs that the planner, its page and the trainers' MFU share. It imports no torch."""

import json
from importlib.resources import files
from typing import Any

_SPECS = files(__name__) / "specs.json"
#: Each GPU's figures, by its short name. ``specs.json`` gives their units.
GPUS: dict[str, dict[str, Any]] = json.loads(_SPECS.read_bytes())["gpus"]
#: How far a simulated peak of memory may be from a real GPU's, as a fraction.
MEMORY_ERROR = 0.05


def identify(device_name: str) -> str | None:
    """The table's name for what ``torch.cuda.get_device_name()`` returns, if the table has it.

    The whole name must match: an L40 is no L4, and a MIG slice has only a part of its GPU's speed.
    """
    model = device_name.removeprefix("NVIDIA ").removeprefix("Tesla ")
    return next((name for name, gpu in GPUS.items() if model in gpu["device_names"]), None)

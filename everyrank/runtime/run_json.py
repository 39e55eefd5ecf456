"""Writing ``run.json``, which is always whole and valid. guides/running.md lists its keys."""

import json
import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from everyrank.common.files import replacing

FORMAT = 1


def write(out: Path, fields: Mapping[str, Any]) -> None:
    """``fields`` may hold tensors. The date and the versions are added."""
    record = {
        "format": FORMAT,
        **fields,
        "date": datetime.now(UTC).date().isoformat(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "platform": f"{platform.system()} {platform.machine()}",
    }
    # JSON has no NaN or infinity: they become null.
    text = json.dumps(record, default=lambda tensor: tensor.tolist())
    text = json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2)
    with replacing(out / "run.json") as partial:
        partial.write_text(text + "\n", encoding="utf-8")

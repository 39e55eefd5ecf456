"""What the lessons share that is not the lesson: starting ranks, flags, checks, data and models."""

import importlib
from typing import TYPE_CHECKING, Any

from everyrank.errors import BadInput, CheckFailed, RankFailure, Stopped
from everyrank.flags import divisors

#: The module of each name that is imported at its first use.
_HOMES = {
    "max_difference": "runtime.checks",
    "Run": "runtime.run",
    "start": "runtime.startup",
    "Verification": "tools.verify",
    "VerificationFailed": "tools.verify",
    "verify": "tools.verify",
}

if TYPE_CHECKING:
    from everyrank.runtime.checks import max_difference
    from everyrank.runtime.run import Run
    from everyrank.runtime.startup import start
    from everyrank.tools.verify import Verification, VerificationFailed, verify
else:

    def __getattr__(name: str) -> Any:
        """These import torch, which `everyrank list` and `launch.early` do without."""
        if name not in _HOMES:
            raise AttributeError(f"module 'everyrank' has no attribute {name!r}")
        return getattr(importlib.import_module(f"everyrank.{_HOMES[name]}"), name)


__all__ = [
    "BadInput",
    "CheckFailed",
    "RankFailure",
    "Run",
    "Stopped",
    "Verification",
    "VerificationFailed",
    "divisors",
    "max_difference",
    "start",
    "verify",
]

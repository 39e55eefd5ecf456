"""What a run must know in a notebook, whose cells can fail and be run again."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Execution:
    """One time that a cell ran."""

    #: The cell's id, which outlasts an edit. From a client that sends none, the cell's code.
    cell: str
    request: str

    def repeats(self, earlier: "Execution | None") -> bool:
        return earlier is not None and earlier.cell == self.cell and earlier.request != self.request


def notebook_shell() -> Any:
    """``None`` outside a notebook, where IPython need not be installed."""
    return sys.modules["IPython"].get_ipython() if "ipykernel.zmqshell" in sys.modules else None


def current() -> Execution | None:
    """``None`` if the kernel is running no cell, as when it answers a widget."""
    message = notebook_shell().get_parent()
    cell = message.get("metadata", {}).get("cellId") or message.get("content", {}).get("code")
    return Execution(cell, message["header"]["msg_id"]) if cell else None


class _ErrorHook:
    """A kernel catches each cell's error itself, so ``sys.excepthook`` never sees one."""

    callback: Callable[[BaseException], None]

    def __call__(self, result: Any) -> None:
        if result is not None and result.error_in_exec is not None:
            self.callback(result.error_in_exec)


_hook = _ErrorHook()


def on_error(callback: Callable[[BaseException], None]) -> None:
    """Give each later cell's error to ``callback``, and no longer to the one before it."""
    _hook.callback = callback
    notebook_shell().events.register("post_run_cell", _hook)  # IPython registers it only once

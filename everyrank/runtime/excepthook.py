"""Turning an uncaught error into the program's error message, its record and its exit status."""

import sys
from contextlib import suppress
from types import TracebackType

from everyrank.errors import Failure
from everyrank.runtime.run import Run


class ExceptHook:
    #: The run whose ``run.json`` gets the error.
    run: Run | None = None

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if self.run:
            self.run.record_failure(error)
        with suppress(OSError):  # the terminal may be gone
            if isinstance(error, Failure):
                notes = getattr(error, "__notes__", ())
                print(f"error: {error}", *notes, sep="\n", file=sys.stderr, flush=True)
            elif isinstance(error, KeyboardInterrupt):
                print("interrupted", file=sys.stderr, flush=True)
            else:
                sys.__excepthook__(kind, error, trace)
        if isinstance(error, Failure):
            sys.exit(error.status)


def install() -> ExceptHook:
    """A program that runs inside another, as a trainer does in a recipe, keeps the outer hook."""
    if not isinstance(sys.excepthook, ExceptHook):
        sys.excepthook = ExceptHook()
    return sys.excepthook

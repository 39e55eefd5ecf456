"""Everything that watches or changes a run, put together for one process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from everyrank.tools.recording.activity import Activity
from everyrank.tools.recording.arithmetic import Arithmetic, Mode
from everyrank.tools.recording.loop import Loop
from everyrank.tools.recording.operators import Operators
from everyrank.tools.recording.recorder import Recorder
from everyrank.tools.recording.traces import Trace


class Watch:
    def __init__(self, mode: Mode, ignore: Sequence[str]) -> None:
        self.trace, self.activity = Trace(), Activity()
        self.recorder = Recorder(self.trace, self.activity, ignore)
        self.operators = Operators(self.trace, self.activity)
        self.loop = Loop(self.recorder, self.activity)
        self._arithmetic = Arithmetic(mode, self.activity)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Dispatch modes run last to first, so ``operators`` sees what ``arithmetic`` made."""
        with (
            self.activity.watching(),
            self.recorder.watching(),
            self.operators.watching(),
            self._arithmetic.changing(),
        ):
            yield

"""Copying ``metrics.jsonl`` to a tracker from a thread, so that no step waits for its server.

The log is the queue. A tracker that was down, or that a kill cut short, is sent what it lacks.
"""

import importlib
import json
import re
import threading
from collections.abc import Iterator
from typing import IO

from everyrank.runtime.run import Run
from everyrank.training import trackers
from everyrank.training.history import LOG

_SECONDS_BETWEEN_SENDS, _SECONDS_BETWEEN_TRIES = 2, 15
#: How long the end of a run waits for a tracker, and how long a run that was stopped does.
_SECONDS_TO_FINISH, _SECONDS_TO_STOP = 60, 10
_LINES_IN_A_BATCH = 500


class LogSender:
    """A context manager, inside which the log's new lines are sent. It raises nothing."""

    def __init__(self, name: str, run: Run, settings: dict[str, str], done: int) -> None:
        self.name, self.run = name, run
        self.tracker = trackers.BY_NAME[name](run, settings, done)
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)
        self._log_ended = threading.Event()
        self._run_finished = self._all_sent = self._is_failing = False

    def __enter__(self) -> None:
        importlib.import_module(self.tracker.MODULE)  # two threads that import at once can clash
        self._thread.start()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._run_finished = error_type is None
        self._log_ended.set()
        patience = _SECONDS_TO_FINISH if self._run_finished else _SECONDS_TO_STOP
        # The other ranks wait for this one, and give up after --timeout.
        self._thread.join(min(patience, self.run.timeout.total_seconds() / 3))
        if not self._all_sent:
            print(
                f"{self.name} may lack some steps. {LOG} has them all, and the same command "
                "sends them.",
                flush=True,
            )

    def _keep_sending(self) -> None:
        while True:
            is_last_try = self._log_ended.is_set()
            try:
                self._send_until_the_log_ends()
                self._all_sent = True
                return
            except Exception as error:  # each client has errors of its own
                self._tell(error)
            if is_last_try:
                return
            self._log_ended.wait(_SECONDS_BETWEEN_TRIES)

    def _send_until_the_log_ends(self) -> None:
        last_step = self.tracker.connect()
        with (self.run.out / LOG).open("rb") as log:
            has_ended = False
            while not has_ended:
                has_ended = self._log_ended.wait(_SECONDS_BETWEEN_SENDS)
                for batch in _batches(log, last_step):
                    self.tracker.send(batch)
                    self._is_failing = False
        self.tracker.close(self._run_finished)

    def _tell(self, error: Exception) -> None:
        """Once for each outage. The line lands in ``--out``, so a password in a URL is hidden."""
        if not self._is_failing:
            cause = re.sub(r"//\S*@", "//", str(error).strip().partition("\n")[0])
            print(f"{self.name} failed, and training goes on: {cause}", flush=True)
        self._is_failing = True


def _batches(log: IO[bytes], after_step: int) -> Iterator[trackers.Steps]:
    """The whole lines that have been written since the last call."""
    batch: trackers.Steps = {}
    while (line := log.readline()).endswith(b"\n"):
        numbers = json.loads(line)
        if (step := numbers.pop("step")) > after_step:
            batch[step] = {name: float("nan") if x is None else x for name, x in numbers.items()}
        if len(batch) == _LINES_IN_A_BATCH:
            yield batch
            batch = {}
    log.seek(-len(line), 1)
    if batch:
        yield batch

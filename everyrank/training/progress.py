"""What rank 0 reports after each step: ``metrics.jsonl``, a bar or plain lines, and trackers."""

import json
import math
import os
import time
from contextlib import ExitStack, suppress
from typing import Any

from tqdm import tqdm

from everyrank.launch.output import Tolerant
from everyrank.runtime.run import Run
from everyrank.training.config import Config
from everyrank.training.history import LOG, rewind_log
from everyrank.training.log_sender import LogSender

_SECONDS_BETWEEN_LINES = 30


class Progress(ExitStack):
    def __init__(self, run: Run, config: Config, done: int) -> None:
        super().__init__()
        self.steps = run.steps
        rewind_log(run.out, run.out / "checkpoints" / f"step-{done}", done)
        self.file = self.enter_context((run.out / LOG).open("ab", buffering=0))
        settings = {name: str(value) for name, value in vars(config).items()}
        for tracker in config.trackers:
            self.enter_context(LogSender(tracker, run, settings, done))
        self.printed = time.monotonic()
        self.bar: Any = None
        if run.terminal:
            with suppress(OSError):  # it has been closed since the start
                screen = Tolerant(self.enter_context(open(run.terminal, "w", encoding="utf-8")))  # noqa: SIM115
                options: dict[str, Any] = {"unit": "step", "file": screen, "dynamic_ncols": True}
                self.bar = self.enter_context(tqdm(total=run.steps, initial=done, **options))

    def report(self, step: int, numbers: dict[str, float]) -> None:
        finite = {name: x if math.isfinite(x) else None for name, x in numbers.items()}
        self.file.write(json.dumps({"step": step, **finite}).encode() + b"\n")
        evaluated = any(name.startswith("val_") for name in numbers)
        if self.bar is not None:
            watched = "reward" if "reward" in numbers else "loss"  # GRPO's loss says nothing
            self.bar.set_postfix_str(f"{watched} {numbers[watched]:.3f}", refresh=False)
            self.bar.update()
        elif (
            evaluated
            or step in (1, self.steps)
            or time.monotonic() > self.printed + _SECONDS_BETWEEN_LINES
        ):
            shown = (
                f"{name} {x:.4g}"
                for name, x in numbers.items()
                if name.endswith(("loss", "accuracy", "reward"))
            )
            print(f"step {step}/{self.steps}  {'  '.join(shown)}", flush=True)
            self.printed = time.monotonic()

    def sync(self) -> None:
        """Before a checkpoint, so that the log is not behind it."""
        os.fsync(self.file.fileno())

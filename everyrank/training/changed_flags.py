"""Refusing a flag that differs from the checkpoint's, and could no longer have any effect."""

import argparse
import json
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from everyrank.errors import BadInput
from everyrank.training.checkpoints import read_state
from everyrank.training.config import Config
from everyrank.training.history import read_metrics
from everyrank.training.optimizers import learning_rate


def settings_of(config: Config) -> dict[str, Any]:
    """The fields that act through the steps of training, as JSON values."""
    free = (*config.FREE, *config.PATHS)
    fields = {name: value for name, value in vars(config).items() if name not in free}
    return json.loads(json.dumps(fields, default=str))


def require_effect(
    checkpoint: Path, config: Config, now: dict[str, Any], asked: argparse.Namespace
) -> None:
    """``now`` has this run's settings. ``asked`` has ``None`` for a flag left to the trainer."""
    state = read_state(checkpoint)
    step, saved = state["step"], state.get("settings", {})
    if step > config.steps:
        raise BadInput(
            f"{checkpoint} is already past --steps {config.steps}. Raise it, or change --out."
        )
    changes = {
        name: f"--{name.replace('_', '-')} was {saved[name]} and is now {now[name]}"
        for name in saved
        if name in now and saved[name] != now[name]
    }
    if step == config.steps:
        unused = list(changes.values()) if saved else _rate_differs(checkpoint, config)
        if unused:
            raise BadInput(
                f"the run in {checkpoint.parents[1]} has taken all its {step:,} steps, so this "
                f"would have no effect: {'; '.join(unused)}. Change --out to train anew, or train "
                "for longer."
            )
        return
    for name, change in changes.items():
        was_given = getattr(asked, name, None) is not None
        if was_given and _has_no_effect(name, saved[name], config, step):
            raise BadInput(
                f"cannot resume {checkpoint}: {change}, which has no effect on the steps that "
                "are left. Give the same flags, or another --out."
            )
    if changes:
        print(f"From step {step + 1:,} on: {'; '.join(changes.values())}", flush=True)


def _has_no_effect(name: str, earlier: Any, config: Config, done: int) -> bool:
    if name in ("warmup", "decay"):
        before = replace(config, **{name: earlier})
        # The rate only rises and then falls, so the first and last steps that are left decide.
        ends = (done + 1, config.steps)
        return all(learning_rate(before, step) == learning_rate(config, step) for step in ends)
    return name == "momentum" and config.optimizer != "muon"


def _rate_differs(checkpoint: Path, config: Config) -> list[str]:
    """A checkpoint with no ``settings`` still has the learning rate of its step in the log."""
    with suppress(OSError, ValueError, LookupError):
        rate = learning_rate(config, config.steps)
        for line in read_metrics(checkpoint.parents[1]):
            if line["step"] == config.steps and not math.isclose(line["lr"], rate):
                return [f"the last learning rate was {line['lr']:g}, and these flags give {rate:g}"]
    return []

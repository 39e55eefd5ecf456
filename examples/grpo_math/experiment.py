"""All that a run knows before its ranks start: the model, the problems and the layout."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import engine
import models
import rewards
import settings
import tasks
from everyrank import Run, huggingface, training
from everyrank.huggingface import export
from everyrank.launch import exchange
from meshes import Layout
from settings import Config


@dataclass(frozen=True)
class Experiment:
    run: Run
    config: Config
    #: The model as it is before training.
    base: engine.Model
    tokenizer: models.Tokenizer
    data: tasks.Tasks
    layout: Layout

    @property
    def identity(self) -> dict[str, Any]:
        """What a resumed run must have in common with its checkpoint."""
        config = self.config
        tiny = f"tiny, pretrained for {config.pretrain}"
        return {
            "the model": self.base.source.fingerprint if config.model else tiny,
            "the data": self.data.fingerprint,
            "batch": config.batch,
            "group": config.group,
            "seed": config.seed,
            "optimizer": config.optimizer,
            "the problems within --max-prompt": self.data.used,
            "--instruction": tasks.short_hash(config.instruction),
            "the chat template": tasks.short_hash(self.tokenizer.template),
        }

    @property
    def reward_code(self) -> dict[str, Any]:
        """It may change on a resume, so that a reward which crashed can be mended."""
        return {"reward": rewards.fingerprint(self.config.reward)}

    @property
    def notes(self) -> dict[str, Any]:
        """For the checkpoints, so that a resumed run downloads the model that it began with."""
        return huggingface.pin(self.config.model, self.base.folder) if self.config.model else {}

    def describe_export(self) -> export.Description:
        """In 16 bits, most of GRPO's small updates would be rounded away."""
        data = self.config.data, self.config.val_data
        return export.describe(self.base.source, torch.float32, data)


def prepare(run: Run, config: Config) -> Experiment:
    """Refuse a mesh that does not fit, a missing engine, or a reward or file that cannot work."""
    pinned = training.saved_notes(run)
    base = models.find(config.model, pinned) if config.model else models.tiny_in(run.out)
    layout = settings.layout(config, run.world_size, base)
    if not config.dry_run:
        engine.require(config.engine, base, layout.rollout_tp, config.server)
    tasks.reward(config, base)
    code = rewards.fingerprint(config.reward)
    exchange.require_agreement({"the code of --reward": code}, run.timeout)
    tokenizer = models.tokenizer(base)
    flaw = tasks.answer_check(config, base, run.timeout)
    data = run.load(partial(tasks.prepare, config, base, tokenizer, flaw))
    return Experiment(run, config, base, tokenizer, data, layout)

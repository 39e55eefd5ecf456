"""The problems as prompts for one model, and the reward that goes with them."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import answers
import models
import problems
import rewards
import sums
from engine import Model
from everyrank import BadInput
from everyrank.common.wording import counted, listed
from everyrank.data.summary import EXAMPLES, Summary
from everyrank.launch import environ, exchange
from settings import Config

#: No text averages more characters in a token. A tokenizer needs gigabytes for one huge text.
_MOST_CHARACTERS_IN_A_TOKEN = 100


@dataclass(frozen=True)
class Task:
    question: str
    answer: str
    prompt: tuple[int, ...]
    #: Other answers that are right too.
    alternatives: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tasks:
    train: list[Task]
    held_out: list[Task]
    fingerprint: str
    #: The longest prompt, and the longest sample after it.
    context: int
    summary: Summary
    #: The number and a hash of the training problems that fit ``--max-prompt``.
    used: str


def answer_check(config: Config, model: Model, timeout: timedelta) -> problems.Flaw | None:
    """Trying an answer takes the grader a while, so under ``torchrun`` each rank tries a share."""
    if not config.data or config.reward:  # a reward of your own may want any form of answer
        return None
    flaw = partial(rewards.flaw, reward(config, model))
    if not environ.launched():
        return flaw
    mine: dict[str, str] = {}

    def try_if_mine(answer: str) -> str | None:
        key = short_hash(answer)
        if int(key, 16) % environ.world_size() == environ.rank() and (why := flaw(answer)):
            mine[key] = why
        return mine.get(key)

    # Every rank must reach the exchange. `prepare` reads the file again, and reports its faults.
    with suppress(BadInput, OSError):
        problems.read(config.data, config.reading, config.answer_list, try_if_mine)
    shares = exchange.all_gather(mine, timeout, slow=True)
    flawed = {key: why for share in shares for key, why in share.items()}
    return lambda answer: flawed.get(short_hash(answer))


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def prepare(
    config: Config,
    model: Model,
    tokenizer: models.Tokenizer,
    flaw: problems.Flaw | None,
    path: Path | None,
) -> Tasks:
    if path is None:
        found = sums.problems()
    else:
        found = problems.read(path, config.reading, config.answer_list, flaw)
    summary = found.summary

    def encode(some: list[problems.Problem], kind: str) -> list[Task]:
        kept = []
        for p in some:
            characters = len(p.question) + sum(len(turn.text) for turn in p.turns)
            if characters > config.max_prompt * _MOST_CHARACTERS_IN_A_TOKEN:
                continue
            prompt = tokenizer.encode(f"{p.question} {config.instruction}".strip(), p.turns)
            if len(prompt) <= config.max_prompt:
                kept.append(Task(p.question, p.answer, prompt, p.alternatives))
        if not kept:
            raise BadInput(f"every {kind} problem is longer than --max-prompt {config.max_prompt}.")
        if left_out := len(some) - len(kept):
            summary.add("skipped", f"{counted(left_out, f'{kind} problem')} past --max-prompt")
        return kept

    train = encode(found.train, "training")
    held_out = encode(found.held_out, "held-out")
    if config.eval_problems and config.eval_problems < len(held_out):
        held_out = held_out[: config.eval_problems]
        summary.add("held out", f"the first {len(held_out):,} of them are used (--eval-problems)")
    context = max(len(task.prompt) for task in train + held_out) + config.max_tokens
    room = model.config.get("max_position_embeddings") or model.config.get("n_positions")
    if room and context > room:
        raise BadInput(
            f"the longest prompt and --max-tokens make {context:,} tokens, and the model has room "
            f"for {room:,}. Lower --max-tokens or --max-prompt."
        )
    ends = [f"{tokenizer.decode([token], special=True)} (id {token})" for token in model.stop]
    summary.add("end token", listed(ends) or "none, so every sample runs to --max-tokens")
    if path and model.tiny:
        summary.add("model", "the tiny one knows only the numbers up to 45: give --model")
    for task in train[:EXAMPLES]:
        answer = task.answer if config.reward else answers.reference(task.answer)
        summary.examples.append(f"{tokenizer.decode(task.prompt, special=True)}  →  {answer}")
    used = f"{len(train):,} ({short_hash([task.question for task in train])})"
    return Tasks(train, held_out, found.fingerprint, context, summary, used)


def reward(config: Config, model: Model) -> rewards.Reward:
    if model.tiny and not config.data and not config.reward:
        return sums.reward
    return rewards.load(config.reward)

"""The problems as prompts for one model, and the reward that goes with them."""

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import answers
import models
import problems
import rewards
import sums
from engine import Model
from everyrank import BadInput
from everyrank.common.wording import counted, listed
from everyrank.data.summary import EXAMPLES, Summary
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


def prepare(config: Config, model: Model, tokenizer: models.Tokenizer, path: Path | None) -> Tasks:
    if path is None:
        found = sums.problems()
    else:
        # A reward of your own may want any form of answer, so there is nothing to try it with.
        flaw = None if config.reward else partial(rewards.flaw, reward(config, model))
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
    digest = hashlib.sha256(json.dumps([task.question for task in train]).encode())
    used = f"{len(train):,} ({digest.hexdigest()[:16]})"
    return Tasks(train, held_out, found.fingerprint, context, summary, used)


def reward(config: Config, model: Model) -> rewards.Reward:
    if model.tiny and not config.data and not config.reward:
        return sums.reward
    return rewards.load(config.reward)

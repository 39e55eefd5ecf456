"""A GRPO step against TRL's ``GRPOTrainer``, and the torch engine against ``transformers``.

Both sides get the same weights, problems, reward, batch, lengths and KL term, in float32, with no
activation checkpointing, and with all the cores.
"""

import importlib
import importlib.util
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import Result, outside_file, run_trainer
from everyrank import catalog, training
from everyrank.runtime.checks import Check

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer that it makes

GROUP, KL, LR = 8, 0.001, 1e-6


@dataclass(frozen=True)
class Job:
    name: str
    model: Any
    tokenizer: Any
    problems: list[Any]
    reward: Any
    batch: int
    max_tokens: int
    steps: int
    #: What gives our trainer this model and these problems.
    flags: tuple[object, ...]

    def prompt(self, problem: Any) -> Any:
        return (
            problem.question if self.model.tiny else [{"role": "user", "content": problem.question}]
        )


def jobs(scratch: Path) -> Iterator[Job]:
    import tokenizers
    import transformers

    models, problems, rewards, sums = map(
        importlib.import_module, ("models", "problems", "rewards", "sums")
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(models.Words().ids, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    )
    with redirect_stdout(StringIO()):
        tiny = sums.base_model(scratch / "cache", 600, 0)
    flags: tuple[object, ...] = ("--cache", scratch / "cache")
    yield Job(
        "the tiny Llama", tiny, tokenizer, sums.problems().train, sums.reward, 16, 7, 40, flags
    )

    gsm8k = outside_file(
        "EVERYRANK_TEST_DATA", None, "gsm8k/test.jsonl", "openai/grade-school-math"
    )
    few = scratch / "few.jsonl"  # so few that every step of both sides has the same problem
    few.write_bytes(b"".join(gsm8k.read_bytes().splitlines(keepends=True)[:2]))
    smol = models.find("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer, train = models.tokenizer(smol).inner, problems.read(few).train
    flags = ("--model", smol.folder, "--data", few)
    yield Job("SmolLM2-135M", smol, tokenizer, train, rewards.load(None), 1, 48, 3, flags)


def our_step(job: Job, scratch: Path, ranks: int) -> dict[str, float]:
    """The medians of ``metrics.jsonl``. Both sides leave out their first step."""
    flags = ("--batch", job.batch, "--group", GROUP, "--max-tokens", job.max_tokens, "--kl", KL)
    rest = ("--steps", job.steps, "--checkpoint-every", job.steps, "--lr", LR, "--nproc", ranks)
    quiet = ("--no-prove", "--eval-every", 0, "--eval-problems", 1, "--pass-k", 1)
    run_trainer("grpo_math", scratch / "out", "--device", "cpu", *job.flags, *flags, *rest, *quiet)
    rows = list(training.read_metrics(scratch / "out"))[1:]
    return {key: statistics.median(row[key] for row in rows) for key in rows[0]}


def their_step(job: Job, scratch: Path) -> float:
    import datasets
    import transformers
    import trl

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        texts = (text if isinstance(text, str) else text[0]["content"] for text in completions)
        return [job.reward("", text, right) for text, right in zip(texts, answer, strict=True)]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.monotonic())

    ends: list[float] = []
    config = trl.GRPOConfig(
        output_dir=str(scratch / "trl"),
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=job.batch * GROUP,
        num_generations=GROUP,
        max_completion_length=job.max_tokens,
        max_steps=job.steps,
        learning_rate=LR,
        beta=KL,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"prompt": job.prompt(problem), "answer": problem.answer} for problem in job.problems]
    with redirect_stdout(StringIO()):
        trl.GRPOTrainer(
            model=str(job.model.folder),
            reward_funcs=reward,
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=job.tokenizer,
            callbacks=[Clock()],
        ).train()
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def generation(job: Job, scratch: Path) -> tuple[float, float]:
    """Our tokens a second and theirs, counting up to each sample's stop token. They take turns."""
    import transformers

    engine, models = map(importlib.import_module, ("engine", "models"))
    prompts = [models.tokenizer(job.model).encode(p.question) for p in job.problems[: job.batch]]
    ours = engine.start("torch", engine.Setup(job.model, 2048, scratch))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(job.model.folder, dtype="float32")
    ids, stop = torch.tensor(prompts), list(job.model.stop)

    def our_tokens(seed: int) -> int:
        requests = [
            engine.Request(p, GROUP, seed * len(prompts) + i) for i, p in enumerate(prompts)
        ]
        return sum(len(s.tokens) for g in ours.generate(requests, job.max_tokens, 1.0) for s in g)

    def their_tokens(seed: int) -> int:
        torch.manual_seed(seed)
        options = {"do_sample": True, "top_k": 0, "eos_token_id": stop, "pad_token_id": stop[0]}
        new = theirs.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=job.max_tokens,
            num_return_sequences=GROUP,
            **options,
        )[:, ids.shape[1] :]
        ends = torch.isin(new, torch.tensor(stop)).long()
        return int((ends.cumsum(1) == ends).sum())

    rates: tuple[list[float], list[float]] = [], []
    for seed in range(job.steps):
        for side, tokens in zip(rates, (our_tokens, their_tokens), strict=True):
            began = time.monotonic()
            side.append(tokens(seed) / (time.monotonic() - began))
    return statistics.median(rates[0]), statistics.median(rates[1])


def measure(scratch: Path) -> Iterator[Result]:
    if not importlib.util.find_spec("trl"):
        raise FileNotFoundError("It needs a package: pip install trl")
    with catalog.find("grpo_math").importable():
        for job in jobs(scratch):
            fast, slow = generation(job, scratch)
            detail = f"{fast:,.0f} tokens a second, against {slow:,.0f} for transformers"
            yield Result(Check(f"speed-up of generating, {job.name}", fast / slow, ">=", 1), detail)
            theirs, ours = their_step(job, scratch), our_step(job, scratch, ranks=1)
            detail = (
                f"{ours['seconds']:.3g} s in one process ({ours['generate_seconds']:.3g} s to "
                f"generate, {ours['train_seconds']:.3g} s to train), against {theirs:.3g} s for TRL"
            )
            if job.model.tiny:
                detail += f"; {our_step(job, scratch, ranks=2)['seconds']:.3g} s on 2 ranks"
            speed_up = theirs / ours["seconds"]
            yield Result(Check(f"speed-up of a step, {job.name}", speed_up, ">=", 1), detail)

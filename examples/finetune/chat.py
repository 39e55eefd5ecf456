"""Talk to a model: ``python chat.py runs/mine``. It needs nothing but ``transformers``."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch


def answers(
    folder: Path, questions: Iterable[str], system: str | None, **generation: Any
) -> Iterator[str]:
    """One conversation: each answer sees the questions and answers before it."""
    import transformers

    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    model.to(device)
    messages = [{"role": "system", "content": system}] if system else []
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        ).to(device)
        tokens = model.generate(**prompt, pad_token_id=tokenizer.eos_token_id, **generation)
        answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        yield answer


def typed() -> Iterator[str]:
    try:
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
    except (EOFError, KeyboardInterrupt):
        return


def main() -> None:
    parser = argparse.ArgumentParser(description="Talk to the model in a run's --out.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompt", help="ask this and exit (default: read questions until Ctrl-D)")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--max-tokens", type=int, default=256, help="in an answer (default: 256)")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    flags = parser.parse_args()
    if not (flags.folder / "config.json").is_file():
        parser.error(f"{flags.folder} has no config.json. Give the --out of a finished run.")
    if flags.max_tokens < 1 or not flags.temperature >= 0:
        parser.error("--max-tokens must be 1 or more, and --temperature 0 or more.")
    generation = {"max_new_tokens": flags.max_tokens, "do_sample": flags.temperature > 0}
    if flags.temperature:
        generation["temperature"] = flags.temperature
    questions = typed() if flags.prompt is None else [flags.prompt]
    for answer in answers(flags.folder, questions, flags.system, **generation):
        print(answer, flush=True)


if __name__ == "__main__":
    main()

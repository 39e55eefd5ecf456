"""Text from a trained model: ``python generate.py OUT --prompt "Once upon"``.

``OUT`` is the trainer's ``--out``. It is also a model folder that ``transformers`` can load.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

import tokens
from everyrank import BadInput
from everyrank.flags import number
from everyrank.models import Llama, LlamaConfig

#: What ``transformers`` calls the fields of ``LlamaConfig``.
_NAMES = {
    "vocabulary": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "hidden": "intermediate_size",
    "rope_base": "rope_theta",
    "norm_eps": "rms_norm_eps",
}


def config_files(tokenizer: tokens.Tokenizer) -> list[str]:
    """The names of the files that :func:`save_config` writes."""
    of_tokenizer = ["tokenizer.json", "tokenizer_config.json"] if tokenizer.definition else []
    return ["config.json", *of_tokenizer]


def save_config(out: Path, config: LlamaConfig, context: int, tokenizer: tokens.Tokenizer) -> None:
    """Write what goes with ``model.safetensors``."""
    fields = {theirs: getattr(config, ours) for ours, theirs in _NAMES.items()} | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "float32",
        "max_position_embeddings": context,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": tokenizer.end,
        "everyrank_has_tokenizer": bool(tokenizer.definition),
    }
    (out / "config.json").write_text(json.dumps(fields, indent=2), encoding="utf-8")
    if tokenizer.definition:
        (out / "tokenizer.json").write_text(tokenizer.definition, encoding="utf-8")
        kind = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": tokenizer.end_token}
        (out / "tokenizer_config.json").write_text(json.dumps(kind), encoding="utf-8")


def load_tokenizer(out: Path) -> tokens.Tokenizer:
    """The one that the model was trained with. Any other would print nonsense, and no error."""
    fields = json.loads((out / "config.json").read_bytes())
    is_there = (out / "tokenizer.json").exists()
    if not fields.get("everyrank_has_tokenizer", is_there or fields["eos_token_id"] is not None):
        return tokens.Bytes()
    if not is_there:
        raise BadInput(f"the model was trained with a tokenizer, and {out} has no tokenizer.json")
    return tokens.load(str(out))


def load(out: Path, device: torch.device) -> tuple[Llama, int]:
    """The model, and the context that it was trained with."""
    fields = json.loads((out / "config.json").read_bytes())
    with torch.device("meta"):
        model = Llama(LlamaConfig(**{ours: fields[theirs] for ours, theirs in _NAMES.items()}))
    model.load_state_dict(load_file(out / "model.safetensors", str(device)), assign=True)
    return model, fields["max_position_embeddings"]


@torch.no_grad()
def sample(
    out: Path, prompt: str, length: int, device: torch.device, seed: int, temperature: float = 0.8
) -> str:
    model, context = load(out, device)
    tokenizer = load_tokenizer(out)
    ids = tokenizer.encode([prompt])[0].tolist() or [*tokenizer.separator] or [0]
    generator = torch.Generator(device).manual_seed(seed)
    for _ in range(length):
        logits = model(torch.tensor([ids[-context:]], device=device))[0, -1, : tokenizer.size]
        probabilities = (logits / temperature).softmax(0)
        ids.append(int(torch.multinomial(probabilities, 1, generator=generator)))
    # A model can write control characters, which a terminal would obey.
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in tokenizer.decode(ids))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--prompt", default="\n")
    parser.add_argument("--length", type=number(int, 1, 100_000), default=300, help="in tokens")
    parser.add_argument("--temperature", type=number(float, 1e-3, 100), default=0.8)
    parser.add_argument("--seed", type=number(int, 0, 2**32 - 1), default=0)
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        print(sample(args.out, args.prompt, args.length, device, args.seed, args.temperature))
    except (OSError, ValueError, SafetensorError, BadInput) as error:
        parser.exit(2, f"error: {error}. Is {args.out} the --out of a finished run?\n")

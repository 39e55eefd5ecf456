"""A tiny Llama with random weights, for the pages and rehearsals, which download nothing."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from everyrank import huggingface

TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_SPECIAL = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]


def new_tokenizer() -> Any:
    """A token for each byte, and a chat template that marks no generation, as most do not."""
    transformers = huggingface.require("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    inner.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=_SPECIAL[0], chat_template=TEMPLATE
    )


def write_model(cache: Path, seed: int, **sizes: int) -> Path:
    """A Llama with random weights, in a folder as from the Hub. Ranks may write it at once."""
    transformers, tokenizer = huggingface.require("transformers"), new_tokenizer()
    tiny = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = transformers.LlamaConfig(
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **tiny | sizes,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = transformers.LlamaForCausalLM(config)
    # Under a process group `save_pretrained` writes on rank 0 alone, and each node needs its own.
    config.architectures, state = [type(model).__name__], model.state_dict()
    del state["lm_head.weight"]
    weights = save(state, {"format": "pt"})
    digest = hashlib.sha256(weights + repr(config).encode() + TEMPLATE.encode()).hexdigest()
    folder = cache / f"tiny-{digest[:16]}"  # named by what it holds, it replaces no other
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as partial:
        Path(partial, "model.safetensors").write_bytes(weights)
        config.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        for path in Path(partial).iterdir():
            if not (folder / path.name).exists():
                path.replace(folder / path.name)
    return folder

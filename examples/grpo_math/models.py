"""The tiny Llama, and Hugging Face models. Only the latter import ``transformers``."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from engine import Model
from everyrank import BadInput, huggingface
from everyrank.common.files import replacing
from everyrank.data.messages import Turn
from everyrank.huggingface import encoding, pretrained, structure
from everyrank.huggingface.template import render
from everyrank.models import Llama, LlamaConfig

#: The tiny model's tokens. The first ends a sample, and the last stands for any other word.
WORDS = ("<end>", *map(str, range(46)), "=", "####", "?")
STOP = 0
_SIZES = LlamaConfig(vocabulary=len(WORDS), width=32, hidden=96, heads=4, kv_heads=4)
TINY_CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "float32",
    "vocab_size": _SIZES.vocabulary,
    "hidden_size": _SIZES.width,
    "num_hidden_layers": _SIZES.layers,
    "intermediate_size": _SIZES.hidden,
    "num_attention_heads": _SIZES.heads,
    "num_key_value_heads": _SIZES.kv_heads,
    "rope_theta": _SIZES.rope_base,
    "rms_norm_eps": _SIZES.norm_eps,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": STOP,
    "everyrank_tiny": True,
}


class Tiny(nn.Module):
    """Our Llama, nested as ``transformers`` nests its own, so that the parameters' names agree."""

    def __init__(self) -> None:
        super().__init__()
        self.model = Llama(_SIZES)
        self.lm_head, self.model.lm_head = self.model.lm_head, nn.Identity()

    def forward(self, tokens: Tensor, positions: Tensor | None = None, last: int = 0) -> Tensor:
        return self.lm_head(self.model(tokens, positions)[:, -last:])


def new_tiny(seed: int) -> Tiny:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Tiny()


def tiny_in(folder: Path) -> Model:
    return Model(folder, TINY_CONFIG, (STOP,), tiny=True)


def write_tiny(folder: Path, weights: dict[str, Tensor] | None = None, seed: int = 0) -> Model:
    """A model folder, with random weights by default. Several ranks may write it at once."""
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "config.json") as partial:
        partial.write_text(json.dumps(TINY_CONFIG, indent=2), "utf-8")
    with replacing(folder / "model.safetensors") as partial:
        partial.write_bytes(save(weights or new_tiny(seed).state_dict(), {"format": "pt"}))
    return tiny_in(folder)


def find(name: str, pinned: Mapping[str, Any] | None = None) -> Model:
    """The model in a folder, or the one of that name on the Hugging Face Hub."""
    folder = huggingface.model_folder(name, pinned=pinned)
    config = huggingface.read_config(folder, name)
    if config.get("everyrank_tiny"):
        return tiny_in(folder)
    source = pretrained.in_folder(folder, name)
    in_config = getattr(source.text_config, "eos_token_id", None)
    stop = {*source.stop_tokens, *(in_config if isinstance(in_config, list) else [in_config])}
    if encoding.has_tokenizer(source):
        stop.add(encoding.load_tokenizer(source).eos_token_id)
    return Model(folder, config, tuple(sorted(stop - {None})), hf_config=source.config)


def skeleton(model: Model, dtype: torch.dtype) -> nn.Module:
    """With no memory behind its parameters, to be split before its weights are copied in."""
    if model.tiny:
        with torch.device("meta"):
            return Tiny().to(dtype).eval()
    return pretrained.skeleton(model.source, dtype, **_implementations(model, dtype))


def read_weights(model: Model) -> Iterable[tuple[str, Tensor]]:
    """Its tensors, whole. Those of a Hugging Face model are read a block at a time."""
    if model.tiny:
        return load_file(model.folder / "model.safetensors").items()
    return pretrained.Files(model.source).read()


def load(model: Model, dtype: torch.dtype = torch.float32) -> nn.Module:
    """All of it, on the CPU. Dropout is off, so that the trainer and the engine agree."""
    if not model.tiny:
        return pretrained.load_whole(model.folder, dtype, **_implementations(model, dtype))
    tiny = skeleton(model, dtype)
    tiny.load_state_dict(dict(read_weights(model)), assign=True)
    return tiny.to(dtype)


def _implementations(model: Model, dtype: torch.dtype) -> dict[str, str]:
    options = {"attn_implementation": "sdpa"} if can_branch(model) else {}  # for a mask of booleans
    if dtype == torch.float64:  # as in the proof. The fast kernel for experts does not take it
        options["experts_implementation"] = "eager"
    return options


def can_branch(model: Model) -> bool:
    """Whether :func:`logits` takes ``branches``. Other families have masks of their own."""
    known = not model.tiny and model.config.get("model_type") in ("llama", "qwen2")
    return known and not model.config.get("use_sliding_window")


def logits(
    module: nn.Module, tokens: Tensor, last: int = 0, branches: Tensor | None = None
) -> Tensor:
    """At the ``last`` positions of ``tokens``, or at all. Any padding must be on the right.

    ``branches`` numbers each token's branch. A token sees only its own and branch 0, so one row
    holds several texts with the same start, and the start is computed once.
    """
    if isinstance(module, Tiny):
        return module(tokens, last=last)
    tree = {}
    if branches is not None:
        seen = branches[:, None, :]
        sees = ((seen == branches[:, :, None]) | (seen == 0)).tril()  # [rows, length, length]
        tree = {"attention_mask": sees[:, None], "position_ids": sees.sum(-1) - 1}
    return module(input_ids=tokens, use_cache=False, logits_to_keep=last, **tree).logits[:, -last:]


def outside_blocks(module: nn.Module) -> list[nn.Parameter]:
    inside = {p for block in structure.blocks(module) for p in block.parameters()}
    return [p for p in module.parameters() if p not in inside]


class Words:
    """The tiny model's tokenizer."""

    template = None

    def __init__(self) -> None:
        self.ids = {word: token for token, word in enumerate(WORDS)}

    def encode(self, question: str, turns: Sequence[Turn] = ()) -> tuple[int, ...]:
        return tuple(self.ids.get(word, self.ids["?"]) for word in _joined(turns, question).split())

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return " ".join(WORDS[token] for token in tokens if special or token != STOP)


def _joined(turns: Sequence[Turn], question: str) -> str:
    return "\n".join([*(turn.text for turn in turns), question])


class Chat:
    """A Hugging Face tokenizer. A question is the user's turn, if there is a chat template."""

    def __init__(self, model: Model) -> None:
        self.inner = encoding.load_tokenizer(model.source)
        self.template = self.inner.chat_template

    def encode(self, question: str, turns: Sequence[Turn] = ()) -> tuple[int, ...]:
        if not self.template:
            return tuple(self.inner.encode(_joined(turns, question)))
        chat = [turn.message() for turn in (*turns, Turn("user", question))]
        try:
            text = render(self.inner, chat, {}, prompt=True)
        except TemplateError as error:
            raise BadInput(f"the model's chat template refuses {question!r:.80}: {error}") from None
        return tuple(self.inner.encode(text, add_special_tokens=False))  # the template has them

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return self.inner.decode(list(tokens), skip_special_tokens=not special)


Tokenizer = Words | Chat


def tokenizer(model: Model) -> Tokenizer:
    return Words() if model.tiny else Chat(model)

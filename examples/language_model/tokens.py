"""From text to token ids and back: bytes, or a Hugging Face tokenizer."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from everyrank import BadInput, huggingface

#: For a tokenizer whose own files name no end token.
_ENDINGS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "[SEP]")


class Bytes:
    size = 256
    #: The token that ends a document, if there is one, and what stands between two documents.
    end: int | None = None
    end_token: str | None = None
    separator = (ord("\n"),)
    #: The text of ``tokenizer.json``, which bytes do not need.
    definition = ""
    #: For the summary of the data.
    ending = "none: the tokens are bytes, with a newline between documents"
    #: Notes for a checkpoint, with which a resumed run finds the same tokenizer on the Hub.
    pin: Mapping[str, str] | None = None

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: list[int], special: bool = False) -> str:
        return bytes(ids).decode(errors="replace")


class HuggingFace:
    def __init__(self, name: str, end_token: str | None, revision: str | None) -> None:
        tokenizers = huggingface.require("tokenizers", "a tokenizer")
        from huggingface_hub import hf_hub_download

        path, self.pin = Path(name).expanduser(), None
        try:
            if not path.exists():
                path = Path(hf_hub_download(name, "tokenizer.json", revision=revision))
                # A download's folder is named by its commit.
                self.pin = {"tokenizer": name, "revision": path.parent.name}
            elif path.is_dir():
                path /= "tokenizer.json"
            self.inner = tokenizers.Tokenizer.from_file(str(path))
            end_token = end_token or _named_end(path, self.pin)
        except Exception as error:  # the library raises no narrower kind
            cause = huggingface.first_line(error)
            raise BadInput(f"cannot load a tokenizer.json from {name}: {cause}") from None
        self.inner.no_truncation()
        self.inner.no_padding()
        vocabulary = self.inner.get_vocab()
        self.size = max(vocabulary.values()) + 1
        end_token = end_token or next((end for end in _ENDINGS if end in vocabulary), None)
        if end_token and end_token not in vocabulary:
            raise BadInput(f"{name} has no token {end_token!r}. Name its end with --end-token.")
        self.end_token, self.end = end_token, vocabulary[end_token] if end_token else None
        self.ending = f"{end_token} (id {self.end})"
        if not end_token:
            self.ending = "none is known, so a newline parts the documents. See --end-token"
        self.separator = self.encode(["\n"])[0].tolist() if self.end is None else [self.end]
        self.definition = self.inner.to_str()

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self.inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: list[int], special: bool = False) -> str:
        return self.inner.decode(ids, skip_special_tokens=not special)


def _named_end(path: Path, pin: Mapping[str, str] | None) -> str | None:
    """The ``eos_token`` in the files beside ``tokenizer.json``, which is at ``path``."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        with suppress(FileNotFoundError, EntryNotFoundError):
            found = path.with_name(file)
            if pin:
                found = Path(hf_hub_download(pin["tokenizer"], file, revision=pin["revision"]))
            if end := json.loads(found.read_bytes()).get("eos_token"):
                return end["content"] if isinstance(end, dict) else end
    return None


Tokenizer = Bytes | HuggingFace


def load(
    name: str | None, end_token: str | None = None, pinned: Mapping[str, Any] | None = None
) -> Tokenizer:
    """``pinned`` is the ``pin`` of the tokenizer that the run began with."""
    if end_token and not name:
        raise BadInput("--end-token needs a --tokenizer.")
    revision = pinned["revision"] if pinned and pinned.get("tokenizer") == name else None
    return HuggingFace(name, end_token, revision) if name else Bytes()

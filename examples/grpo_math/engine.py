"""What a rollout engine is: it generates samples, takes new weights, and closes.

``--engine NAME`` picks the module ``NAME_engine``, which has two functions:

``require(model: Model, tp: int, server: str | None) -> None``
    Runs before any rank starts. It raises ``BadInput`` if the engine is not installed, with the
    command that installs it, or if it cannot run this model on ``tp`` devices.

``start(setup: Setup) -> Engine``
    Runs once for each replica: on all of its ranks for ``torch``, and on the first for a server.
"""

import importlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from everyrank.huggingface.pretrained import Pretrained

NAMES = ("torch", "llamacpp", "vllm", "sglang")


class EngineError(RuntimeError):
    """The engine died or refused a request. Its own error message has been printed."""


@dataclass(frozen=True)
class Model:
    """The model as it was before training. Engines see token ids, and never text."""

    #: A Hugging Face folder with ``config.json`` and safetensors weights.
    folder: Path
    #: The contents of ``config.json``.
    config: dict[str, Any]
    #: The tokens that end a sample.
    stop: tuple[int, ...]
    #: The built-in Llama, whose folder has no tokenizer.
    tiny: bool = False
    #: The config as ``transformers`` reads it. The tiny model has none.
    hf_config: Any = None

    @property
    def source(self) -> Pretrained:
        return Pretrained(str(self.folder), self.folder, self.hf_config)


@dataclass(frozen=True)
class Setup:
    model: Model
    #: The most tokens in a prompt and its sample together.
    context: int
    #: A folder for this replica's log and weight files, which other users cannot open. It exists,
    #: and is deleted after the run.
    scratch: Path
    #: The devices of the replica's ranks, all on one machine. Their number is the TP size.
    devices: tuple[torch.device, ...] = (torch.device("cpu"),)
    dtype: torch.dtype = torch.float32
    #: The seconds to wait for a server to start or to answer.
    timeout: float = 600.0
    #: Whether a trainer uses the same devices, so that a server must leave it memory.
    shared: bool = True
    #: ``--server``, the server's program, and ``--server-flags``, to add to its command.
    server: str | None = None
    server_flags: tuple[str, ...] = ()
    #: For ``torch`` alone: the replica's ranks, if there are several, and the most rows at once.
    group: dist.ProcessGroup | None = None
    rows: int = 1024


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    #: How many samples. They are independent draws, and not copies of one.
    count: int
    #: Below 2**31. The same seed and weights give the same samples.
    seed: int


@dataclass(frozen=True)
class Sample:
    #: Without the prompt. The last is a stop token, unless the sample ran out of room.
    tokens: list[int]
    #: Of each token under the plain model, at temperature 1, whatever it was drawn at.
    logprobs: list[float]


class Engine(Protocol):
    def generate(
        self, requests: Sequence[Request], max_tokens: int, temperature: float
    ) -> list[list[Sample]]:
        """Each request's samples, from the whole vocabulary. Temperature 0 takes the likeliest."""

    def update_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Take every parameter, whole, under its Hugging Face name. A tied one comes once.

        Read the stream to its end, because other ranks take part in it. Each tensor is overwritten
        by the next, so copy it or write it out at once. The trainer calls this before the first
        ``generate``, and nothing that was computed with older weights may be used after it.
        """

    def close(self) -> None:
        """Stop what was started. It may be called twice, and after an error."""


def require(name: str, model: Model, tp: int, server: str | None = None) -> None:
    importlib.import_module(f"{name}_engine").require(model, tp, server)


def start(name: str, setup: Setup) -> Engine:
    return importlib.import_module(f"{name}_engine").start(setup)

"""Hugging Face models, for the trainers that start from one.

This file finds a model's folder, and imports neither torch nor ``transformers``. Beside it:

- **The model.** ``pretrained`` reads its files, ``structure`` finds its blocks, ``sharding`` loads
  it into each rank's shards, ``layers`` makes it leaner, ``lora`` adds adapters, ``four_bit``
  quantises what they adapt, and ``export`` writes the result.
- **Its tokens.** ``template`` renders a conversation, ``answers`` finds the answers in that text,
  and ``encoding`` makes labelled tokens of it.
- **Its loss.** ``packing`` lays examples end to end, ``attention`` keeps them apart, and
  ``objective`` runs the model on them.
"""

import importlib
import importlib.util
import json
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from everyrank.errors import BadInput

_DESCRIPTION = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.md", "*.py", "*.yaml"]
_TERMS = ["LICEN?E*", "NOTICE*", "USE_POLICY*"]
#: Folders and files with the same weights in other formats.
_COPIES = ["consolidated*", "original/*", "onnx/*", "metal/*"]


def require(package: str, purpose: str = "a Hugging Face model") -> Any:
    """Import an optional package, or say how to install it."""
    if not importlib.util.find_spec(package):
        raise BadInput(f"{purpose} needs a package: pip install {package}")
    if package in ("bitsandbytes", "peft"):  # peft would import it too, with its first adapter
        _import_bitsandbytes_offline()
    module = importlib.import_module(package)
    if package == "transformers":
        module.logging.disable_progress_bar()
    return module


def _import_bitsandbytes_offline() -> None:
    """On some CPUs, importing it would download a kernel from the Hub and run it."""
    if "bitsandbytes" in sys.modules or not importlib.util.find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # that it could not
    downloader = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if downloader:
            sys.modules["kernels"] = downloader


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _download(name: str, weights: bool, revision: str | None) -> Path:
    require("transformers")
    from huggingface_hub import errors, snapshot_download

    wanted = [*_DESCRIPTION, *_TERMS, *(["*.safetensors"] if weights else [])]
    in_folders = [f"*/{pattern}" for pattern in wanted if pattern != "*.jinja"]
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=_COPIES + in_folders
            )
        )
    except errors.GatedRepoError:
        raise BadInput(
            f"--model {name} is gated. Accept its terms at https://huggingface.co/{name}, and then "
            "run `hf auth login`, or set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise BadInput(
            f"--model {name} is not a folder, and the Hub shows you no model of that name. For a "
            "private one, run `hf auth login`, or set HF_TOKEN."
        ) from None
    except Exception as error:  # its errors share no narrower kind
        raise BadInput(
            f"--model {name} is not a folder, and cannot be downloaded: {first_line(error)}"
        ) from None


def pin(name: str, folder: Path) -> dict[str, str | None]:
    """Notes for a checkpoint, so that :func:`model_folder` finds the same files on a resume."""
    if Path(name).expanduser().is_dir():
        return {"model": str(folder), "revision": None}
    return {"model": name, "revision": folder.name}  # a download's folder is named by its commit


def model_folder(
    name: str, weights: bool = True, pinned: Mapping[str, Any] | None = None, four_bit: bool = False
) -> Path:
    """The folder ``name``, or a download of the model of that name on the Hugging Face Hub.

    :param pinned: what :func:`pin` gave when the run began. The Hub may have a newer revision.
    :param four_bit: whether files in the 4-bit format of ``bitsandbytes`` will do.
    """
    folder = Path(name).expanduser().absolute()
    if not folder.is_dir():
        revision = pinned.get("revision") if pinned and pinned.get("model") == name else None
        folder = _download(name, weights, revision)
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise BadInput(f"--model {name} is a LoRA adapter. Give the model that it is merged into.")
    if quantisation := read_config(folder, name).get("quantization_config"):
        if not (isinstance(quantisation, dict) and quantisation.get("load_in_4bit")):
            raise BadInput(f"--model {name} is quantised. Give the model in 16 or 32 bits.")
        if not four_bit:
            raise BadInput(
                f"--model {name} is quantised to 4 bits. finetune and dpo train adapters on it "
                "with --four-bit. For anything else, give the model in 16 or 32 bits."
            )
    if weights and not any(folder.glob("*.safetensors")):
        raise BadInput(f"--model {name} has no weights in safetensors files.")
    return folder


def read_config(folder: Path, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"--model {name} has no readable config.json: {error}") from None


def causal_config(folder: Path, name: str) -> Any:
    """The config as ``transformers`` reads it. Code that comes with a model is never run."""
    transformers = require("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each model checks its own fields, with errors of several kinds
        raise BadInput(f"--model {name}: {first_line(error)}") from None
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise BadInput(f"--model {name} is a {config.model_type}, and not a causal LM.")
    return config

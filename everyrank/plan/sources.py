"""Finding a model: among the presets, in a file or a folder, or on the Hugging Face Hub."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from everyrank import huggingface
from everyrank.errors import BadInput
from everyrank.plan.commands import beyond_our_llama
from everyrank.plan.config import Uncovered, from_config, read_config
from everyrank.plan.shapes import Job, preset
from everyrank.plan.state import Counts
from everyrank.plan.tables import FINETUNE, MODELS, PRESETS

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*", re.ASCII)
#: Building a model with more blocks than this would take minutes.
_MOST_LAYERS = 1024


def listed(name: str) -> dict[str, Any] | None:
    """The table's row for a preset, or for its name on the Hub, unless a folder has that name."""
    hub = {} if os.path.exists(name) else {row["hub"].lower(): row for row in MODELS.values()}
    return (MODELS | hub).get(name.lower())


def find_job(name: str, finetune: bool | None = True, download: bool = True) -> Job:
    """The job for a preset, a ``config.json``, its folder, or a name on the Hugging Face Hub.

    :param finetune: if false, the job is for ``language_model`` where that can build the model.
        ``None`` means true for a published model or a folder with weights, and otherwise false.
    :param download: if false, a name must be in the planner's table or in the Hub's local cache.
    :raises BadInput: also for an architecture that the formulas do not cover.
    """
    if name.lower() in PRESETS and (finetune is False or not listed(name)):
        job = preset(name.lower())
    elif row := listed(name):
        return _named(from_config(row["config"]), row["hub"])
    elif os.path.exists(place := os.path.expanduser(name)):
        job = replace(read_config(Path(place).absolute()), weights=_with_weights(Path(place)))
        if job.weights and finetune is not False:
            return _finetuning(job, job.weights)
    elif _HUB_NAME.fullmatch(name) and not _is_mistyped_path(name):
        return _named(read_config(_from_hub(name, download)), name)
    else:
        raise BadInput(
            f"{name[:200]!r} is neither a preset, a file or folder that can be read, nor a Hugging "
            "Face name such as Qwen/Qwen3-8B. --help lists the presets."
        )
    return replace(job, trainer="finetune") if finetune or beyond_our_llama(job.model) else job


def _named(job: Job, name: str) -> Job:
    return _finetuning(replace(job, model=replace(job.model, name=name)), name)


def _finetuning(job: Job, weights: str) -> Job:
    context = min(FINETUNE["context"], job.context)
    return replace(
        job, trainer="finetune", weights=weights, batch=FINETUNE["batch"], context=context
    )


def _with_weights(place: Path) -> str | None:
    folder = place.parent if place.name == "config.json" else place
    return str(folder.absolute()) if folder.is_dir() and any(folder.glob("*.safetensors")) else None


def _is_mistyped_path(name: str) -> bool:
    return name.lower().endswith(".json") or os.path.exists(os.path.dirname(name))


def _from_hub(name: str, download: bool) -> Path:
    hub = huggingface.require("huggingface_hub", "a Hugging Face name")
    try:
        return Path(hub.hf_hub_download(name, "config.json", local_files_only=not download))
    except Exception as error:  # its errors share no narrower kind
        raise BadInput(
            f"{name} is no folder, and its config.json cannot be downloaded: "
            f"{huggingface.first_line(error).rstrip('.')}. A gated model needs `hf auth login`."
        ) from None


def count_parameters(uncovered: Uncovered) -> tuple[Counts, str]:
    """The sizes and the class of the model as ``transformers`` builds it, without memory.

    Nothing that the config names is run or fetched: neither its own code nor its kernels.
    """
    try:
        transformers = huggingface.require("transformers", "counting them")
    except BadInput as error:
        raise BadInput(f"{uncovered} To have it counted, install transformers.") from error
    import torch

    try:
        config = transformers.AutoConfig.for_model(**_sizes_only(uncovered.config))
        if (getattr(config.get_text_config(), "num_hidden_layers", 0) or 0) > _MOST_LAYERS:
            raise ValueError(f"it has over {_MOST_LAYERS:,} layers")
        kinds = ["Seq2SeqLM"] if config.is_encoder_decoder else ["CausalLM"]
        autos = (getattr(transformers, f"AutoModelFor{k}") for k in (*kinds, "ImageTextToText"))
        auto = next((a for a in autos if type(config) in a._model_mapping), transformers.AutoModel)
        with torch.device("meta"):
            model = auto.from_config(config, trust_remote_code=False, attn_implementation="eager")
    except Exception as error:  # each model checks its own fields, with errors of several kinds
        cause = huggingface.first_line(error).partition(". Should contain")[0][:120]
        raise BadInput(f"{uncovered} transformers cannot build it to count them: {cause}") from None
    return _counts(model), type(model).__name__


def _counts(model: Any) -> Counts:
    from torch import nn
    from transformers.pytorch_utils import Conv1D  # GPT-2's linear layer

    def blocks_of(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList):
            return list(module)
        return [block for child in module.children() for block in blocks_of(child)]

    blocks = blocks_of(model)
    inside = {p for block in blocks for p in block.parameters()}
    layers = {m for block in blocks for m in block.modules() if type(m) in (nn.Linear, Conv1D)}
    return Counts(
        parameters=sum(p.numel() for p in model.parameters()),
        linear=sum(p.numel() for layer in layers for p in layer.parameters() if p.dim() == 2),
        block=max((sum(p.numel() for p in block.parameters()) for block in blocks), default=0),
        root=sum(p.numel() for p in model.parameters() if p not in inside),
    )


def _sizes_only(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _sizes_only(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.endswith(("_implementation", "auto_map", "quantization_config"))
    }

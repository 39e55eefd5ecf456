"""The pretrained model: finding it, building it without memory, and reading it a block at a time.

A file's tensors often differ from the model's. GPT-2's names lack a prefix, and a mixture of
experts has a matrix for each expert where the model stacks them. ``transformers`` knows these
conversions, but its public way to apply them loads the whole model. So this file, and no other,
calls the functions behind ``from_pretrained``, for one block at a time.
"""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from everyrank import BadInput, huggingface
from everyrank.common.wording import listed

GENERATION = "generation_config.json"


@dataclass(frozen=True)
class Pretrained:
    #: A name on the Hub, or an absolute path.
    name: str
    folder: Path
    config: Any

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def fingerprint(self) -> str:
        return huggingface.fingerprint(self.folder, huggingface.read_config(self.folder, self.name))

    @property
    def generation(self) -> dict[str, Any]:
        """Its settings for ``generate``."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.folder / GENERATION).read_bytes()))
        kind = huggingface.require("transformers").GenerationConfig
        return kind.from_model_config(self.config).to_diff_dict()

    @property
    def stop_tokens(self) -> list[int]:
        known = self.generation.get("eos_token_id")
        return known if isinstance(known, list) else [] if known is None else [known]

    def files(self) -> list[Path]:
        index = self.folder / "model.safetensors.index.json"
        if (self.folder / "model.safetensors").exists() or not index.exists():
            return [self.folder / "model.safetensors"]
        names = json.loads(index.read_bytes())["weight_map"].values()
        return [self.folder / name for name in sorted(set(names))]


def find(name: str, weights: bool = True, pinned: Mapping[str, Any] | None = None) -> Pretrained:
    """Refuses, before any rank starts, files that do not fill the model."""
    folder = huggingface.model_folder(name, weights, pinned)
    config = huggingface.causal_config(folder, name)
    found = Pretrained(str(folder) if Path(name).expanduser().is_dir() else name, folder, config)
    if weights:
        try:
            _untie_if_they_differ(found)
            Files(found)
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise BadInput(f"--model {name} has a missing or damaged file: {error}") from None
    return found


def skeleton(pretrained: Pretrained) -> Any:
    """The model in float32, with its parameters on the meta device and its buffers in memory.

    Buffers such as RoPE's ``inv_freq`` are computed as the model is built, and are in no file.
    Under ``torch.device("meta")`` they would be lost.
    """

    def to_meta(module: nn.Module, name: str, p: nn.Parameter | None) -> nn.Parameter | None:
        return p if p is None or p.is_meta else nn.Parameter(p.to("meta"), p.requires_grad)

    auto = huggingface.require("transformers").AutoModelForCausalLM
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = auto.from_config(copy.deepcopy(pretrained.config), dtype=torch.float32)
    return model.eval()  # no dropout, whose masks would differ with the mesh


def aliases(model: nn.Module) -> dict[str, str]:
    """For each further name of a tied parameter, its first name."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in named if name != first[parameter]}


def assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def by_block(names: Iterable[str]) -> list[list[str]]:
    """The names in groups: those of one numbered block, and all the others."""
    groups = defaultdict(list)
    for name in names:
        groups[match[0] if (match := re.match(r".*?\.\d+\.", name)) else ""].append(name)
    return list(groups.values())


class Files:
    """The model's files, under the model's own names and shapes."""

    def __init__(self, pretrained: Pretrained) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self._homes, shapes = skeleton(pretrained), {}, {}
        self._conversions: Any = get_model_conversion_mapping(self._model)
        self._aliases = aliases(self._model)
        for path in pretrained.files():
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    self._homes[key] = path
                    shapes[key] = torch.empty(file.get_slice(key).get_shape(), device="meta")
        # Converting the shapes alone shows what is missing, and which conversions apply.
        needed = {self._aliases.get(name, name) for name in self._model.state_dict()}
        needed -= {name for name, _ in self._model.named_buffers()}
        if missing := sorted(needed - self._convert(shapes, "meta").keys()):
            raise BadInput(
                f"--model {pretrained.name}: its files lack {listed(missing)}, or hold them in "
                "other shapes than config.json gives. It may not be a causal LM."
            )
        self.shapes = {key: tensor.shape for key, tensor in shapes.items()}
        self._renamed = self._find_renamed()
        state = self._model.state_dict()
        way_back = self.as_stored({name: state[name] for name in needed})
        if odd := sorted(key for key, t in way_back.items() if self.shapes.get(key) != t.shape):
            raise BadInput(
                f"--model {pretrained.name}: transformers would save {listed(odd)} otherwise than "
                "its files have them. Load it, save it with save_pretrained, and give that folder."
            )

    def _find_renamed(self) -> dict[str, list[str]]:
        """For each of the model's tensors that the files hold as it is, its names there."""
        from transformers import core_model_loading as loading

        renamings = [c for c in self._conversions if isinstance(c, loading.WeightRenaming)]
        converters = [c for c in self._conversions if isinstance(c, loading.WeightConverter)]
        state, prefix = self._model.state_dict(), self._model.base_model_prefix
        renamed = defaultdict(list)
        for key in self._homes:
            name, converted = loading.rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, converted = key, None
            if name in state and not converted:
                renamed[self._aliases.get(name, name)].append(key)
        return dict(renamed)

    def _convert(self, stored: dict[str, Any], device: str) -> dict[str, Tensor]:
        from transformers.core_model_loading import convert_and_load_state_dict_in_model
        from transformers.modeling_utils import LoadStateDictConfig

        before = self._model.state_dict(keep_vars=True)
        how = LoadStateDictConfig(device_map={"": device}, weight_mapping=self._conversions)
        convert_and_load_state_dict_in_model(self._model, stored, how)
        loaded = {}
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if tensor is not before[name]:
                loaded[self._aliases.get(name, name)] = tensor.detach()
                assign(self._model, name, before[name])
        return loaded

    def read(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor, on the CPU. No more than one block is in memory at a time."""
        used = self._model._weight_conversions
        for group in by_block(self._homes):
            # Outside the blocks lie the largest matrices, which need no company.
            for keys in [group] if re.search(r"\.\d+\.", group[0]) else [[key] for key in group]:
                with ExitStack() as stack:
                    paths = {self._homes[key] for key in keys}
                    files = {path: stack.enter_context(safe_open(path, "pt")) for path in paths}
                    slices = {key: files[self._homes[key]].get_slice(key) for key in keys}
                    yield from self._convert(slices, "cpu").items()
        self._model._weight_conversions = used

    def as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The way back: one block's tensors, under the names and shapes that the files had."""
        from transformers.core_model_loading import revert_weight_conversion

        stored = {key: t for name, t in tensors.items() for key in self._renamed.get(name, ())}
        buffers, prefix = dict(self._model.named_buffers()), f"{self._model.base_model_prefix}."
        rest = {n: t for n, t in tensors.items() if n not in self._renamed and n not in buffers}
        for key, tensor in revert_weight_conversion(self._model, rest).items():
            stored[key if key in self._homes else key.removeprefix(prefix)] = tensor
        return stored

    def stored(self, key: str) -> Tensor:
        """One tensor, just as its file has it."""
        with safe_open(self._homes[key], "pt") as file:
            return file.get_tensor(key)


def _untie_if_they_differ(pretrained: Pretrained) -> None:
    """A config can say tied while the files hold two matrices. ``transformers`` keeps both."""
    corners = {}
    tied = aliases(skeleton(pretrained))
    for path in pretrained.files():
        with safe_open(path, "pt") as file:
            for key in {*tied, *tied.values()}.intersection(file.keys()):
                corners[key] = file.get_slice(key)[:1024].clone()
    if any({a, b} <= corners.keys() and not corners[a].equal(corners[b]) for a, b in tied.items()):
        pretrained.config.tie_word_embeddings = pretrained.text_config.tie_word_embeddings = False


def blocks(module: nn.Module) -> list[nn.Module]:
    """The model's layers: what its outermost lists of modules hold."""
    if isinstance(module, nn.ModuleList):
        return [block for block in module if not isinstance(block, nn.ModuleList)]
    return [block for child in module.children() for block in blocks(child)]


def routers(model: nn.Module) -> list[nn.Parameter]:
    """In a mixture of experts, the weights that choose each token's experts."""
    return [
        parameter
        for layer in model.modules()
        for name, child in layer.named_children()
        if name == "router" or (name == "gate" and hasattr(layer, "experts"))
        for parameter in child.parameters()
    ]


def language_model(model: Any) -> Any:
    """All of the model, or its part for text if it also takes images or sound."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()

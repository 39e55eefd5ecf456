"""The classifier and its input. Nothing here knows of ranks."""

import functools
import json
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from everyrank import BadInput, huggingface, training
from everyrank.common.files import sha256_of
from everyrank.models import ConvNet

TIMM = "timm/"
CONFIG = "model.json"


@dataclass(frozen=True)
class ModelConfig:
    """All that it takes to build the model again. It is saved as ``model.json``."""

    model: str
    classes: tuple[str, ...]
    size: int
    channels: int
    width: int
    batch_norm: bool
    pretrained: bool
    #: Of each colour, from 0 to 1. The input is ``(x - mean) / std``.
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)
    #: For each type of pixel that needs it, the values that become 0 and 255. A ``model.json`` may
    #: lack it, and then no pixels are scaled.
    pixel_scale: Mapping[str, Sequence[float]] | None = None

    def save(self, folder: Path) -> None:
        (folder / CONFIG).write_text(json.dumps(asdict(self), indent=2), encoding="utf-8")

    def build(self) -> nn.Module:
        model: nn.Module
        if self.model == "convnet":
            model = ConvNet(
                len(self.classes), self.channels, self.size, self.width, self.batch_norm
            )
        elif self.model.startswith(TIMM):
            model = _timm_model(self, pretrained=False)
        else:
            options: dict[str, Any] = {"num_classes": len(self.classes)}
            if self.model in ("googlenet", "inception_v3"):  # without their extra heads
                options |= {
                    "aux_logits": False,
                    "init_weights": True,
                    "transform_input": self.pretrained,
                }
            if self.model.startswith("vit_"):
                options["image_size"] = self.size
            model = _torchvision(self.model).get_model(self.model, **options)
        return model.to(memory_format=torch.channels_last)


def _torchvision(name: str) -> Any:
    from torchvision import models  # it is slow to import, and the convnet does without

    if name not in (names := models.list_models(models)):
        raise BadInput(
            f"--model {name} is unknown. There are: convnet, timm/NAME, {', '.join(names)}."
        )
    return models


@functools.cache
def timm_settings(name: str) -> Any:
    """What timm knows of a model's published weights, such as their normalisation."""
    timm = huggingface.require("timm", f"--model {name}")
    try:
        if timm.is_model(name.removeprefix(TIMM)):
            return timm.get_pretrained_cfg(name.removeprefix(TIMM)) or timm.models.PretrainedCfg()
    except RuntimeError:  # the architecture is known, and the tag after its dot is not
        pass
    like = timm.list_pretrained(name.removeprefix(TIMM).partition(".")[0] + "*")[:8]
    hint = f"These are: {', '.join(like)}." if like else "timm.list_pretrained() has the names."
    raise BadInput(f"--model {name} is not in timm {timm.__version__}. {hint}")


def _timm_model(config: ModelConfig, pretrained: bool) -> Any:
    options = {"img_size": config.size} if timm_settings(config.model).fixed_input_size else {}
    import timm

    name = config.model.removeprefix(TIMM)
    return timm.create_model(name, pretrained, num_classes=len(config.classes), **options)


def parameters_and_activations(config: ModelConfig) -> tuple[int, float]:
    """How many parameters it has, and how many activations it saves for each image."""
    kept: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        base = tensor if tensor._base is None else tensor._base  # views share their memory
        if base.is_floating_point() and not isinstance(base, nn.Parameter):
            kept[id(base)] = base

    try:
        model = config.build().to("meta")  # shapes, without memory or arithmetic
        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
            model(torch.empty(2, config.channels, config.size, config.size, device="meta"))
    except (AssertionError, RuntimeError) as error:
        raise BadInput(f"{config.model} cannot take --size {config.size}: {error}") from None
    return sum(map(Tensor.numel, model.parameters())), sum(map(Tensor.numel, kept.values())) / 2


def weights_origin(weights: str | None, saved: Mapping[str, Any]) -> dict[str, Any]:
    """``--weights``, and a ``fingerprint`` that tells them from others: their name, or a hash.

    ``saved`` is what this gave when the run began. A resumed run has no more need of the file.
    """
    if not weights or not (path := Path(weights).expanduser()).suffix:
        return {"weights": weights, "fingerprint": weights and weights.upper()}
    try:
        digest = sha256_of(path)[:16]
    except OSError as error:
        if saved.get("weights") == weights:
            return dict(saved)
        return {"weights": weights, "fingerprint": f"unreadable ({error.strerror})"}
    return {"weights": weights, "fingerprint": f"a file with the hash {digest}"}


def starting_weights(config: ModelConfig, weights: str | None) -> dict[str, Tensor]:
    """Refuse a model that cannot take the images. Return the pretrained weights that it keeps."""
    if config.model == "convnet" and not weights:
        return {}
    try:
        model = config.build().eval()
        with torch.no_grad():
            model(torch.zeros(1, config.channels, config.size, config.size))
    except (AssertionError, RuntimeError) as error:
        raise BadInput(f"{config.model} cannot take --size {config.size}: {error}") from None
    if not weights:
        return {}
    found, own = _read_weights(config, weights), model.state_dict()
    head = [name for name in own if own[name].dim() > 1][-1].removesuffix("weight")
    # The last layer stays new. Old weights may lack BatchNorm's counters.
    wanted = [n for n in own if not n.startswith(head) and not n.endswith("num_batches_tracked")]
    if odd := [n for n in wanted if n not in found or found[n].shape != own[n].shape]:
        raise BadInput(
            f"--weights {weights} do not fit {config.model} at this --size: see {odd[0]}."
        )
    return {name: found[name] for name in wanted}


def _read_weights(config: ModelConfig, weights: str) -> dict[str, Tensor]:
    """Neither reader runs code from the file."""
    model, path = config.model, Path(weights).expanduser()
    if model.startswith(TIMM) and not path.suffix:
        if weights.upper() != "DEFAULT":
            raise BadInput(f"--weights for {model} is a file or none. Its name picks the others.")
        try:
            return _timm_model(config, pretrained=True).state_dict()
        except Exception as error:  # the Hub's errors share no narrower kind
            cause = huggingface.first_line(error)
            raise BadInput(f"cannot download the weights of {model}: {cause}") from None
    try:
        if path.suffix.lower() == ".safetensors":
            found = load_file(path)
        elif path.suffix or model == "convnet":
            found = torch.load(path, map_location="cpu", weights_only=True)
        else:
            known = _torchvision(model).get_model_weights(model).__members__
            if weights.upper() not in known:
                raise BadInput(
                    f"--weights for {model} is a file, none, or one of {', '.join(known)}."
                )
            found = known[weights.upper()].get_state_dict(check_hash=True, weights_only=True)
    except pickle.UnpicklingError:
        raise BadInput(
            f"--weights {weights} holds more than tensors, so it is not loaded."
        ) from None
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        raise BadInput(f"cannot read --weights {weights}: {error}") from None
    if not isinstance(found, dict):
        raise BadInput(f"--weights {weights} is not a state dict.")
    # Wrappers add prefixes, and DenseNet's published files say "norm.1" for the model's "norm1".
    noise = r"^(module\.|_orig_mod\.)+"
    if model.startswith("densenet"):
        noise += r"|(?<=norm|conv)\.(?=\d)"
    return {re.sub(noise, "", name): tensor for name, tensor in found.items()}


def as_input(pixels: Tensor, config: ModelConfig) -> Tensor:
    """From bytes ``[n, height, width, channels]`` to the scale that the model expects."""
    x = pixels.permute(0, 3, 1, 2).float()  # channels-last in memory, with no copy of its own
    if x.shape[1] == 1:
        return x.div_(64).sub_(1)
    statistics = torch.tensor([config.mean, config.std]) * 255
    mean, deviation = training.to_device(statistics, x.device)[..., None, None]
    return x.sub_(mean).div_(deviation)


def augmented(x: Tensor, draws: Tensor) -> Tensor:
    """A crop of each image, at full size and perhaps mirrored, by four numbers from 0 to 1 each."""
    side = 0.7 + 0.3 * draws[:, 0]
    theta = x.new_zeros(len(x), 2, 3)
    theta[:, 0, 0] = torch.where(draws[:, 1] < 0.5, -side, side)
    theta[:, 1, 1] = side
    theta[:, :, 2] = (1 - side[:, None]) * (2 * draws[:, 2:] - 1)
    grid = F.affine_grid(theta, list(x.shape), align_corners=False)
    cropped = F.grid_sample(x, grid, padding_mode="border", align_corners=False)
    return cropped.contiguous(memory_format=torch.channels_last)

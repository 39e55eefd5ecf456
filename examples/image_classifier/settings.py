"""The config, its presets and flags, and what is refused before any rank starts."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace

import network
from everyrank import BadInput, training
from everyrank.data import IMAGES_HELP, images, pixels
from everyrank.training import setting


@dataclass(frozen=True, kw_only=True)
class Config(training.Config):
    PATHS = (*training.Config.PATHS, "weights", "labels")

    model: str = setting(
        "convnet",
        "convnet, one of torchvision, timm/NAME",
        type=str.lower,
        metavar="NAME",
        heading="model and images",
    )
    weights: str | None = setting(
        None, "to start from: DEFAULT, another name, a file, or none", metavar="NAME"
    )
    width: int = setting(16, "the convnet's first channels", limits=(1, 1024))
    batch_norm: bool = setting(False, "in the convnet")
    size: int = setting(28, "images become N × N pixels", limits=(4, 1024))
    augment: bool = setting(False, "crop and mirror the training images at random")
    label_smoothing: float = setting(0.0, limits=(0, 1))
    labels: str | None = setting(
        None, "a table of them, or: folders (default: what is there)", metavar="FILE"
    )

    @property
    def packages(self) -> list[str]:
        return super().packages + (["timm"] if self.model.startswith(network.TIMM) else [])

    def can_use(self, world_size: int) -> bool:
        """Whether the batch splits evenly, into at least the two images that BatchNorm needs."""
        return world_size == 1 or (self.batch % world_size == 0 and self.batch // world_size >= 2)


DEMO = Config(
    batch=96,
    steps=186,
    optimizer="muon",
    lr=6e-3,
    warmup=10,
    decay=0.7,
    momentum=0.8,
    weight_decay=0.01,
    clip=5.0,
    checkpoint_every=62,
    eval_every=62,
    prove=True,
)
CPU = replace(
    DEMO,
    preset="cpu",
    label_smoothing=0.1,
    batch=240,
    steps=420,
    lr=1.4e-2,
    decay=0.85,
    checkpoint_every=1000,
    eval_every=0,
    prove=False,
)
FINETUNE = replace(
    DEMO,
    preset="finetune",
    model="resnet18",
    weights="DEFAULT",
    size=160,
    augment=True,
    batch=48,
    steps=300,
    optimizer="adamw",
    lr=3e-4,
    warmup=20,
    precision="auto",
    checkpoint_every=50,
    eval_every=50,
    prove=False,
)
GPU = replace(
    FINETUNE,
    preset="gpu",
    model="resnet50",
    weights=None,
    size=224,
    label_smoothing=0.1,
    batch=256,
    steps=50_000,
    lr=1e-3,
    warmup=1000,
    weight_decay=0.05,
    compile=True,
    checkpoint_every=1000,
    eval_every=1000,
)
PRESETS = {config.preset: config for config in (DEMO, CPU, FINETUNE, GPU)}


def parse(argv: Sequence[str]) -> Config:
    config = training.parse_config(argv, "image_classifier", PRESETS, IMAGES_HELP)
    if config.model.startswith(network.TIMM):  # unless the flags say otherwise, it is fine-tuned
        argv = ["--preset", FINETUNE.preset, "--weights", "DEFAULT", *argv]
        config = training.parse_config(argv, "image_classifier", PRESETS, IMAGES_HELP)
    return config


def validate(config: Config, world_size: int) -> Config:
    if config.batch % world_size:
        raise BadInput(f"--batch {config.batch} must be a multiple of the {world_size} ranks.")
    return replace(config, weights=None) if str(config.weights).lower() == "none" else config


def smoke_run(config: Config, can_shard: bool) -> Config:
    return replace(
        config,
        model="convnet",
        weights=None,
        width=4,
        size=28,
        batch=128,
        data=images.SAMPLE,
        labels=None,
    )


def model_config(
    config: Config, classes: tuple[str, ...], channels: int, scale: pixels.Scale | None = None
) -> network.ModelConfig:
    made = network.ModelConfig(
        model=config.model,
        classes=classes,
        size=config.size,
        channels=channels,
        width=config.width,
        batch_norm=config.batch_norm,
        pretrained=bool(config.weights),
        pixel_scale=scale,
    )
    if config.model.startswith(network.TIMM):
        published = network.timm_settings(config.model)
        return replace(made, mean=published.mean, std=published.std)
    return made


def gpu_bytes(config: Config, world_size: int) -> float | None:
    """For ten classes. Each weight also has a gradient, and AdamW's two averages."""
    if config.model.startswith(network.TIMM) and not importlib.util.find_spec("timm"):
        return None  # only the job needs it
    model = model_config(config, images.SAMPLE_CLASSES, 3)
    parameters, activations = network.parameters_and_activations(model)
    number_bytes = 4 if config.precision == "fp32" else 2
    return 16 * parameters + number_bytes * activations * config.batch / world_size

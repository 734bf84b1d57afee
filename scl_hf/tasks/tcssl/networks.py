"""Networks for small images that neither transformers nor timm has: wide residual ones, and a plain one for CPUs."""

from collections.abc import Iterator
from dataclasses import field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForImageClassification
from transformers.modeling_outputs import ImageClassifierOutputWithNoAttention

from scl_hf.training.config import StoredConfig
from scl_hf.training.model import StoredModel

PRESETS: dict[str, dict[str, Any]] = {
    "wrn-28-2": {},
    "wrn-28-135": {"hidden_sizes": [135, 270, 540]},
    "wrn-37-2": {"hidden_sizes": [32, 64, 128, 256], "image_size": 96},
    "small-convnet": {"residual": False, "stem_size": 24, "hidden_sizes": [48, 96], "blocks": 2},
}


class ConvNetConfig(StoredConfig):
    """By default WideResNet-28-2: a stage for each hidden size, of `blocks` blocks or, if plain, convolutions."""

    model_type = "scl_convnet"
    remote_classes: ClassVar = {
        "AutoConfig": "ConvNetConfig",
        "AutoModelForImageClassification": "ConvNetForImageClassification",
    }

    hidden_sizes: list[int] = field(default_factory=lambda: [32, 64, 128])
    blocks: int = 4
    stem_size: int = 16
    residual: bool = True
    image_size: int = 32


def _activation(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(0.1, inplace=True))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activation = _activation(inputs)
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            _activation(outputs),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if (inputs, stride) != (outputs, 1) else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.activation(x)
        total: Tensor = self.residual(active) + (x if self.shortcut is None else self.shortcut(active))
        return total


def _wide_resnet(config: ConvNetConfig) -> Iterator[nn.Module]:
    yield nn.Conv2d(3, channels := config.stem_size, 3, 1, 1, bias=False)
    for stage, width in enumerate(config.hidden_sizes):
        for block in range(config.blocks):
            yield Block(channels, channels := width, 2 if stage and not block else 1)
    yield from (_activation(channels), nn.AdaptiveAvgPool2d(1))


def _plain(config: ConvNetConfig) -> Iterator[nn.Module]:
    """In a run of minutes, this learns faster than a residual network of the same cost."""
    yield from (nn.Conv2d(3, channels := config.stem_size, 4, 2, 1, bias=False), _activation(channels))
    for width in config.hidden_sizes:
        for block in range(config.blocks):
            yield nn.Conv2d(channels, channels := width, 3, 1, 1, bias=False)
            yield from (nn.Identity() if block else nn.MaxPool2d(2), _activation(channels))
    yield nn.AdaptiveMaxPool2d(1)


class ConvNetForImageClassification(StoredModel):
    config: ConvNetConfig
    main_input_name = "pixel_values"

    def __init__(self, config: ConvNetConfig) -> None:
        super().__init__(config)
        self.layers = nn.Sequential(*(_wide_resnet if config.residual else _plain)(config))
        self.classifier = nn.Linear(config.hidden_sizes[-1], config.num_labels)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d | nn.Linear | nn.BatchNorm2d):
            module.reset_parameters()

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> ImageClassifierOutputWithNoAttention:
        features = self.layers(pixel_values.contiguous(memory_format=torch.channels_last))
        logits = self.classifier(features.flatten(1))
        loss = None if labels is None else cross_entropy(logits, labels)
        return ImageClassifierOutputWithNoAttention(loss=loss, logits=logits)


AutoConfig.register(ConvNetConfig.model_type, ConvNetConfig)
AutoModelForImageClassification.register(ConvNetConfig, ConvNetForImageClassification)

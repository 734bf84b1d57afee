"""The wide residual networks of the semi-supervised benchmarks, which neither transformers nor timm has."""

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
    "wrn-small": {"blocks": 1, "stem_size": 32, "stem_stride": 2},
}


class WideResNetConfig(StoredConfig):
    """By default WideResNet-28-2: a stage for each hidden size, of `blocks` pre-activation blocks."""

    model_type = "scl_wide_resnet"
    remote_classes: ClassVar = {
        "AutoConfig": "WideResNetConfig",
        "AutoModelForImageClassification": "WideResNetForImageClassification",
    }

    hidden_sizes: list[int] = field(default_factory=lambda: [32, 64, 128])
    blocks: int = 4
    stem_size: int = 16
    stem_stride: int = 1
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


class WideResNetForImageClassification(StoredModel):
    config: WideResNetConfig
    main_input_name = "pixel_values"

    def __init__(self, config: WideResNetConfig) -> None:
        super().__init__(config)
        channels = config.stem_size
        layers: list[nn.Module] = [nn.Conv2d(3, channels, 3, config.stem_stride, 1, bias=False)]
        for stage, width in enumerate(config.hidden_sizes):
            for block in range(config.blocks):
                layers.append(Block(channels, width, 2 if stage and not block else 1))
                channels = width
        self.layers = nn.Sequential(*layers, _activation(channels))
        self.classifier = nn.Linear(channels, config.num_labels)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d | nn.Linear | nn.BatchNorm2d):
            module.reset_parameters()

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> ImageClassifierOutputWithNoAttention:
        features = self.layers(pixel_values.contiguous(memory_format=torch.channels_last))
        logits = self.classifier(features.mean((2, 3)))
        loss = None if labels is None else cross_entropy(logits, labels)
        return ImageClassifierOutputWithNoAttention(loss=loss, logits=logits)


AutoConfig.register(WideResNetConfig.model_type, WideResNetConfig)
AutoModelForImageClassification.register(WideResNetConfig, WideResNetForImageClassification)

"""A timm network, and the one feature map that the decoder reads from it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from scl_hf.errors import InputError, require
from scl_hf.tasks.segmentation.config import SegmentationConfig

FINEST_STRIDE = 4


def resized(values: Tensor, size: Any) -> Tensor:
    return values if values.shape[-2:] == tuple(size) else interpolate(values, tuple(size), mode="bilinear")


def convolution(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def timm_network(config: SegmentationConfig, *, pretrained: bool) -> Any:
    require("timm", "vision")
    import timm

    if not timm.is_model(config.encoder):  # which also keeps a stored config from naming a file or a repository
        raise InputError(f"encoder: timm has no model {config.encoder!r}. `timm.list_models()` lists them.")
    options: dict[str, Any] = {"output_stride": config.output_stride} if config.output_stride else {}
    if config.encoder.startswith("hrnet"):
        options["feature_location"] = ""  # the branches themselves, without the classifier's widening
    try:
        return timm.create_model(config.encoder, pretrained, features_only=True, **options)
    except (RuntimeError, OSError, TypeError, AssertionError, AttributeError) as error:
        advice = "Pass --pretrained false to train it from scratch." if pretrained else "Check it and output_stride."
        raise InputError(f"encoder: {config.encoder} cannot be made: {str(error)[:200]!r}. {advice}") from error


class Pyramid(nn.Module):
    """Adds each level to the next finer one, as in a feature pyramid network."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(convolution(count, width, 1) for count in channels)
        self.blend = nn.ModuleList(convolution(width, width, 3) for _ in channels[1:-1])

    def forward(self, maps: list[Tensor]) -> Tensor:
        *finer, x = (lateral(level) for lateral, level in zip(self.lateral, maps, strict=True))
        for blend, level in zip([*self.blend, nn.Identity()], reversed(finer), strict=False):  # the decoder blends last
            x = blend(level + resized(x, level.shape[-2:]))
        merged: Tensor = x
        return merged


class Encoder(nn.Module):
    def __init__(self, config: SegmentationConfig) -> None:
        super().__init__()
        self.network = timm_network(config, pretrained=False)
        info = self.network.feature_info
        self.first = sum(stride < FINEST_STRIDE for stride in info.reduction()[:-1])
        channels, strides = info.channels()[self.first :], info.reduction()[self.first :]
        self.pyramid = Pyramid(channels, config.hidden_size) if config.decoder == "fpn" else None
        self.joined = config.encoder.startswith("hrnet")  # HRNetV2's output is all its branches side by side
        self.channels = config.hidden_size if self.pyramid else sum(channels) if self.joined else channels[-1]
        self.stride = strides[0] if self.pyramid or self.joined else strides[-1]
        self.earlier_channels = channels[-2:][0]

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """From RGB in [0, 1], the map and, for deep supervision, the last stage but one."""
        facts = self.network.pretrained_cfg
        mean, deviation = (pixels.new_tensor(facts[name])[:, None, None] for name in ("mean", "std"))
        pixels = (pixels - mean) / deviation
        if facts.get("fixed_input_size"):
            pixels = resized(pixels, facts["input_size"][1:])
        maps = self.network(pixels.contiguous(memory_format=torch.channels_last))[self.first :]
        if getattr(self.network, "output_fmt", None) == "NHWC":
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        if self.pyramid:
            merged = self.pyramid(maps)
        else:
            merged = torch.cat([resized(level, maps[0].shape[-2:]) for level in maps], 1) if self.joined else maps[-1]
        return merged, maps[-2:][0]

"""From image features and a hint to class logits (Eq. 7).

The norms are over groups of channels. BatchNorm would mix the statistics of strong hints into those that prediction
uses, which starts from no hint.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, interpolate

from scl_hf.core import CategoricalNoise, Hint, time_embedding
from scl_hf.tasks.segmentation.config import SegmentationConfig
from scl_hf.tasks.segmentation.encoder import resized

HINT_WIDTH = 16  # of the mask's embedding, and of the time's
GROUPS = 8
POOLS = (1, 2, 3, 6)


def block(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(GROUPS, outputs), nn.ReLU(inplace=True))


def c1(inputs: int, width: int, classes: int) -> nn.Sequential:
    return nn.Sequential(block(inputs, width, 3), nn.Conv2d(width, classes, 1))


def _mlp() -> nn.Sequential:
    return nn.Sequential(nn.Linear(HINT_WIDTH, HINT_WIDTH), nn.SiLU(), nn.Linear(HINT_WIDTH, HINT_WIDTH))


class Decoder(nn.Module):
    """One convolution module (C1), after pyramid pooling if the config asks for PPM."""

    def __init__(self, config: SegmentationConfig, channels: int) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.classes, self.mask, self.time = nn.Embedding(config.num_labels, HINT_WIDTH), _mlp(), _mlp()
        channels += 2 * HINT_WIDTH
        pools = POOLS if config.decoder == "ppm" else ()
        self.pools = nn.ModuleList(nn.Sequential(nn.AdaptiveAvgPool2d(n), block(channels, width, 1)) for n in pools)
        self.head = c1(
            channels + len(pools) * width, width // 2 if config.decoder == "fpn" else width, config.num_labels
        )

    def _embedded(self, hint: Hint, size: torch.Size) -> Tensor:
        """The MLP runs once a class, not once a pixel. A mask fades with its signal, so that pure noise adds none."""
        signal = CategoricalNoise(1, schedule=self.config.noise_schedule).alpha_bar(hint.t).sqrt()
        masks = self.mask(self.classes.weight) * signal[:, None, None]
        times = self.time(time_embedding(hint.t, HINT_WIDTH).to(self.classes.weight.dtype))[:, None].expand_as(masks)
        cells = interpolate(hint.value[:, None].float(), size, mode="nearest-exact")[:, 0].long()
        cells = cells + masks.shape[1] * torch.arange(len(cells), device=cells.device)[:, None, None]
        return embedding(cells, torch.cat([masks, times], dim=2).flatten(0, 1)).permute(0, 3, 1, 2)

    def forward(self, features: Tensor, hint: Hint | None) -> Tensor:
        size = features.shape[-2:]
        if hint is None:
            extra = features.new_zeros(len(features), *size, 2 * HINT_WIDTH).permute(0, 3, 1, 2)
        else:
            extra = self._embedded(hint, size).to(features.dtype)
        x = torch.cat([features, extra], dim=1)
        if self.pools:
            x = torch.cat([x, *(resized(pool(x), size).to(x.dtype) for pool in self.pools)], dim=1)
        logits: Tensor = self.head(x)
        return logits

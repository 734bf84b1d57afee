"""Random views of a whole batch at once, each image with its own draw. Pixels are [n, 3, height, width] in [0, 1]."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

SHIFT = 0.125  # of the side, as 4 pixels are of CIFAR's 32
# The largest changes, at strength 1.
ANGLE, ZOOM, COLOUR, CUTOUT = 0.5, 0.4, 0.7, 0.7


def views(pixels: Tensor, random: np.random.Generator, strength: float, flip: bool) -> Tensor:
    """Shift and mirror. By `strength`, also turn, zoom, change the colours and blank a square."""
    count, _, height, width = pixels.shape
    draws = torch.from_numpy(random.uniform(-1, 1, (11, count, 1, 1)).astype(np.float32))
    mirror, right, down, angle, zoom, brightness, contrast, saturation, side, across, along = draws
    # Each pixel's centre, from -1 to 1.
    x, y = ((2 * torch.arange(size) + 1) / size - 1 for size in (width, height))
    y, scale, angle = y[:, None], (strength * ZOOM * zoom).exp(), strength * ANGLE * angle
    cos, sin, seen = scale * angle.cos(), scale * angle.sin(), x * torch.where(flip & (mirror < 0), -1, 1)
    right, down = (2 * (SHIFT * size * shift).round() / size for size, shift in ((width, right), (height, down)))
    grid = torch.stack([cos * seen + (right - sin * y), sin * seen + (down + cos * y)], dim=-1)
    pixels = grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
    if not strength:
        return pixels
    grey = pixels.mean(1, keepdim=True)
    light, spread, colour = (1 + strength * COLOUR * draw[:, None] for draw in (brightness, contrast, saturation))
    rest = grey * (spread * (1 - colour)) + grey.mean((2, 3), keepdim=True) * (1 - spread)
    pixels = torch.addcmul(light * rest, pixels, light * spread * colour, out=pixels).clamp_(0, 1)
    reach = strength * CUTOUT * (1 + side.abs()) / 2
    return pixels.masked_fill_((((x - across).abs() < reach) & ((y - along).abs() < reach))[:, None], 0.5)

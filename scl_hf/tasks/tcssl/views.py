"""Random views of a whole batch at once, each image with its own draw. Pixels are [n, 3, height, width], 0 to 255."""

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
    draws = random.uniform(-1, 1, (11, count, 1, 1)).astype(np.float32)  # on arrays this small, NumPy is the faster
    mirror, right, down, angle, zoom, brightness, contrast, saturation, side, across, along = draws
    # Each pixel's centre, from -1 to 1.
    x, y = ((2 * np.arange(size, dtype=np.float32) + 1) / size - 1 for size in (width, height))
    y, scale, angle = y[:, None], np.exp(strength * ZOOM * zoom), strength * ANGLE * angle
    cos, sin, seen = scale * np.cos(angle), scale * np.sin(angle), np.where(flip & (mirror < 0), -x, x)
    right, down = (2 * (SHIFT * size * shift).round() / size for size, shift in ((width, right), (height, down)))
    by_column, by_row = np.stack([cos * seen, sin * seen], 1), np.stack([right - sin * y, down + cos * y], 1)
    grid = (torch.from_numpy(by_column) + torch.from_numpy(by_row)).permute(0, 2, 3, 1)
    pixels = grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
    if not strength:
        return pixels
    light, spread, colour = (1 + strength * COLOUR * draw[:, None] for draw in (brightness, contrast, saturation))
    own, of_grey, of_mean = torch.from_numpy(light * np.stack([spread * colour, spread * (1 - colour), 1 - spread]))
    grey = pixels.mean(1, keepdim=True)
    rest = torch.addcmul(grey.mean((2, 3), keepdim=True) * of_mean, grey, of_grey, out=grey)
    torch.addcmul(rest, pixels, own, out=pixels).clamp_(0, 255)
    reach = strength * CUTOUT * (1 + abs(side)) / 2
    blanked = (abs(x - across) < reach) & (abs(y - along) < reach)
    return pixels.masked_fill_(torch.from_numpy(blanked[:, None]), 255 / 2)

"""The sinusoidal embedding of a noise level."""

import torch
from torch import Tensor


def time_embedding(t: Tensor, width: int) -> Tensor:
    """Eq. 6, in float32: t [n] -> [n, width], sines and cosines alternating. `width` is even."""
    angles = t[:, None] * 10_000 ** (-torch.arange(0, width, 2, device=t.device, dtype=torch.float32) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)

"""A batch of systems as the networks see it, and the units that they see it in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from scl_hf.core.randomness import normal


class Particles(NamedTuple):
    positions: Tensor  # [systems, particles, 3]
    velocities: Tensor  # [systems, particles, 3]
    charges: Tensor  # [systems, particles]
    mask: Tensor  # [systems, particles], false for padding


@dataclass(frozen=True)
class Units:
    """What the networks take for zero and one. The defaults are the benchmark's own."""

    origin: Sequence[float] = (0.0, 0.0, 0.0)
    length: float = 1.0
    speed: float = 1.0
    charge: float = 1.0

    def inward(self, positions: Tensor) -> Tensor:
        return (positions - positions.new_tensor(self.origin)) / self.length

    def outward(self, positions: Tensor) -> Tensor:
        return positions * self.length + positions.new_tensor(self.origin)


def random_turns(keys: Tensor) -> Tensor:
    """Rotations and reflections, uniform over O(3): keys [n] -> [n, 3, 3]."""
    q, r = torch.linalg.qr(normal(keys, (3, 3)))
    turns: Tensor = q * r.diagonal(dim1=1, dim2=2).sign()[:, None]
    return turns


def turned(vectors: Tensor, turns: Tensor) -> Tensor:
    with torch.autocast(vectors.device.type, enabled=False):  # it would round the labels
        return vectors @ turns.to(vectors.dtype)

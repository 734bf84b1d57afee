"""The processes that turn a label into a hint (section 4.1 of the paper).

Labels are [n, ...]; times and keys are [n].
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from scl_hf.core.randomness import integers, normal, split, to_integers, uniform

T = 1000


def linear_schedule(t: Tensor) -> Tensor:
    """alpha_bar at t = 0..T when beta rises linearly from 1e-4 to 0.02."""
    beta = 1e-4 + (0.02 - 1e-4) * (t - 1) / (T - 1)
    return torch.where(t > 0, 1 - beta, 1).cumprod(0)


def cosine_schedule(t: Tensor) -> Tensor:
    """alpha_bar at t = 0..T in Nichol and Dhariwal's cosine schedule."""
    level = torch.cos((t / T + 0.008) / 1.008 * math.pi / 2) ** 2
    return level / level[0]


SCHEDULES = {"linear": linear_schedule, "cosine": cosine_schedule}


@cache
def _table(schedule: str, device: torch.device) -> Tensor:
    # Not a module's buffer, so that neither casting nor loading a model can spoil it.
    return SCHEDULES[schedule](torch.arange(T + 1, dtype=torch.float64, device="cpu")).float().to(device)


def _per_example(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


class Hint(NamedTuple):
    """A noised label y_t and its time t."""

    value: Tensor
    t: Tensor


@dataclass(frozen=True, kw_only=True)
class Noise(ABC):
    """A forward process q(y_t | y_0) and its end point."""

    schedule: str = "linear"

    def alpha_bar(self, t: Tensor) -> Tensor:
        """How much of the label is left at time t, in float32."""
        return _table(self.schedule, t.device)[t]

    @abstractmethod
    def corrupt(self, labels: Tensor, t: Tensor, keys: Tensor) -> Tensor:
        """Sample q(y_t | y_0)."""

    @abstractmethod
    def prior(self, like: Tensor, keys: Tensor) -> Tensor:
        """Sample pure noise. Only the shape and type of `like` are read."""

    def blank(self, like: Tensor, keys: Tensor) -> Tensor:
        """The hint that stands for "no hint"."""
        return self.prior(like, keys)

    def hint_at(self, labels: Tensor, t: int, keys: Tensor) -> Hint:
        """Noise every label to the same time."""
        times = torch.full_like(keys, t)
        return Hint(self.corrupt(labels, times, keys), times)

    def start(self, like: Tensor, keys: Tensor, *, from_noise: bool = False) -> Hint:
        """The uninformative hint from which prediction starts."""
        return Hint((self.prior if from_noise else self.blank)(like, keys), torch.full_like(keys, T))

    def draw(self, labels: Tensor, keys: Tensor, dropout: float) -> list[tuple[Hint, Tensor]]:
        """For each row of `keys` [hints, n], a hint at a uniform time or, with probability `dropout`, none.

        Also says which were dropped. The rows are drawn together to save kernel launches.
        """
        streams = split(keys, 4)
        for_dropout, for_time = uniform(streams[..., :2]).unbind(-1)
        all_dropped = for_dropout < dropout
        times = to_integers(for_time, T).add_(1).masked_fill_(all_dropped, T)
        hints = []
        for t, dropped, stream in zip(times, all_dropped, streams, strict=True):
            noised, blank = self.corrupt(labels, t, stream[:, 2]), self.blank(labels, stream[:, 3])
            hints.append((Hint(torch.where(_per_example(dropped, labels), blank, noised), t), dropped))
        return hints


@dataclass(frozen=True, kw_only=True)
class GaussianNoise(Noise):
    """Noise for continuous labels. "No hint" is zero, the prior's mean, which makes one-step prediction repeatable."""

    def corrupt(self, labels: Tensor, t: Tensor, keys: Tensor) -> Tensor:
        """Sample q(y_t | y_0) of Eq. 4."""
        alpha_bar = _per_example(self.alpha_bar(t), labels)
        return (alpha_bar.sqrt() * labels + (1 - alpha_bar).sqrt() * normal(keys, labels.shape[1:])).to(labels.dtype)

    def prior(self, like: Tensor, keys: Tensor) -> Tensor:
        return normal(keys, like.shape[1:]).to(like.dtype)

    def blank(self, like: Tensor, keys: Tensor) -> Tensor:
        return torch.zeros_like(like)


@dataclass(frozen=True)
class CategoricalNoise(Noise):
    """Noise for class indices. A negative index marks an unlabelled element, whose hint is always random."""

    classes: int

    def corrupt(self, labels: Tensor, t: Tensor, keys: Tensor) -> Tensor:
        """Sample q(y_t | y_0) of Eq. 2: keep each label with probability alpha_bar(t), else redraw it."""
        for_keeping, for_redrawing = split(keys, 2).unbind(-1)
        keep = uniform(for_keeping, labels.shape[1:]) < _per_example(self.alpha_bar(t), labels)
        return torch.where(keep & (labels >= 0), labels, self.prior(labels, for_redrawing))

    def prior(self, like: Tensor, keys: Tensor) -> Tensor:
        return integers(keys, self.classes, like.shape[1:])


@dataclass(frozen=True)
class GuessNoise(Noise):
    """Noise made of a model's own mistakes: as t rises, more elements of the label give way to those of `guess`."""

    guess: Tensor

    def corrupt(self, labels: Tensor, t: Tensor, keys: Tensor) -> Tensor:
        keep = uniform(keys, labels.shape[1:]) < _per_example(self.alpha_bar(t), labels)
        return torch.where(keep, labels, self.guess)

    def prior(self, like: Tensor, keys: Tensor) -> Tensor:
        return self.guess

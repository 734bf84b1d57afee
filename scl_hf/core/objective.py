"""The training objective (Eq. 5 and Algorithm 1)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from scl_hf.core.noise import Hint, Noise, T
from scl_hf.core.randomness import integers, split

Prediction = TypeVar("Prediction")


class Terms(NamedTuple):
    """A batch's loss and its parts, each summed over the batch."""

    loss: Tensor
    label: Tensor  # of one prediction, unweighted
    consistency: Tensor  # unweighted
    dropped: Tensor  # [n]: whose first hint was withheld


@dataclass(frozen=True, kw_only=True)
class Objective:
    """label_weight * (d(f1, y) + d(f2, y)) + consistency_weight * d(f1, f2), for two independent hints.

    The hints are exchangeable, so with `label_passes=1` twice d(f1, y) stands for the sum without bias.
    """

    label_weight: float = 1.0
    consistency_weight: float = 1.0
    hint_dropout: float = 0.5
    label_passes: int = 1

    def __call__(
        self,
        labels: Tensor,
        keys: Tensor,
        *,
        noise: Noise,
        denoise: Callable[[Hint], Tensor],
        label_loss: Callable[[Tensor], Tensor],
        consistency_loss: Callable[[Tensor, Tensor], Tensor],
    ) -> Terms:
        """Hint at `labels` [n, ...] twice, with noise fixed by `keys` [n], and score both predictions."""
        (first_hint, dropped), (second_hint, _) = noise.draw(labels, split(keys, 2).T, self.hint_dropout)
        first, second = denoise(first_hint), denoise(second_hint)
        label = label_loss(first)
        if self.label_passes == 2:
            label = (label + label_loss(second)) / 2
        return self._terms(label, consistency_loss(first, second), dropped)

    def from_first_guess(
        self,
        start: Hint,
        keys: Tensor,
        *,
        denoise: Callable[[Hint], Prediction],
        choose: Callable[[Prediction], Tensor],
        corrupt: Callable[[Tensor, Tensor, Tensor], Tensor],
        label_loss: Callable[[Prediction], Tensor],
        consistency_loss: Callable[[Prediction, Prediction], Tensor],
    ) -> Terms:
        """The same loss for the hints that prediction really meets, which hold the model's own mistakes.

        The first hint is `start`. The second is `corrupt(guess, t, keys)` at a uniform time, for the guess that the
        model makes from `start`. These two are not exchangeable, so both predictions are scored.
        """
        first = denoise(start)
        with torch.no_grad():
            guess = choose(first)
        for_time, for_noise = split(keys, 2).unbind(-1)
        t = 1 + integers(for_time, T)
        second = denoise(Hint(corrupt(guess, t, for_noise), t))
        label = (label_loss(first) + label_loss(second)) / 2
        return self._terms(label, consistency_loss(first, second), start.t == T)

    def _terms(self, label: Tensor, consistency: Tensor, dropped: Tensor) -> Terms:
        return Terms(2 * self.label_weight * label + self.consistency_weight * consistency, label, consistency, dropped)

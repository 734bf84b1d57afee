"""`SCLForNBody`: where each particle of a system will be after a fixed time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel

from scl_hf.core import GaussianNoise, Hint, fold, fresh_keys
from scl_hf.tasks.nbody.config import NBodyConfig
from scl_hf.tasks.nbody.equivariant import Equivariant
from scl_hf.tasks.nbody.message_passing import MessagePassing
from scl_hf.tasks.nbody.particles import Particles, Units, random_turns, turned
from scl_hf.training.model import IGNORE, SCLModel, SCLOutput, Totals


@dataclass(frozen=True, kw_only=True)
class PositionNoise(GaussianNoise):
    """Noise in the network's units, so that a hint reveals as much in metres as in light years."""

    units: Units

    def corrupt(self, labels: Tensor, t: Tensor, keys: Tensor) -> Tensor:
        return super().corrupt(self.units.inward(labels).masked_fill(labels == IGNORE, 0), t, keys)


class Features(NamedTuple):
    positions: Tensor
    encoded: Any


class SCLForNBody(SCLModel):
    """Takes `positions` and `velocities` [systems, n, 3], `charges` [systems, n] and, for padding, `particle_mask`.

    `logits` and `labels` are the later positions. Losses are in `config.units`, and `scores` in the data's own.
    """

    config: NBodyConfig
    task = "nbody"
    main_input_name = "positions"

    def __init__(self, config: NBodyConfig) -> None:
        super().__init__(config)
        self.network = Equivariant(config) if config.network == "equivariant" else MessagePassing(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.GRUCell):
            module.reset_parameters()  # transformers' deviation of 0.02 is for far wider layers

    def compile_regions(self, **options: Any) -> None:
        name = "encode" if isinstance(self.network, Equivariant) else "denoise"  # whichever holds the layers
        setattr(self.network, name, torch.compile(getattr(self.network, name), **options))

    @property
    def units(self) -> Units:
        return Units(**self.config.units or {})

    def noise(self) -> PositionNoise:
        return PositionNoise(schedule=self.config.noise_schedule, units=self.units)

    def encode(  # type: ignore[override]
        self, positions: Tensor, velocities: Tensor, charges: Tensor, particle_mask: Tensor | None = None
    ) -> Features:
        mask = torch.ones_like(charges, dtype=torch.bool) if particle_mask is None else particle_mask.bool()
        units = self.units
        x = units.inward(positions) * mask[..., None]
        particles = Particles(x, velocities / units.speed, charges.to(x.dtype) / units.charge, mask)
        return Features(positions, self.network.encode(particles))

    def empty_labels(self, features: Features) -> Tensor:
        return features.positions

    def denoise(self, features: Features, hint: Hint | None) -> Tensor:
        return self.units.outward(self.network.denoise(features.encoded, hint).to(features.positions.dtype))

    def _error(self, prediction: Tensor, target: Tensor, labels: Tensor) -> Tensor:
        return (prediction - target).masked_fill(labels == IGNORE, 0)

    def label_loss(self, prediction: Tensor, labels: Tensor) -> Tensor:
        squares, delta = self.consistency_loss(prediction, labels, labels), self.config.huber_delta
        if delta is None:
            return squares
        # The pseudo-Huber loss of each particle's distance, shared out among its coordinates.
        return 2 * squares / (1 + (1 + squares.sum(-1, keepdim=True) / delta**2).sqrt())

    def consistency_loss(self, first: Tensor, second: Tensor, labels: Tensor) -> Tensor:
        return (self._error(first, second, labels) / self.units.length).square()

    def choose(self, prediction: Tensor) -> Tensor:
        return prediction

    def scores(self, prediction: Tensor, labels: Tensor) -> Totals:
        error = self._error(prediction, labels, labels).flatten(1)
        error = error if error.is_mps else error.double()  # squares of astronomical lengths overflow float32
        return {"squared_error": error.square().sum(1), "absolute_error": error.abs().sum(1)}

    def forward(  # type: ignore[override]
        self,
        positions: Tensor,
        velocities: Tensor,
        charges: Tensor,
        particle_mask: Tensor | None = None,
        labels: Tensor | None = None,
        noise_keys: Tensor | None = None,
        **settings: Any,
    ) -> SCLOutput:
        """As `SCLModel`'s. With `augment`, training sees each system in a random frame."""
        unturned = {"charges": charges, "particle_mask": particle_mask, **settings}
        if labels is None or not (self.training and self.config.augment):
            return super().forward(labels, noise_keys, positions=positions, velocities=velocities, **unturned)
        keys = fresh_keys(len(labels), labels.device) if noise_keys is None else noise_keys
        turns, origin = random_turns(fold(keys, 2)), positions.new_tensor(self.units.origin)
        output = super().forward(
            torch.where(labels == IGNORE, labels, turned(labels - origin, turns) + origin),
            keys,
            positions=turned(positions - origin, turns) + origin,
            velocities=turned(velocities, turns),
            **unturned,
        )
        if output.logits is not None:
            output.logits = turned(output.logits - origin, turns.mT) + origin
        return output


AutoModel.register(NBodyConfig, SCLForNBody)

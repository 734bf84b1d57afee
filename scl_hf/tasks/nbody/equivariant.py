"""An E(3)-equivariant network in the shape of an integrator, which learns what a pair does to each other.

One layer is applied `num_layers` times. It lets the particles drift, and changes each pair's relative position and
velocity by a combination of those two vectors, which is the form of every two-body solution under a central force.
An MLP of the pair's invariants gives the coefficients. Nothing in it states a law of force.

Systems are the last axis here, so that operations on three coordinates still run along a long one.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from scl_hf.core import GaussianNoise, Hint, T, time_embedding
from scl_hf.tasks.nbody.config import NBodyConfig
from scl_hf.tasks.nbody.message_passing import mlp
from scl_hf.tasks.nbody.particles import Particles

NOTES = 4  # invariants that each pair leaves for the hint's gain
SOFTENING = 0.03  # keeps lengths and their gradients finite where a vector is zero
TIME_WIDTH = 8
VARIANCE_HEAD = "doubt"  # its name in stored weights, adapters and checkpoints


class Pairs(NamedTuple):
    first: Tensor  # [pairs]
    second: Tensor  # [pairs]
    charges: Tensor  # [2, pairs, systems]: the same for both orders of a pair, and for opposite charges throughout
    linked: Tensor  # [pairs, systems]: 0 where either is padding
    mobility: Tensor  # [n, systems]: a learned inverse mass


class Rollout(NamedTuple):
    positions: Tensor  # [systems, n, 3]
    notes: Tensor  # [systems, n, NOTES]


def _length(square: Tensor) -> Tensor:
    return (square + SOFTENING**2).sqrt()


class Step(nn.Module):
    def __init__(self, width: int, duration: float) -> None:
        super().__init__()
        self.duration = duration
        self.hidden = nn.Sequential(*mlp(8, width, width), nn.SiLU())
        self.output = nn.Linear(width, 4 + NOTES)

    def forward(self, x: Tensor, v: Tensor, pairs: Pairs) -> tuple[Tensor, Tensor, Tensor]:
        """Advance x and v [3, n, systems] by `duration`. Also return the pairs' notes."""
        dt = self.duration
        state = torch.stack([x + dt / 2 * v, v])
        r, u = state.index_select(2, pairs.first) - state.index_select(2, pairs.second)
        distance, square_speed = _length((r * r).sum(0)), (u * u).sum(0)
        direction = r / distance
        radial = (direction * u).sum(0)
        lateral = _length(square_speed - radial * radial)
        nearness = 1 / (distance + 0.2)
        invariants = torch.stack(
            [
                distance.log(),
                nearness,
                radial.asinh(),
                lateral.log1p(),
                square_speed.log1p(),
                pairs.charges[0] * nearness,
                *pairs.charges,
            ]
        )
        output = self.output(self.hidden(invariants.flatten(1).T)).T.unflatten(1, distance.shape)
        along, across, notes = (pairs.linked * output.to(x.dtype)).split([2, 2, NOTES])
        change = nearness * nearness * (along[:, None] * direction + across[:, None] * dt * u)
        total = torch.zeros_like(state).index_add(2, pairs.first, change).index_add(2, pairs.second, change, alpha=-1)
        shift, kick = total * (dt * pairs.mobility)
        return x + dt * (v + kick / 2 + shift), v + kick, notes


class Equivariant(nn.Module):
    """The rollout needs no hint, so it runs once. A hint then pulls each particle by a learned gain."""

    def __init__(self, config: NBodyConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList([Step(config.hidden_size, 1 / config.num_layers)])
        self.mass = mlp(1, 8, 1)
        self.add_module(VARIANCE_HEAD, mlp(NOTES + TIME_WIDTH + 1, config.hidden_size, 1))

    @property
    def variance_head(self) -> nn.Module:
        return self.get_submodule(VARIANCE_HEAD)

    def encode(self, particles: Particles) -> Rollout:
        x, v, charges, mask = (values.transpose(0, -1).contiguous() for values in particles)
        first, second = torch.triu_indices(len(mask), len(mask), 1, device=mask.device)
        size = charges.abs()
        both = torch.stack([charges[first] * charges[second], size[first] + size[second] - 2])
        mobility = self.mass(size[..., None] - 1)[..., 0].to(x.dtype).exp()
        pairs = Pairs(first, second, both, (mask[first] & mask[second]).to(x.dtype), mobility)
        notes = x.new_zeros(())
        for _ in range(self.config.num_layers):
            x, v, more = self.layers[0](x, v, pairs)
            notes = notes + more / self.config.num_layers
        notes = x.new_zeros(NOTES, *mask.shape).index_add(1, first, notes).index_add(1, second, notes)
        return Rollout(x.transpose(0, -1), notes.transpose(0, -1))

    def denoise(self, rollout: Rollout, hint: Hint | None) -> Tensor:
        """The mean of a Gaussian posterior, whose prior is the rollout with a learned variance."""
        positions, notes = rollout
        if hint is None:
            return positions
        alpha_bar = GaussianNoise(schedule=self.config.noise_schedule).alpha_bar(hint.t)[:, None, None]
        # "No hint" is zero wherever the system lies, so it must not pull towards the origin.
        surprise = (hint.value - alpha_bar.sqrt() * positions) * (hint.t < T)[:, None, None]
        size = (surprise.square().sum(-1, keepdim=True) / (1 - alpha_bar)).log1p()
        time = time_embedding(hint.t, TIME_WIDTH)[:, None].expand(-1, positions.shape[1], -1)
        variance: Tensor = (self.variance_head(torch.cat([notes, time, size], dim=-1).to(notes.dtype)) - 4).sigmoid()
        return positions + alpha_bar.sqrt() * variance / (alpha_bar * variance + 1 - alpha_bar) * surprise

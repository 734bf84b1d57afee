"""Random numbers as a pure function of integer keys, one key an example.

A generator's draws depend on what was drawn before. These do not, so an example gets the same noise whatever its
batch, rank or device, and a resumed run repeats an unbroken one.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# SplitMix64's constants, as signed 64-bit integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
_BITS = 23  # with the half step added below, all that float32 holds


def fold(keys: Tensor, index: Tensor | int) -> Tensor:
    """Derive new keys: the `index`-th outputs of the SplitMix64 streams that `keys` seed. Broadcasts."""
    offset = (index + 1) * _INCREMENT
    return _mix(keys + ((offset + 2**63) % 2**64 - 2**63 if isinstance(offset, int) else offset))  # as tensors wrap


def split(keys: Tensor, count: int) -> Tensor:
    """`fold` with each index below `count`, in as few kernel launches as with one: [...] -> [..., count]."""
    return _mix(keys[..., None] + torch.arange(1, count + 1, device=keys.device).mul_(_INCREMENT))


def _mix(x: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        x ^= (x >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # the mask makes the shift unsigned
        if factor != 1:
            x *= factor
    return x


def fresh_keys(count: int, device: torch.device) -> Tensor:
    """Draw keys from PyTorch's global generator."""
    return torch.randint(2**62, (count,)).to(device, non_blocking=True)


def uniform(keys: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Float32 numbers strictly between 0 and 1: keys [n] -> [n, *shape]."""
    bits = split(keys, math.prod(shape)).bitwise_and_(2**_BITS - 1)
    return bits.float().add_(0.5).div_(2**_BITS).view(*keys.shape, *shape)


def normal(keys: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Standard normal float32 numbers: keys [n] -> [n, *shape]."""
    return uniform(keys, shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def integers(keys: Tensor, high: int, shape: Sequence[int] = ()) -> Tensor:
    """Integers from 0 to `high` - 1: keys [n] -> [n, *shape]."""
    return to_integers(uniform(keys, shape), high)


def to_integers(uniforms: Tensor, high: int) -> Tensor:
    return (uniforms * high).long().clamp_(max=high - 1)

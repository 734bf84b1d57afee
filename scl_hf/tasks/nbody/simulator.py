"""The charged-particle benchmark of Satorras et al. (2021), simulated for many systems at once.

Positions and velocities are [systems, particles, 3], and charges [systems, particles].
"""

from pathlib import Path

import numpy as np

from scl_hf.data.cache import kept
from scl_hf.data.split_names import SPLITS

FORMAT_VERSION = 1  # of the cache; it also changes with the physics
TIME_STEP, MAX_FORCE, SPEED = 0.001, 100.0, 0.5
INPUT_STEP, TARGET_STEP = 3100, 4100

_CHUNK = 5000  # particles at a time, which stay in the processor's cache


def initial_state(split: str, count: int, particles: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each split has a stream of its own, and its first systems are the same whatever `count` is."""
    draws = np.random.default_rng([SPLITS.index(split), particles]).standard_normal((count, particles, 7))
    direction = draws[..., 3:6] / np.linalg.norm(draws[..., 3:6], axis=-1, keepdims=True)
    return draws[..., :3], SPEED * direction, np.sign(draws[..., 6])


def _forces(x: np.ndarray, products: list[np.ndarray]) -> np.ndarray:
    total = np.zeros_like(x)
    for i, product in enumerate(products):
        apart = x[i] - x[i + 1 :]
        square = np.einsum("pds,pds->ps", apart, apart)
        apart *= (product / (square * np.sqrt(square)))[:, None]
        total[i] += apart.sum(0)
        total[i + 1 :] -= apart
    return np.clip(total, -MAX_FORCE, MAX_FORCE, out=total)


def advance(
    positions: np.ndarray, velocities: np.ndarray, charges: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """The positions and velocities after `steps` leapfrog steps."""
    # Systems go last, so that every operation runs along a long axis.
    x, v = (np.array(values.transpose(1, 2, 0), dtype=np.float64, order="C") for values in (positions, velocities))
    products = [np.ascontiguousarray(charges.T[i] * charges.T[i + 1 :]) for i in range(len(x) - 1)]
    force = _forces(x, products)
    v -= TIME_STEP / 2 * force
    for _ in range(steps):
        v += TIME_STEP * force
        x += TIME_STEP * v
        force = _forces(x, products)
    v += TIME_STEP / 2 * force
    return x.transpose(2, 0, 1), v.transpose(2, 0, 1)


def _observe(positions: np.ndarray, velocities: np.ndarray, charges: np.ndarray) -> np.ndarray:
    positions, velocities = advance(positions, velocities, charges, INPUT_STEP)
    targets, _ = advance(positions, velocities, charges, TARGET_STEP - INPUT_STEP)
    return np.concatenate([positions, velocities, charges[..., None], targets], axis=-1, dtype=np.float32)


def benchmark(split: str, count: int, particles: int = 5) -> np.ndarray:
    """[count, particles, 10]: position, velocity, charge and target. Simulated once, then read from the cache."""

    def build(folder: Path) -> None:
        parts = min(count, 1 + count * particles // (_CHUNK + 1))
        chunks = zip(*(np.array_split(values, parts) for values in initial_state(split, count, particles)), strict=True)
        np.save(folder / "systems.npy", np.concatenate([_observe(*chunk) for chunk in chunks]))

    systems: np.ndarray = np.load(kept(f"nbody-{FORMAT_VERSION}-{split}-{count}x{particles}", build) / "systems.npy")
    return systems

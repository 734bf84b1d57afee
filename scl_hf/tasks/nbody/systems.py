"""A data set of particle systems, from which a batch is taken with no Python for each example."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from scl_hf.data.hashing import hash_bytes
from scl_hf.errors import InputError
from scl_hf.tasks.nbody.particles import Units
from scl_hf.training.collation import Batch, content_key
from scl_hf.training.model import IGNORE

COLUMNS: dict[str, Any] = {"positions": slice(0, 3), "velocities": slice(3, 6), "charges": 6, "labels": slice(7, 10)}
INPUT_WIDTH = 7
MAX_PARTICLES = 1000  # every particle meets every other, so a batch is limited to as many pairs as these have


def largest_batch(particles: int) -> int:
    return MAX_PARTICLES**2 // particles**2


def _fields(table: Tensor) -> dict[str, Tensor]:
    labelled = table.shape[-1] > INPUT_WIDTH
    return {name: table[..., columns] for name, columns in COLUMNS.items() if labelled or name != "labels"}


@dataclass(eq=False)
class Systems(Dataset[dict[str, Tensor]]):
    """Systems of any sizes, stored without padding."""

    table: Tensor  # [particles, 7 or 10]: position, velocity, charge, and the target if it is known
    sizes: Tensor  # [systems]

    @classmethod
    def of(cls, systems: Sequence[np.ndarray] | np.ndarray) -> "Systems":
        """From one [particles, 7 or 10] array a system."""
        table = np.concatenate(systems, dtype=np.float32)
        targets = table[:, INPUT_WIDTH:]
        targets[targets == IGNORE] = np.nextafter(np.float32(IGNORE), 0)  # else it would pass for padding
        return cls(torch.from_numpy(table), torch.tensor([len(system) for system in systems]))

    @classmethod
    def of_examples(cls, examples: Iterable[Mapping[str, Any]]) -> "Systems":
        """From dicts of `positions`, `velocities`, `charges` and perhaps `labels`, as lists, arrays or tensors."""
        systems: list[np.ndarray] = []
        for number, example in enumerate(examples, 1):
            try:
                parts = [np.asarray(example[name], np.float32) for name in COLUMNS if name in example]
                system = np.column_stack(parts)
                shaped = [part.shape[1:] for part in parts] in ([(3,), (3,), ()], [(3,), (3,), (), (3,)])
            except (TypeError, ValueError):
                shaped = False
            if not (shaped and np.isfinite(system).all() and 0 < len(system) <= MAX_PARTICLES):
                raise InputError(
                    f"System {number} must have finite positions [n, 3], velocities [n, 3], charges [n] and, "
                    f"to train on, labels [n, 3], with n from 1 to {MAX_PARTICLES:,}."
                )
            systems.append(system)
        if len({system.shape[1] for system in systems}) != 1:
            raise InputError("Give at least one system, and labels for all of them or for none.")
        return cls.of(systems)

    def subset(self, indices: np.ndarray) -> "Systems":
        systems = self.table.split(self.sizes.tolist())
        return Systems(torch.cat([systems[index] for index in indices]), self.sizes[indices])

    def hashes(self) -> np.ndarray:
        return self.noise_keys.numpy()

    @property
    def labelled(self) -> bool:
        return self.table.shape[1] > INPUT_WIDTH

    @cached_property
    def starts(self) -> Tensor:
        return self.sizes.cumsum(0) - self.sizes

    @cached_property
    def noise_keys(self) -> Tensor:
        return torch.tensor([content_key(example) for example in self])

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return map(_fields, self.table.split(self.sizes.tolist()))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return _fields(self.table.narrow(0, int(self.starts[index]), int(self.sizes[index])))

    def __getitems__(self, indices: list[int]) -> Batch:
        chosen = torch.tensor(indices)
        return Batch(self, indices, self.padded(chosen), self.noise_keys[chosen])

    def padded(self, chosen: Tensor) -> dict[str, Tensor]:
        """The model's inputs for these systems."""
        sizes = self.sizes[chosen, None]
        places = torch.arange(int(sizes.max()))
        mask = places < sizes
        batch = _fields(self.table[self.starts[chosen, None] + places * mask])  # padding repeats the first particle
        if "labels" in batch:
            batch["labels"] = batch["labels"].masked_fill(~mask[..., None], IGNORE)
        return batch | {"particle_mask": mask}

    def fingerprint(self) -> str:
        return hash_bytes([self.sizes.numpy(), self.table.numpy()])

    def units(self) -> Units:
        """Units in which a system's particles spread by about 1, and drift in unit time as far as they really move."""

        def rms(values: Tensor) -> float:
            return values.square().mean().sqrt().item()

        positions, velocities, charges, labels = _fields(self.table.double()).values()
        centres = torch.segment_reduce(positions, "mean", lengths=self.sizes).repeat_interleave(self.sizes, dim=0)
        length, moved, speed = rms(positions - centres) or 1.0, rms(labels - positions), rms(velocities)
        return Units(
            positions.mean(0).tolist(), length, speed * length / moved if speed and moved else 1.0, rms(charges) or 1.0
        )

    def check_batch_size(self, key: str, size: int) -> None:
        particles = int(self.sizes.max())
        if min(size, len(self)) > largest_batch(particles):
            raise InputError(
                f"The largest system has {particles} particles, and a batch's memory grows with the square of that. "
                f"Set {key} to {largest_batch(particles)} or less."
            )


def collate(examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    if isinstance(examples, Batch):
        return examples.tensors
    return Systems.of_examples(examples).padded(torch.arange(len(examples)))

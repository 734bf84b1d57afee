"""The splits that a recipe asks for: simulated, or a user's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from scl_hf.data.named_splits import NamedSplits, SplitOptions
from scl_hf.data.options import option
from scl_hf.data.sources import Source
from scl_hf.data.split_names import SPLITS
from scl_hf.errors import InputError
from scl_hf.tasks.nbody.simulator import benchmark
from scl_hf.tasks.nbody.systems import MAX_PARTICLES, Systems
from scl_hf.tasks.nbody.tables import particle_splits, read_particles

BENCHMARK = "charged"
COUNTS = {"train": 3000, "validation": 2000, "test": 2000}


@dataclass(kw_only=True)
class ParticleOptions(SplitOptions):
    dataset_name: str = option(BENCHMARK, "charged for the benchmark, or a table, a folder of tables or a hub id.")
    particles: int = option(5, "In each simulated system.")
    train_systems: int | None = option(None, "How many to train on. Unset: 3,000, or all of the table's.")
    validation_systems: int | None = option(None, "Unset: 2,000, or all of the table's.")
    test_systems: int | None = option(None, "Unset: 2,000, or all of the table's.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= self.particles <= MAX_PARTICLES:
            raise InputError(f"particles must be from 2 to {MAX_PARTICLES:,}, not {self.particles}.")
        for split in SPLITS:
            if (count := getattr(self, f"{split}_systems")) is not None and count < 1:
                raise InputError(f"{split}_systems must be 1 or more, not {count}.")


def load_systems(options: ParticleOptions, *names: str, limit: int | None = None) -> list[Systems]:
    def simulated(split: str) -> Systems:
        return Systems.of(benchmark(split, getattr(options, f"{split}_systems") or COUNTS[split], options.particles))

    def read(sources: Callable[[], list[Source]]) -> Systems:
        return read_particles(sources(), targets=True).systems

    def opener(name: str, config: str | None) -> dict[str, Callable[[], Systems]]:
        if name == BENCHMARK:
            return {split: partial(simulated, split) for split in SPLITS}
        return {split: partial(read, sources) for split, sources in particle_splits(name, config).items()}

    found = NamedSplits(options, opener)
    counts = ([getattr(options, f"{name}_systems"), limit] for name in names)
    return [found.load(name, min(filter(None, most), default=None)) for name, most in zip(names, counts, strict=True)]

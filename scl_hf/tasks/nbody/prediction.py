"""Predicting the later positions of particles in files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from scl_hf.data.options import option
from scl_hf.data.outputs import Predictions
from scl_hf.errors import InputError
from scl_hf.tasks.nbody.model import SCLForNBody
from scl_hf.tasks.nbody.systems import Systems, largest_batch
from scl_hf.tasks.nbody.tables import particle_splits, read_particles, write_positions
from scl_hf.training.task import PredictionOptions, Predictor


@dataclass(kw_only=True)
class NBodyPredictionOptions(PredictionOptions):
    draw: bool = option(False, "Also draw the first systems of each file.")


class NBodyPredictor(Predictor):
    options: type = NBodyPredictionOptions

    def predict_files(
        self, model: Any, processor: None, inputs: Sequence[str], output_dir: Predictions, settings: Any
    ) -> Iterator[str]:
        tables = []
        for name in inputs:
            sources = [source for split in particle_splits(name).values() for source in split()]
            try:
                tables.append(read_particles(sources, targets=None))
            except InputError as error:
                raise InputError(str(error) if name in str(error) else f"{name}: {error}") from None
        paths = output_dir.paths(inputs, [".predicted.csv", ".predicted.png"])
        for table, (text, drawing) in zip(tables, paths, strict=True):
            systems = table.systems
            positions = predict_positions(model, systems, settings.denoising_steps)
            write_positions(text, table, positions.numpy())
            if settings.draw:
                from scl_hf.tasks.nbody.plot import draw_systems

                draw_systems(list(systems), positions.split(systems.sizes.tolist())).savefig(drawing, dpi=110)
            yield f"{text}: {len(positions):,} particles in {len(systems):,} system{'s' * (len(systems) > 1)}"


@torch.no_grad()
def predict_positions(model: SCLForNBody, systems: Systems, steps: int | None = None) -> Tensor:
    """[particles, 3], in the order of `systems`."""
    positions = torch.empty(len(systems.table), 3)
    for size in systems.sizes.unique().tolist():  # so that nothing is padded
        for chosen in (systems.sizes == size).nonzero()[:, 0].split(1 + largest_batch(size) // 32):
            batch = send_to_device(systems.padded(chosen) | {"labels": None}, model.device)
            predicted = model(**batch, denoising_steps=steps).logits
            positions[systems.starts[chosen, None] + torch.arange(size)] = predicted.cpu()
    return positions

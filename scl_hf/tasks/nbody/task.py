"""The N-body task, for the trainer and the commands."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from scl_hf.data.locations import Location, find_splits
from scl_hf.data.options import option
from scl_hf.data.outputs import output_paths
from scl_hf.errors import InputError
from scl_hf.tasks.nbody.data import BENCHMARK, ParticleOptions, load_systems
from scl_hf.tasks.nbody.model import SCLForNBody
from scl_hf.tasks.nbody.systems import Systems, collate, largest_batch
from scl_hf.tasks.nbody.tables import read_particles, write_positions
from scl_hf.training.building import ModelOptions, build_model
from scl_hf.training.task import PredictionOptions, Task

USAGE = """import torch
from transformers import AutoModel

model = AutoModel.from_pretrained({repo_id!r}, trust_remote_code=True)
positions, velocities = torch.randn(2, 1, 5, 3)  # [systems, particles, 3]
print(model(positions, velocities, charges=torch.tensor([[1.0, -1.0, 1.0, -1.0, 1.0]])).logits)"""


@dataclass(kw_only=True)
class NBodyOptions(ParticleOptions, ModelOptions):
    network: str | None = option(None, "equivariant (the default), or the paper's gcn, gat or ggnn.")
    hidden_size: int | None = option(None, "Unset: 64.")
    num_layers: int | None = option(None, "Unset: 4.")
    augment: bool | None = option(None, "Train on randomly rotated and reflected systems.")
    huber_delta: float | None = option(None, "Errors beyond this distance count linearly. Unset: the squared error.")


@dataclass(kw_only=True)
class NBodyPredictionOptions(PredictionOptions):
    draw: bool = option(False, "Also draw the first systems of each file.")


class NBodyTask(Task):
    options = NBodyOptions
    prediction_options = NBodyPredictionOptions

    def load_data(self, options: NBodyOptions, processor: None, args: Any) -> tuple[Systems, Systems]:
        train, held_out = load_systems(options, "train", "validation")
        return train, held_out

    def load_test_data(self, options: NBodyOptions, processor: None, args: Any, settings: Any) -> Systems:
        return load_systems(options, settings.split, limit=settings.limit)[0]

    def load_model(self, options: NBodyOptions, args: Any) -> SCLForNBody:
        units: dict[str, Any] | None = {} if options.dataset_name == BENCHMARK else None
        model: SCLForNBody = build_model(SCLForNBody, options, ("network", "hidden_size", "num_layers"), units=units)
        return model

    def fingerprint(self, dataset: Systems) -> str:
        return dataset.fingerprint()

    def adopt(self, model: Any, processor: Any, train: Any, args: Any, *, adapter: bool) -> tuple[Any, Any, list[str]]:
        if model.config.units is None and train is not None:
            model.config.units = asdict(self.prepare(train, processor, args, "train").units())
        return model, processor, []

    def prepare(self, dataset: Any, processor: None, args: Any, split: str) -> Systems:
        systems = dataset if isinstance(dataset, Systems) else Systems.of_examples(dataset)
        if split != "test" and not systems.labelled:
            raise InputError(f"The {split} systems need labels: the later positions, [particles, 3].")
        key = f"per_device_{'train' if split == 'train' else 'eval'}_batch_size"
        systems.check_batch_size(key, getattr(args, key))
        return systems

    def collator(self, processor: None) -> Callable[[list[Any]], Any]:
        return collate

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        errors = {"mse": "squared_error", "mae": "absolute_error"}
        return {name: float(totals[key] / totals["items"]) for name, key in errors.items() if key in totals}

    def predict_files(
        self, model: Any, processor: None, inputs: Sequence[str], output_dir: Path, settings: Any
    ) -> Iterator[str]:
        tables = []
        for name in inputs:
            sources = [source for split in find_splits(Location(path=name), False).values() for source in split()]
            try:
                tables.append(read_particles(chain.from_iterable(sources), targets=None))
            except InputError as error:
                raise InputError(str(error) if name in str(error) else f"{name}: {error}") from None
        paths = output_paths(inputs, output_dir, [".predicted.csv", ".predicted.png"])
        for table, (text, picture) in zip(tables, paths, strict=True):
            systems = table.systems
            positions = predict_positions(model, systems, settings.denoising_steps)
            write_positions(text, table, positions.numpy())
            if settings.draw:
                from scl_hf.tasks.nbody.plot import draw_systems

                draw_systems(list(systems), positions.split(systems.sizes.tolist())).savefig(picture, dpi=110)
            yield f"{text}: {len(positions):,} particles in {len(systems):,} system{'s' * (len(systems) > 1)}"

    def card(self, model: Any, repo_id: str) -> tuple[dict[str, Any], str]:
        return {"pipeline_tag": "graph-ml"}, USAGE.format(repo_id=repo_id)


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

"""The N-body task, for the trainer and the commands."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from scl_hf.data.options import option
from scl_hf.errors import InputError
from scl_hf.report.scoring import SplitScorer
from scl_hf.tasks.nbody.data import BENCHMARK, ParticleOptions, load_systems
from scl_hf.tasks.nbody.model import SCLForNBody
from scl_hf.tasks.nbody.prediction import NBodyPredictor
from scl_hf.tasks.nbody.systems import Systems, collate
from scl_hf.training.building import ModelOptions, build_model
from scl_hf.training.task import Setup, Task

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


class NBodyScorer(SplitScorer):
    def load_examples(self, task: Task, model: Any, processor: Any, options: Any, args: Any, settings: Any) -> Any:
        return load_systems(options, settings.split, limit=settings.limit)[0]


class NBodyTask(Task):
    options = NBodyOptions
    scorer = NBodyScorer()
    predictor = NBodyPredictor()

    def build(self, options: NBodyOptions, args: Any) -> Setup:
        train, held_out = load_systems(options, "train", "validation")
        units: dict[str, Any] | None = {} if options.dataset_name == BENCHMARK else None
        return Setup(
            load_model=lambda: build_model(SCLForNBody, options, ("network", "hidden_size", "num_layers"), units=units),
            train_dataset=train,
            eval_dataset=held_out,
            fingerprint=Systems.fingerprint,
        )

    def prepare_model(self, model: Any, processor: Any, train: Any, args: Any, peft_config: Any) -> tuple[Any, Any]:
        if model.config.units is None and train is not None:
            model.config.units = asdict(self.prepare(train, model, processor, args, "train").units())
        return super().prepare_model(model, processor, train, args, peft_config)

    def prepare(self, dataset: Any, model: Any, processor: None, args: Any, split: str) -> Systems:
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
        return {name: float(totals[key] / totals["num_labels"]) for name, key in errors.items() if key in totals}

    def card(self, model: Any, repo_id: str) -> tuple[dict[str, Any], str]:
        return {"pipeline_tag": "graph-ml"}, USAGE.format(repo_id=repo_id)

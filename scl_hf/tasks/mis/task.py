"""The independent-set task, for the trainer and the commands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from scl_hf.data.options import option
from scl_hf.report.scoring import Scores, SplitScorer
from scl_hf.tasks.mis.batch import collate
from scl_hf.tasks.mis.data import GraphOptions, LabelledGraphs, load_graphs
from scl_hf.tasks.mis.model import SCLForIndependentSet
from scl_hf.tasks.mis.optima import read_optima
from scl_hf.tasks.mis.prediction import SetPredictor
from scl_hf.tasks.mis.scoring import SetScoringOptions, score_sets, set_metrics
from scl_hf.training.building import ModelOptions, build_model
from scl_hf.training.task import Setup, Task

USAGE = """import networkx
from transformers import AutoModel

model = AutoModel.from_pretrained({repo_id!r}, trust_remote_code=True)
print(model.solve(networkx.karate_club_graph()))"""


@dataclass(kw_only=True)
class IndependentSetOptions(GraphOptions, ModelOptions):
    network: str | None = option(None, "light (the default), or the paper's gated.")
    hidden_size: int | None = option(None, "Unset: 32.")
    num_layers: int | None = option(None, "Unset: 12.")
    layer_repeats: int | None = option(None, "How often the light network applies each layer in a row. Unset: 1.")
    size_weight: float | None = option(None, "The weight of a reward for large sets without conflicts. Unset: 0.")
    temperature: float | None = option(None, "Of the sets that are sampled. Unset: 1.")
    guess_hints: bool | None = option(None, "Make the second hint from the model's own set. Unset: false.")
    hint_span: list[int] | None = option(None, "The noise levels between which a chain's hints fall. Unset: 1000 0.")


class SetScorer(SplitScorer):
    options: type = SetScoringOptions

    def load_examples(self, task: Task, model: Any, processor: Any, options: Any, args: Any, settings: Any) -> Any:
        if settings.optima:
            return read_optima(settings.optima, settings.limit)
        return list(load_graphs(options, settings.split, settings.limit))

    def score(self, trainer: Any, examples: Any, settings: Any) -> Scores:
        return score_sets(trainer.scl_model.to(trainer.args.device).eval(), examples, trainer.args, settings)


class IndependentSetTask(Task):
    options = IndependentSetOptions
    scorer = SetScorer()
    predictor = SetPredictor()

    def build(self, options: IndependentSetOptions, args: Any) -> Setup:
        architecture = ("network", "hidden_size", "num_layers", "layer_repeats")
        return Setup(
            load_model=lambda: build_model(SCLForIndependentSet, options, architecture),
            train_dataset=load_graphs(options, "train"),
            eval_dataset=load_graphs(options, "validation"),
            fingerprint=LabelledGraphs.fingerprint,
        )

    def preview(self, options: IndependentSetOptions, args: Any) -> str:
        setup = self.build(options, args)
        train, held_out = list(setup.train_dataset), list(setup.eval_dataset)
        nodes, size = np.mean([(len(example["labels"]), example["labels"].sum()) for example in train], axis=0)
        return f"{len(train):,} graphs and {len(held_out):,} held out. Sets have {size:.2f} of {nodes:.0f} nodes."

    def prepare(self, dataset: Any, model: Any, processor: None, args: Any, split: str) -> Any:
        return list(dataset) if isinstance(dataset, LabelledGraphs) else dataset

    def collator(self, processor: None) -> Callable[[list[Any]], Any]:
        return collate

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        return set_metrics(totals)

    def card(self, model: Any, repo_id: str) -> tuple[dict[str, Any], str]:
        return {"pipeline_tag": "graph-ml"}, USAGE.format(repo_id=repo_id)

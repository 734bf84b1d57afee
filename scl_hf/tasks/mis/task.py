"""The independent-set task, for the trainer and the commands."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from scl_hf.data.options import option
from scl_hf.data.outputs import output_paths
from scl_hf.errors import InputError
from scl_hf.tasks.mis.batch import collate
from scl_hf.tasks.mis.data import GraphOptions, LabelledGraphs, load_graphs
from scl_hf.tasks.mis.graph import Graph
from scl_hf.tasks.mis.model import CHAINS, SCLForIndependentSet
from scl_hf.tasks.mis.optima import read_optima
from scl_hf.tasks.mis.readers import READERS, read_graph
from scl_hf.tasks.mis.scoring import SetScoringOptions, score_sets, set_metrics
from scl_hf.training.building import ModelOptions, build_model
from scl_hf.training.task import PredictionOptions, Scores, Task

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


@dataclass(kw_only=True)
class SetPredictionOptions(PredictionOptions):
    chains: int = option(CHAINS, "How many chains to take the best of.")
    clique: bool = option(False, "Find a clique, not an independent set.")
    format: str | None = option(None, f"{', '.join(READERS)}. Unset: by the file's header and suffix.")
    draw: bool = option(False, "Also draw the graph with the set.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chains < 1:
            raise InputError(f"--chains must be 1 or more, not {self.chains}.")


class IndependentSetTask(Task):
    options = IndependentSetOptions
    scoring_options = SetScoringOptions
    prediction_options = SetPredictionOptions

    def load_data(self, options: IndependentSetOptions, processor: None, args: Any) -> tuple[Any, Any]:
        return load_graphs(options, "train"), load_graphs(options, "validation")

    def load_test_data(self, options: IndependentSetOptions, processor: None, args: Any, settings: Any) -> Any:
        if settings.optima:
            return read_optima(settings.optima, settings.limit)
        return list(load_graphs(options, settings.split, settings.limit))

    def load_model(self, options: IndependentSetOptions, args: Any) -> SCLForIndependentSet:
        architecture = ("network", "hidden_size", "num_layers", "layer_repeats")
        model: SCLForIndependentSet = build_model(SCLForIndependentSet, options, architecture)
        return model

    def preview(self, options: IndependentSetOptions, args: Any) -> str:
        train, held_out = map(list, self.load_data(options, None, args))
        nodes, size = np.mean([(len(example["labels"]), example["labels"].sum()) for example in train], axis=0)
        return f"{len(train):,} graphs and {len(held_out):,} held out. Sets have {size:.2f} of {nodes:.0f} nodes."

    def fingerprint(self, dataset: LabelledGraphs) -> str:
        return dataset.fingerprint()

    def prepare(self, dataset: Any, processor: None, args: Any, split: str) -> Any:
        return list(dataset) if isinstance(dataset, LabelledGraphs) else dataset

    def collator(self, processor: None) -> Callable[[list[Any]], Any]:
        return collate

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        return set_metrics(totals)

    def score(self, trainer: Any, examples: Any, settings: Any) -> Scores:
        return score_sets(trainer.scl_model.to(trainer.args.device).eval(), examples, trainer.args, settings)

    def predict_files(
        self, model: Any, processor: None, inputs: Sequence[str], output_dir: Path, settings: Any
    ) -> Iterator[str]:
        if settings.draw:
            from scl_hf.tasks.mis.plot import check_drawable, draw_sets

        def problem(name: str) -> tuple[Graph, Graph]:
            graph = read_graph(name, settings.format)
            if settings.draw:
                check_drawable(graph, name)
            try:
                return graph, graph.complement() if settings.clique else graph
            except InputError as error:
                raise InputError(f"{name}: {error}") from None

        problems, kind = list(map(problem, inputs)), "clique" if settings.clique else "independent set"
        ending = ".clique" if settings.clique else ".set"
        paths = output_paths(inputs, output_dir, [f"{ending}.txt", f"{ending}.png"])
        for (graph, posed), (text, picture) in zip(problems, paths, strict=True):
            chosen = max(model.candidates(posed, settings.denoising_steps, settings.chains), key=np.count_nonzero)
            text.write_text("".join(f"{name}\n" for name in posed.named(chosen)), encoding="utf-8")
            if settings.draw:
                draw_sets(graph, {kind.capitalize(): chosen}).savefig(picture, dpi=110)
            yield f"{text}: a maximal {kind} with {chosen.sum():,} of the {len(graph):,} nodes"

    def card(self, model: Any, repo_id: str) -> tuple[dict[str, Any], str]:
        return {"pipeline_tag": "graph-ml"}, USAGE.format(repo_id=repo_id)

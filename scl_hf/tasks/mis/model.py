"""`SCLForIndependentSet`: how likely each node is to be in a largest independent set."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import AutoModel
from transformers.utils import CONFIG_NAME

from scl_hf.core import CategoricalNoise, Hint, T, Terms, fold
from scl_hf.core.randomness import uniform
from scl_hf.tasks.mis.batch import GraphBatch, as_example, collate
from scl_hf.tasks.mis.config import IndependentSetConfig
from scl_hf.tasks.mis.decoding import greedy_sets
from scl_hf.tasks.mis.gated import Gated
from scl_hf.tasks.mis.graph import Graph
from scl_hf.tasks.mis.light import Light
from scl_hf.training.model import SCLModel, SCLOutput, Totals

CHAINS = 4


class Features(NamedTuple):
    graphs: GraphBatch
    keys: Tensor  # [graphs], for the samples of one chain


class Heatmap(NamedTuple):
    logits: Tensor  # [graphs, nodes]
    graphs: GraphBatch
    keys: Tensor

    def greedy(self) -> Tensor:
        return greedy_sets(self.graphs, self.logits)

    def sample(self, temperature: float) -> Tensor:
        """A maximal independent set, decoded from logits with logistic noise."""
        noise = uniform(self.keys, self.logits.shape[1:]).logit()
        return greedy_sets(self.graphs, self.logits + temperature * noise)


class SCLForIndependentSet(SCLModel):
    """`solve` takes a graph. `forward` takes what `collate` makes, and its `logits` are [graphs, nodes]."""

    config: IndependentSetConfig
    task = "mis"
    main_input_name = "degrees"

    def __init__(self, config: IndependentSetConfig) -> None:
        super().__init__(config)
        self.network = Light(config) if config.network == "light" else Gated(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding | nn.BatchNorm1d | nn.LayerNorm):
            module.reset_parameters()  # transformers' deviation of 0.02 is for far wider layers

    def for_checkpoint(self, trained: nn.Module, folder: Path) -> None:
        """A run ends with the hints that it began with, even if its recipe has gained these keys since."""
        if (folder / CONFIG_NAME).is_file():  # an adapter's checkpoint has none
            stored = IndependentSetConfig.from_pretrained(folder)
            self.config.guess_hints, self.config.hint_span = stored.guess_hints, stored.hint_span

    def compile_regions(self, **options: Any) -> None:
        for layer in self.network.layers:
            layer.compile(dynamic=True, **options)

    def noise(self) -> CategoricalNoise:
        return CategoricalNoise(2, schedule=self.config.noise_schedule)

    def encode(self, degrees: Tensor, neighbours: Tensor) -> Features:  # type: ignore[override]
        return Features(GraphBatch(degrees, neighbours), degrees.new_zeros(len(degrees)))

    def empty_labels(self, features: Features) -> Tensor:
        return features.graphs.mask.long()

    def denoise(self, features: Features, hint: Hint | None) -> Heatmap:
        graphs, keys = features
        logits = self.network(graphs, hint)
        logits = graphs.padded(logits.to(torch.promote_types(logits.dtype, torch.float32)), -torch.inf)
        return Heatmap(logits, graphs, keys if hint is None else fold(keys, T + hint.t))

    def label_loss(self, prediction: Heatmap, labels: Tensor) -> Tensor:
        graphs = prediction.graphs
        logits = prediction.logits[graphs.mask]
        losses = binary_cross_entropy_with_logits(logits, labels[graphs.mask].to(logits.dtype), reduction="none")
        if self.config.size_weight:
            # Of nodes drawn independently, the expected number less that of the edges between them.
            p = logits.sigmoid()
            losses = losses - self.config.size_weight * p * (1 - graphs.neighbour_sum(p[:, None])[:, 0] / 2)
        return graphs.padded(losses)

    def consistency_loss(self, first: Heatmap, second: Heatmap, labels: Tensor) -> Tensor:
        return (first.logits.sigmoid() - second.logits.sigmoid()).square()

    def choose(self, prediction: Heatmap) -> Tensor:
        return prediction.sample(self.config.temperature).long()

    def scl_terms(self, labels: Tensor, keys: Tensor, **functions: Any) -> Terms:
        """With `guess_hints`, two steps of a chain that starts from the noised label."""
        if not self.config.guess_hints:
            return super().scl_terms(labels, keys, **functions)
        noise, objective = self.noise(), self.config.scl_objective()
        [(start, _)] = noise.draw(labels, fold(keys, 0)[None], objective.hint_dropout)
        return objective.from_first_guess(start, fold(keys, 1), choose=self.choose, corrupt=noise.corrupt, **functions)

    def hint_span(self) -> list[int]:
        return self.config.hint_span

    def scores(self, prediction: Heatmap, labels: Tensor) -> Totals:
        return set_totals(prediction.greedy().sum(1), (labels == 1).sum(1))

    def forward(self, degrees: Tensor, neighbours: Tensor, labels: Tensor | None = None, **settings: Any) -> SCLOutput:  # type: ignore[override]
        return super().forward(labels, degrees=degrees, neighbours=neighbours, **settings)

    def chain(self, graphs: GraphBatch, steps: int, number: int) -> Iterator[Tensor]:
        """A set for each graph at each step. A supervised model has no steps, and gives as many samples instead."""
        keys = fold(torch.zeros(len(graphs.mask), dtype=torch.long, device=graphs.mask.device), number)
        predictions: Iterator[Any] = self.predict_steps(Features(graphs, keys), steps, keys)
        if self.config.objective == "scl":
            yield from map(Heatmap.greedy, predictions)
            return
        (only,) = predictions
        for left in reversed(range(steps)):
            sample = only._replace(keys=fold(keys, left)).sample
            yield sample(self.config.temperature) if left or number else only.greedy()

    def candidates(
        self, graph: Graph, denoising_steps: int | None = None, chains: int = CHAINS
    ) -> Iterator[np.ndarray]:
        """The mask of the set at each step of each chain."""
        graphs = GraphBatch(**{name: value.to(self.device) for name, value in collate([as_example(graph)]).items()})
        for number in range(chains):
            with self.predicting():
                sets = torch.cat(list(self.chain(graphs, denoising_steps or self.config.denoising_steps, number)))
            yield from sets.cpu().numpy()

    def solve(self, graph: Any, denoising_steps: int | None = None, chains: int = CHAINS) -> list[Any]:
        """The nodes of the largest set of all steps and chains, for a `Graph` or a networkx graph."""
        graph = graph if isinstance(graph, Graph) else Graph.from_networkx(graph)
        return graph.named(max(self.candidates(graph, denoising_steps, chains), key=np.count_nonzero))


def set_totals(sizes: Tensor, references: Tensor) -> Totals:
    return {"size": sizes, "drop": 1 - sizes / references, "graphs": torch.ones_like(sizes)}


AutoModel.register(IndependentSetConfig, SCLForIndependentSet)

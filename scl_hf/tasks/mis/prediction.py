"""Finding independent sets and cliques of graphs in files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scl_hf.data.options import option
from scl_hf.data.outputs import Predictions
from scl_hf.errors import InputError
from scl_hf.tasks.mis.graph import Graph
from scl_hf.tasks.mis.model import CHAINS
from scl_hf.tasks.mis.readers import READERS, read_graph
from scl_hf.training.task import PredictionOptions, Predictor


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


class SetPredictor(Predictor):
    options: type = SetPredictionOptions

    def predict_files(
        self, model: Any, processor: None, inputs: Sequence[str], output_dir: Predictions, settings: Any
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
        paths = output_dir.paths(inputs, [f"{ending}.txt", f"{ending}.png"])
        for (graph, posed), (text, drawing) in zip(problems, paths, strict=True):
            chosen = max(model.candidates(posed, settings.denoising_steps, settings.chains), key=np.count_nonzero)
            text.write_text("".join(f"{name}\n" for name in posed.named(chosen)), encoding="utf-8")
            if settings.draw:
                draw_sets(graph, {kind.capitalize(): chosen}).savefig(drawing, dpi=110)
            yield f"{text}: a maximal {kind} with {chosen.sum():,} of the {len(graph):,} nodes"

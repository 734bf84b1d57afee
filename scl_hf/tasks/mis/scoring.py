"""The table of `scl evaluate`: size, drop and time, for a model and for the classical solvers."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from scl_hf.data.options import option
from scl_hf.errors import InputError
from scl_hf.report.scoring import Scores, ScoringOptions
from scl_hf.tasks.mis.batch import Example, GraphBatch, as_graph, batches, collate
from scl_hf.tasks.mis.config import check_hint_span
from scl_hf.tasks.mis.graph import Graph
from scl_hf.tasks.mis.model import CHAINS, SCLForIndependentSet, set_totals
from scl_hf.tasks.mis.solvers import kamis, minimum_degree


@dataclass(kw_only=True)
class SetScoringOptions(ScoringOptions):
    chains: int = option(CHAINS, "How many chains to take the best of.")
    temperature: float | None = option(None, "Of the sets that are sampled. Unset: the model's.")
    hint_span: list[int] | None = option(None, "The noise levels between which hints fall. Unset: the model's.")
    optima: str | None = option(None, "A table of graph files and their optima, to score on in place of a split.")
    solver_seconds: float = option(0.02, "KaMIS's time for a graph. 0 leaves out the classical solvers.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_hint_span(self.hint_span)
        if self.chains < 1 or self.solver_seconds < 0 or (self.temperature is not None and self.temperature <= 0):
            raise InputError("--chains must be 1 or more, --solver_seconds 0 or more, and --temperature above 0.")


def set_metrics(totals: Mapping[str, Tensor]) -> dict[str, float]:
    return {name: float(totals[name].sum() / totals["graphs"].sum()) for name in ("size", "drop") if name in totals}


Found = tuple[list[int], float]  # each graph's size, and the seconds spent


def score_sets(model: SCLForIndependentSet, examples: Sequence[Example], args: Any, settings: Any) -> Scores:
    """Each rank takes its share of the graphs. Seconds are summed over ranks."""
    model.config.temperature = settings.temperature or model.config.temperature
    model.config.hint_span = settings.hint_span or model.config.hint_span
    mine = examples[args.process_index :: args.world_size]
    rows: dict[str, Found] = {}
    for steps in settings.denoising_steps or [model.config.denoising_steps]:
        rows |= _searched(model, mine, steps, settings.chains, args.per_device_eval_batch_size)
    if settings.solver_seconds:
        rows["minimum-degree greedy"] = _solved(minimum_degree, mine)
        rows[f"KaMIS, {settings.solver_seconds:g} s a graph"] = _solved(
            partial(kamis, seconds=settings.solver_seconds), mine
        )
    for index, example in enumerate(mine):
        if (best := max(sizes[index] for sizes, _ in rows.values())) > example.get("optimum", best):
            raise InputError(
                f"{example['place']}: a set of {best} was found, more than the optimum of {example['optimum']}. "
                "Correct it or, if it is a clique's, add a column problem that says clique."
            )
    shares = gather_object([(rows, [int(example.get("optimum") or example["labels"].sum()) for example in mine])])
    references, table = torch.tensor([size for _, sizes in shares for size in sizes]), {}
    for name in rows:
        sizes = torch.tensor([size for share, _ in shares for size in share[name][0]])
        table[name] = set_metrics(set_totals(sizes, references)) | {
            "matched": (sizes >= references).float().mean().item(),
            "seconds": sum(share[name][1] for share, _ in shares),
        }
    return table | {"reference": {"size": references.float().mean().item()}}


@torch.no_grad()
def _searched(
    model: SCLForIndependentSet, examples: Sequence[Example], steps: int, chains: int, batch_size: int
) -> dict[str, Found]:
    parts, seconds = [torch.zeros(chains, steps, 0, dtype=torch.long)], np.zeros(chains)
    for batch in batches(examples, batch_size):
        tensors, counts = collate(batch), []
        graphs = GraphBatch(tensors["degrees"].to(model.device), tensors["neighbours"].to(model.device))
        for number in range(chains):
            start = time.perf_counter()
            sets = torch.stack(list(model.chain(graphs, steps, number))).cpu()
            seconds[number] += time.perf_counter() - start
            counts.append(sets.sum(2))
            for index, graph in enumerate(map(as_graph, batch)):
                for step in {steps - 1, int(counts[-1][:, index].argmax())}:  # those that a row can report
                    graph.check(sets[step, index, : len(graph)].numpy())
        parts.append(torch.stack(counts))
    sizes = torch.cat(parts, dim=2)
    rows = {
        f"{steps} × {count}, last step": (sizes[:count, -1].amax(0), seconds[:count].sum()) for count in (1, chains)
    }
    if steps > 1:
        rows[f"{steps} × {chains}, best step"] = sizes.amax((0, 1)), seconds.sum()
    return {name: (found.tolist(), float(spent)) for name, (found, spent) in rows.items()}


def _solved(solver: Callable[[Graph], np.ndarray], examples: Sequence[Example]) -> Found:
    start = time.perf_counter()
    return [int(solver(as_graph(example)).sum()) for example in examples], time.perf_counter() - start

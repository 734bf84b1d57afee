"""Several graphs as one, with no padding between them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.nn.utils.rnn import pad_sequence

from scl_hf.tasks.mis.graph import Graph
from scl_hf.training.model import IGNORE

Example = Mapping[str, np.ndarray]
BATCH_ENTRIES = 250_000  # of the adjacency lists; a larger graph is scored alone


def as_example(graph: Graph, chosen: np.ndarray | None = None) -> Example:
    """What the trainer takes. `chosen` is the mask of a largest known set."""
    return {"degrees": graph.degrees, "neighbours": graph.neighbours} | ({} if chosen is None else {"labels": chosen})


def as_graph(example: Example) -> Graph:
    return Graph(example["degrees"], example["neighbours"], range(len(example["degrees"])))


def batches(examples: Sequence[Example], size: int) -> Iterator[list[Example]]:
    batch: list[Example] = []
    for example in examples:
        if batch and (len(batch) == size or sum(len(e["neighbours"]) for e in [*batch, example]) > BATCH_ENTRIES):
            yield batch
            batch = []
        batch.append(example)
    if batch:
        yield batch


def collate(examples: Sequence[Example]) -> dict[str, Tensor]:
    """`degrees` and `labels` are [graphs, nodes], padded with -100. `neighbours` numbers the real nodes throughout."""
    batch = {
        name: pad_sequence([torch.tensor(e[name], dtype=torch.long) for e in examples], True, IGNORE)
        for name in ("degrees", "labels")
        if name in examples[0]
    }
    starts = np.cumsum([0, *(len(example["degrees"]) for example in examples)])
    lists = [np.add(e["neighbours"], start, dtype=np.int32) for e, start in zip(examples, starts, strict=False)]
    return batch | {"neighbours": torch.from_numpy(np.concatenate(lists))}


class _NeighbourSum(torch.autograd.Function):
    """The adjacency matrix is symmetric, so the gradient is the same sum, and nothing is stored for each edge."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, neighbours: Tensor, offsets: Tensor) -> Tensor:
        ctx.lists = neighbours, offsets
        # Detached, since `embedding_bag` otherwise prepares a backward pass of its own.
        return embedding_bag(neighbours, values.detach().contiguous(), offsets, mode="sum", include_last_offset=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _NeighbourSum.apply(gradient, *ctx.lists), None, None


class GraphBatch:
    """A collated batch. Values for its nodes are packed, [nodes, ...], or padded, [graphs, most nodes]."""

    def __init__(self, degrees: Tensor, neighbours: Tensor) -> None:
        self.mask = degrees != IGNORE
        self.degrees, self.neighbours = degrees[self.mask], neighbours
        self.graph_of = self.mask.nonzero()[:, 0]
        self.offsets = torch.nn.functional.pad(self.degrees.cumsum(0), (1, 0)).to(neighbours.dtype)

    @cached_property
    def owners(self) -> Tensor:
        """The node in whose list each entry of `neighbours` stands."""
        return torch.repeat_interleave(self.degrees.to(self.neighbours.dtype))

    @cached_property
    def edges(self) -> tuple[Tensor, Tensor]:
        """The two ends of each edge, once."""
        once = self.owners < self.neighbours
        return self.owners[once].long(), self.neighbours[once].long()

    @cached_property
    def degree_features(self) -> Tensor:
        """[nodes, 2]: the log of each degree, and how far it lies above the neighbours' mean."""
        own = self.degrees.float().log1p()[:, None]
        return torch.cat([own - 3, 3 * (own - self.neighbour_sum(own) / self.degrees.clamp(min=1)[:, None])], dim=1)

    def neighbour_sum(self, values: Tensor) -> Tensor:
        """Add up each node's neighbours' rows of `values` [nodes, channels]."""
        return _NeighbourSum.apply(values, self.neighbours, self.offsets)

    def padded(self, values: Tensor, fill: float = 0) -> Tensor:
        return values.new_full(self.mask.shape, fill).masked_scatter(self.mask, values)

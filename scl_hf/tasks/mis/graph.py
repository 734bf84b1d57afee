"""An undirected graph, in memory that is linear in its edges."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from scl_hf.errors import InputError

MAX_NODES = 10_000_000
MAX_COMPLEMENT_NODES = 5_000


@dataclass(frozen=True, eq=False)
class Graph:
    """Adjacency lists laid end to end. Nodes count from 0, and `names` says what the user calls them."""

    degrees: np.ndarray
    neighbours: np.ndarray
    names: Sequence[Any]

    @classmethod
    def from_edges(cls, names: int | Sequence[Any], edges: ArrayLike) -> Self:
        """From the nodes, or their number, and pairs of positions [edges, 2]. Loops and repeats are dropped."""
        names = range(names) if isinstance(names, int) else names
        count, pairs = len(names), np.asarray(edges)
        if not 1 <= count <= MAX_NODES:
            raise InputError(f"A graph must have from 1 to {MAX_NODES:,} nodes, not {count:,}.")
        if pairs.size and (pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu"):
            raise InputError(f"Edges must be pairs of whole numbers, [edges, 2], not {pairs.dtype} {pairs.shape}.")
        if pairs.size and not 0 <= pairs.min() <= pairs.max() < count:
            raise InputError(f"Edges must join nodes from 0 to {count - 1}, not {pairs.min()} to {pairs.max()}.")
        pairs = pairs.reshape(-1, 2).astype(np.int64)
        u, v = pairs[pairs[:, 0] != pairs[:, 1]].T
        cells = np.sort(np.concatenate([u * count + v, v * count + u]))
        rows, columns = np.divmod(cells[np.diff(cells, prepend=-1) > 0], count)
        return cls(np.bincount(rows, minlength=count).astype(np.int32), columns.astype(np.int32), names)

    @classmethod
    def from_networkx(cls, graph: Any) -> Self:
        position = {name: index for index, name in enumerate(graph)}
        return cls.from_edges(list(graph), [(position[u], position[v]) for u, v in graph.edges()])

    def __len__(self) -> int:
        return len(self.degrees)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.concatenate([[0], self.degrees.cumsum(dtype=np.int64)])

    def around(self, node: int) -> np.ndarray:
        return self.neighbours[self.offsets[node] : self.offsets[node + 1]]

    def beside(self, chosen: np.ndarray) -> np.ndarray:
        """The mask of the nodes that have a neighbour in the mask `chosen`."""
        covered = np.zeros(len(self), dtype=bool)
        covered[self.neighbours[np.repeat(chosen, self.degrees)]] = True
        return covered

    def edges(self) -> np.ndarray:
        """Each edge once, lower end first: [edges, 2]."""
        rows = np.repeat(np.arange(len(self), dtype=np.int32), self.degrees)
        once = rows < self.neighbours
        return np.stack([rows[once], self.neighbours[once]], axis=1)

    def complement(self) -> Self:
        """The graph whose independent sets are this one's cliques."""
        if len(self) > MAX_COMPLEMENT_NODES:
            raise InputError(
                f"A clique is found in the complement, which is built for at most {MAX_COMPLEMENT_NODES:,} nodes, "
                f"not {len(self):,}. Remove nodes of low degree first."
            )
        absent = ~np.tri(len(self), dtype=bool)
        absent[*self.edges().T] = False
        return self.from_edges(self.names, np.argwhere(absent))

    def check(self, chosen: np.ndarray) -> None:
        """Raise unless the mask `chosen` is an independent set that no node can join."""
        covered = self.beside(chosen)
        if (covered & chosen).any():
            raise RuntimeError("The set is not independent.")
        if not (covered | chosen).all():
            raise RuntimeError("The set is not maximal.")

    def named(self, chosen: np.ndarray) -> list[Any]:
        """The names of a set's nodes, once it has passed `check`."""
        self.check(chosen)
        return [self.names[node] for node in np.flatnonzero(chosen).tolist()]

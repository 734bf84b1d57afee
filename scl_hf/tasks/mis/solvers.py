"""The classical solvers: KaMIS, whose sets are the labels, and a greedy rule. Both return a mask of the nodes."""

import heapq

import numpy as np

from scl_hf.errors import require
from scl_hf.tasks.mis.graph import Graph

# A search stalls after about the longer of these, so more time goes to more searches.
SEARCH_SECONDS, SECONDS_AN_ENTRY = 0.02, 5e-7


def kamis(graph: Graph, seconds: float) -> np.ndarray:
    """The largest set that KaMIS's local search finds in `seconds`."""
    require("chszlablib", "graph")
    import chszlablib

    chosen = graph.degrees == 0
    if not chosen.all():
        lists = chszlablib.Graph.from_csr(graph.offsets, graph.neighbours)
        each = max(SEARCH_SECONDS, SECONDS_AN_ENTRY * len(graph.neighbours))
        search, count = chszlablib.IndependenceProblems.online_mis, max(1, round(seconds / each))
        chosen[max((search(lists, seconds / count, seed).vertices for seed in range(count)), key=len)] = True
    return minimum_degree(graph, chosen)  # now and then KaMIS leaves a free node out


def minimum_degree(graph: Graph, start: np.ndarray | None = None) -> np.ndarray:
    """Grow `start` by the free node with the fewest free neighbours, until none is free."""
    chosen = np.zeros(len(graph), dtype=bool) if start is None else start.copy()
    free = ~(chosen | graph.beside(chosen))
    degrees = np.bincount(graph.neighbours[np.repeat(free, graph.degrees)], minlength=len(graph))
    heap = sorted((int(degrees[node]), node) for node in np.flatnonzero(free).tolist())
    while heap:
        _, node = heapq.heappop(heap)  # degrees only fall, so a node's newest entry comes first
        if not free[node]:
            continue
        chosen[node] = True
        removed = [node, *(other for other in graph.around(node) if free[other])]
        free[removed] = False
        touched, losses = np.unique(np.concatenate([graph.around(other) for other in removed]), return_counts=True)
        degrees[touched] -= losses
        touched = touched[free[touched]]
        for entry in zip(degrees[touched].tolist(), touched.tolist(), strict=True):
            heapq.heappush(heap, entry)
    graph.check(chosen)
    return chosen

"""Drawing a graph with sets marked in it."""

from collections.abc import Mapping

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from scl_hf.errors import InputError, require
from scl_hf.tasks.mis.graph import Graph

MOST_NODES, MOST_NAMED_NODES = 2_000, 80


def check_drawable(graph: Graph, name: str) -> None:
    require("networkx", "graph")
    if len(graph) > MOST_NODES:
        raise InputError(f"{name} has {len(graph):,} nodes, and at most {MOST_NODES:,} are drawn. Leave out --draw.")


def draw_sets(graph: Graph, sets: Mapping[str, np.ndarray]) -> Figure:
    """A panel for each title and mask."""
    import networkx

    edges, network = graph.edges(), networkx.empty_graph(len(graph))
    network.add_edges_from(edges.tolist())
    places = np.array(list(networkx.spring_layout(network, k=2 / len(graph) ** 0.5, seed=0).values()))
    if (graph.degrees == 0).any() and len(edges):  # lone nodes drift far out, and would squeeze the rest
        places -= places[graph.degrees > 0].mean(0)
        radii = np.linalg.norm(places, axis=1)
        places *= np.minimum(1, 1.3 * np.quantile(radii[graph.degrees > 0], 0.98) / radii)[:, None]
    side = max(2.6, 7 / len(sets))
    figure = Figure((side * len(sets), side + 0.3), layout="constrained")
    area = min(50 * side, 60 * side**2 / len(graph) ** 0.75)
    for axes, (title, chosen) in zip(figure.subplots(1, len(sets), squeeze=False)[0], sets.items(), strict=True):
        faint = min(0.6, 10 / (1 + len(edges)) ** 0.6)
        axes.add_collection(LineCollection(list(places[edges]), colors="grey", linewidths=0.5, alpha=faint, zorder=1))
        axes.scatter(*places[~chosen].T, s=area, color="lightsteelblue")
        axes.scatter(*places[chosen].T, s=1.5 * area, color="darkorange")
        if len(sets) == 1 and len(graph) <= MOST_NAMED_NODES:
            for name, place in zip(graph.names, places, strict=True):
                axes.text(*place, str(name)[:12], size=7, ha="center", va="center", parse_math=False)
        axes.set_title(f"{title}: {chosen.sum()} nodes", size=11)
        axes.set_axis_off()
    return figure

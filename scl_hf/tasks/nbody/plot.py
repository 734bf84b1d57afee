"""Drawing systems, seen along the z axis."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

MOST_SYSTEMS, COLUMNS = 6, 3


def draw_systems(
    systems: Sequence[Mapping[str, Tensor]], predictions: Sequence[Tensor], paths: np.ndarray | None = None
) -> Figure:
    """The first systems, with any targets, and their true `paths` [systems, times, n, 3] if given."""
    count = min(len(systems), MOST_SYSTEMS)
    columns, rows = min(count, COLUMNS), -(-count // COLUMNS)
    figure = Figure((max(6.4, 3.2 * columns), 3.2 * rows + 0.5), layout="constrained")
    for index in range(count):
        system, end = systems[index], predictions[index].numpy()
        start, positive = system["positions"].numpy(), (system["charges"] > 0).numpy()
        axes = figure.add_subplot(rows, columns, index + 1, xlabel="x", ylabel="y")
        axes.set_aspect("equal", adjustable="datalim")
        lines, label = (np.stack([start, end]), "to the prediction") if paths is None else (paths[index], "true path")
        axes.plot(lines[..., 0], lines[..., 1], color="grey", linewidth=1)[0].set_label(label)
        axes.scatter(*start[positive, :2].T, color="C3", label="start, positive", zorder=3)
        axes.scatter(*start[~positive, :2].T, color="C0", label="start, other", zorder=3)
        if "labels" in system:
            x, y, _ = system["labels"].T
            axes.scatter(x, y, s=80, facecolors="none", edgecolors="black", label="true end")
        axes.scatter(*end[:, :2].T, marker="x", color="C2", label="predicted end", zorder=4)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2 + columns, frameon=False)
    return figure

"""The report's figures, as PNG files."""

import io
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from scl_hf.report.comparison import Comparison
from scl_hf.report.runs import Run
from scl_hf.text import printable
from scl_hf.training.registry import installed_tasks
from scl_hf.training.task import LoggedPlot

NAMES = ("differences", "loss", "consistency", "hinted", "steps")
STYLE: Any = {
    "text.parse_math": False,  # a name with dollar signs is no formula
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "savefig.dpi": 130,
}
WIDTH, PANEL_HEIGHT, PANELS_PER_ROW = 9.6, 3.3, 2
LINES, MARKERS = ("-", "--", ":"), "osD^v"
MAX_MARKERS = 30

Panel = Sequence[Mapping[int, float]]  # a curve for each name in the legend, which may be empty


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    png: bytes


def task_plots() -> list[LoggedPlot]:
    return [plot for task in installed_tasks().values() for plot in task.plots]


def names() -> list[str]:
    return [*NAMES, *(plot.name for plot in task_plots())]


def draw(runs: Sequence[Run], comparisons: Sequence[Comparison]) -> list[Plot]:
    """The plots that there is something to show in."""
    plots = []
    with matplotlib.rc_context(STYLE):
        for name, title, caption, figure in _figures(runs, comparisons):
            if figure is not None:
                figure.suptitle(title, fontweight="bold")
                figure.savefig(png := io.BytesIO(), format="png")
                plots.append(Plot(name, title, caption, png.getvalue()))
    return plots


def _figures(runs: Sequence[Run], comparisons: Sequence[Comparison]) -> Iterator[tuple[str, str, str, Figure | None]]:
    runs = [run for run in runs if run.history or run.held_out]
    labels = [run.label for run in runs]

    def logged(key: str) -> Panel:
        return [run.curve(key) for run in runs]

    yield (
        "differences",
        "Differences from the baseline, with paired 95% intervals",
        "An interval that touches zero is compatible with no difference.",
        _differences(comparisons),
    )
    hinted = any(logged("consistency_loss"))
    training = "Training loss (hinted under SCL)" if hinted else "Training loss"
    held_out = "Held-out loss (no hint)" if hinted else "Held-out loss"
    yield (
        "loss",
        "Loss",
        "SCL's training loss adds up several terms and sees hints made from the true label. " * hinted
        + "Compare runs by the held-out loss.",
        _curves(labels, {training: logged("loss"), held_out: logged("eval_loss")}, "training step"),
    )
    yield (
        "consistency",
        "The consistency term",
        "How far apart the predictions from two hints are, before the term's weight is applied.",
        _curves(labels, {"Consistency loss (hinted)": logged("consistency_loss")}, "training step"),
    )
    yield (
        "hinted",
        "Against the noise level (hinted: the model sees the true label)",
        "The hint is a noised copy of the true label, so these curves show how a model uses hints. "
        "They are no measure of its quality.",
        _curves(labels, _diagnosed(runs, "hinted", "hinted"), "noise level t of the hint (1000 is pure noise)"),
    )
    yield (
        "steps",
        "Against denoising steps",
        "Each step is hinted with the model's own last guess, and never with the label. "
        "A model trained without hints has one step.",
        _curves(labels, _diagnosed(runs, "steps", "no true hint"), "denoising steps"),
    )
    for name, title, caption, lines in task_plots():
        panels = {run.label: [run.curve(key) for key in lines.values()] for run in runs}
        yield name, title, caption, _curves(list(lines), panels, "training step")


def _diagnosed(runs: Sequence[Run], kind: str, mark: str) -> dict[str, Panel]:
    curves = [run.held_out.curves.get(kind, {}) if run.held_out else {} for run in runs]
    metrics = sorted({metric for curve in curves for values in curve.values() for metric in values})
    return {
        f"{metric.replace('_', ' ')} ({mark})": [
            {level: values[metric] for level, values in curve.items() if metric in values} for curve in curves
        ]
        for metric in metrics
    }


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width)


def _curves(names: Sequence[str], panels: Mapping[str, Panel], x_label: str) -> Figure | None:
    panels = {title: curves for title, curves in panels.items() if any(curves)}
    if not panels:
        return None
    columns, rows = min(len(panels), PANELS_PER_ROW), -(-len(panels) // PANELS_PER_ROW)
    figure = Figure((WIDTH, rows * PANEL_HEIGHT + 0.5 + 0.1 * len(names)), layout="constrained")
    lines = {}
    for number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=_wrapped(title, 50), xlabel=x_label)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        for index, curve in enumerate(curves):
            if curve:
                (lines[index],) = axes.plot(
                    *zip(*sorted(curve.items()), strict=True),
                    f"{MARKERS[index % len(MARKERS)]}{LINES[index % len(LINES)]}",
                    color=f"C{index}",  # a run looks the same in every plot
                    markerfacecolor="none",  # which leaves equal values beneath visible
                    markevery=1 + len(curve) // MAX_MARKERS,
                )
    shown = sorted(lines)
    labels = [_wrapped(names[index], 32) for index in shown]
    figure.legend([lines[index] for index in shown], labels, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _differences(comparisons: Sequence[Comparison]) -> Figure | None:
    found = [
        (comparison, rows)
        for comparison in comparisons
        if (rows := [(s.label, d) for s in comparison.scores if (d := comparison.difference(s)) is not None])
    ]
    if not found:
        return None
    heights = [0.9 + 0.3 * len(rows) for _, rows in found]
    figure = Figure((WIDTH, sum(heights) + 0.4), layout="constrained")
    grid = figure.subplots(len(found), squeeze=False, height_ratios=[len(rows) + 0.5 for _, rows in found])
    for axes, (comparison, rows) in zip(grid[:, 0], found, strict=True):
        scale, unit = (100, ", in points") if comparison.in_percent else (1, "")
        title = f"{comparison.subject}: {comparison.metric}{unit}, against {comparison.scores[0].label}"
        axes.set_title(_wrapped(title, 75), loc="left")
        axes.axvline(0, color="black", linewidth=1)
        for place, (_, difference) in enumerate(rows):
            colour = "C0" if difference.is_clear else "grey"
            axes.plot([scale * difference.low, scale * difference.high], [place, place], "|-", color=colour)
            axes.plot(scale * difference.value, place, "o", color=colour)
        axes.set_yticks(range(len(rows)), [_wrapped(label, 32) for label, _ in rows])
        axes.set_ylim(len(rows) - 0.4, -0.6)
    return figure

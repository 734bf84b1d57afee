"""The README's picture of the tokens a second."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.drafter.cases import Case
from benchmarks.drafter.timing import LOOKUP, OURS, STOCK, speeds

NAMES = {"gsm8k": "GSM8K", "tools": "tool calls", "instructions": "instructions"}
BARS = {"stock generate": "#b8bec6", "stock prompt lookup, best setting": "#6f7b8a", "with the drafter": "#1f6fd0"}


def draw(cases: Sequence[Case], path: Path) -> None:
    figure = Figure((7, 0.9 + 0.8 * len(cases)), layout="constrained")
    axes = figure.add_subplot(xlabel=f"tokens a second, one sequence, {cases[0].dtype}")
    for row, found in enumerate(map(speeds, cases)):
        rates = found[STOCK], max(rate for side, rate in found.items() if side.startswith(LOOKUP)), found[OURS]
        bars = axes.barh([row - 0.27, row, row + 0.27], rates, 0.25, color=list(BARS.values()))
        axes.bar_label(bars, ["", *(f"{rate / rates[0]:.1f}×" for rate in rates[1:])], padding=3)
    axes.set_yticks(range(len(cases)), [f"{Path(case.base).name}\n{NAMES[case.kind]}" for case in cases])
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars, BARS, loc="outside upper center", ncols=len(BARS), frameon=False)
    figure.savefig(path, dpi=100)

"""The independent-set study: the paper's Tables 4 and 5, with the supervised control and the classical solvers."""

import os
from collections import defaultdict
from pathlib import Path

import networkx
from matplotlib.figure import Figure

from benchmarks.arms import SUPERVISED, Arm, core_minutes, scores, spread, study_parser, train
from scl_hf import SCLForIndependentSet
from scl_hf.report.scoring import Scores
from scl_hf.tasks.mis import Graph
from scl_hf.tasks.mis.plot import draw_sets
from scl_hf.text import table

PAIRS = {"rb": Arm("mis-rb", seeds=2), "rb-gated": Arm("mis-rb-gated"), "er": Arm("mis-er")}
ARMS = {
    **{f"{name}-scl": arm for name, arm in PAIRS.items()},
    **{f"{name}-supervised": arm._replace(words=[SUPERVISED]) for name, arm in PAIRS.items()},
    "rb-paper-hints": PAIRS["rb"]._replace(words=["--guess_hints=false", "--hint_span", "1000", "0"]),
}
TEMPERATURES = ("0.25", "0.5", "1", "2")
CURVE = ("1", "2", "4", "5", "8", "32")


def settings(folder: Path) -> list[str]:
    """The control draws all its candidates from one heatmap, so it gets the temperature that suits it on validation."""
    if "supervised" not in folder.name:
        return []
    words = ["--split=validation", "--denoising_steps=5", "--solver_seconds=0"]
    drops = {t: scores(folder, f"t{t}", *words, f"--temperature={t}")["5 × 4, best step"]["drop"] for t in TEMPERATURES}
    return [f"--temperature={min(drops, key=drops.__getitem__)}"]


def tested(folder: Path) -> dict[str, Scores]:
    """By the graphs that they are on. SCL's first seed gets every number of steps, and the classical solvers."""
    first, words = folder.name.endswith("scl-0"), settings(folder)
    family, light = folder.name[:2], "gated" not in folder.name
    steps = ("1", "5") if not light else CURVE if first and family == "rb" else ("1", "5", "32")
    seconds = 0 if not (first and light) else 0.02 if family == "rb" else 0.2
    words.append(f"--solver_seconds={seconds}")
    tables = {family.upper(): scores(folder, "test", *words, "--denoising_steps", *steps)}
    if light and family == "rb" and "SCL_DATA_DIR" in os.environ:
        optima = f"--optima={os.environ['SCL_DATA_DIR']}/graphs/optima.csv"
        tables["public"] = scores(folder, "public", *words, optima, "--denoising_steps", "5", "32")
    return tables


def draw_quality(results: dict[str, Scores], path: Path) -> None:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="denoising steps, 4 chains", ylabel="drop of the best set, %", xscale="log")
    for arm, label in (
        ("rb-scl", "SCL"),
        ("rb-paper-hints", "SCL with the paper's hints"),
        ("rb-supervised", "supervised, with as many samples"),
    ):
        rows = {int(steps): f"{steps} × 4, {'last' if steps == '1' else 'best'} step" for steps in CURVE}
        drops = {steps: 100 * results[arm][row]["drop"] for steps, row in rows.items() if row in results[arm]}
        axes.plot(list(drops), list(drops.values()), "o-", label=label)
    axes.axhline(100 * results["rb-scl"]["minimum-degree greedy"]["drop"], ls=":", c="grey", label="minimum degree")
    axes.set(ylim=0, xticks=list(map(int, CURVE)), xticklabels=CURVE)
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    options = study_parser(__doc__, "mis").parse_args()
    runs = train(ARMS, options, then=tested)
    rows = defaultdict(list)
    for name, folders in runs.items():
        print(f"{name}: {core_minutes(folders)} core-minutes of training {settings(folders[0])}")
        for folder in folders:
            for graphs, found in tested(folder).items():
                for row, metrics in found.items():
                    rows[graphs, name, row].append(metrics)
    columns = (("size", 2, 1), ("drop", 2, 100), ("matched", 0, 100))
    cells = [
        (
            *key,
            len(seeds),
            *(spread([seed[name] for seed in seeds], *form) if name in seeds[0] else "" for name, *form in columns),
            f"{seeds[0]['seconds']:.1f}" if "seconds" in seeds[0] else "",
        )
        for key, seeds in sorted(rows.items(), key=lambda item: item[0][0])
    ]
    print(table(("graphs", "run", "steps × chains", "seeds", "size", "drop, %", "matched, %", "seconds"), cells))
    draw_quality(
        {name: tested(runs[name][0])["RB"] for name in runs if "rb" in name}, options.output_dir / "mis-steps.png"
    )
    graph = Graph.from_networkx(networkx.gnm_random_graph(100, 500, seed=0))
    sets = SCLForIndependentSet.from_pretrained(runs["rb-scl"][0]).candidates(graph, 5, chains=1)
    figure = draw_sets(graph, {f"step {step}": chosen for step, chosen in enumerate(sets, 1)})
    figure.savefig(options.output_dir / "mis-sets.png", dpi=90)


if __name__ == "__main__":
    main()

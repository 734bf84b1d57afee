"""The TC-SSL study on CIFAR-10 with 1,000 labels: against labelled-only training, and against two other selections."""

import json
import os
import time
from pathlib import Path

import torch

from benchmarks.arms import SUPERVISED, Arm, core_minutes, scores, spread, study_parser, train
from scl_hf import TimeConsistencySampler, TimeConsistencyTracker
from scl_hf.text import table
from scl_hf.training.recipe import load_recipe
from scl_hf.training.run import run_recipe

DATA = [f"--dataset_name={os.environ['SCL_DATA_DIR']}/cifar10"] if "SCL_DATA_DIR" in os.environ else []
WORDS = {
    # It has no teacher and scores nothing, so the same time buys it more rounds. Validation chose its decay.
    "labelled-only": [SUPERVISED, "--num_train_epochs=37", "--weight_decay=0.5"],
    "time-consistency": [],
    "uniform": ["--selection=uniform"],
    "confidence": ["--selection=confidence"],
}
ARMS = {name: Arm("tcssl-cifar10-cpu", [*DATA, *words], 2) for name, words in WORDS.items()}


def accuracy(folder: Path) -> float:
    return scores(folder, "test")["test"]["accuracy"]


def logged(folder: Path, key: str) -> list[float]:
    return [log[key] for log in json.loads((folder / "trainer_state.json").read_text())["log_history"] if key in log]


def selection_cells(folders: list[Path]) -> list[str]:
    """The precision and the two AUROCs, each as a mean over the rounds."""
    cells = []
    for key in ("pseudo_label_precision", "auroc_time_consistency", "auroc_confidence"):
        curves = [curve for folder in folders if (curve := logged(folder, key))]
        cells.append(spread([sum(curve) / len(curve) for curve in curves], 3) if curves else "")
    return cells


def speed(folder: Path) -> None:
    words = ["--num_train_epochs=5", "--warm_rounds=1", "--eval_strategy=no", "--save_strategy=no", "--disable_tqdm"]
    recipe = load_recipe("tcssl-cifar10-cpu", [*DATA, *words, f"--output_dir={folder}", "--overwrite_output_dir"])
    _, results = run_recipe(recipe)
    # The first round has no scoring, so it counts on neither side.
    share = logged(folder, "scoring_seconds")[-1] / (results["train_runtime"] * 4 / 5)
    count = 1_000_000
    tracker, sampler = TimeConsistencyTracker(count, 0.3), TimeConsistencySampler(range(10), count, recipe.args)
    for _ in range(2):
        tracker.update(torch.randn(count, 10))
    start = time.perf_counter()
    sampler.select(4, tracker)
    print(f"Scoring and selection: {share:.1%} of a round. Among a million: {time.perf_counter() - start:.2f} s.")


def main() -> None:
    parser = study_parser(__doc__, "tcssl")
    parser.add_argument("--speed", action="store_true", help="time scoring and selection instead")
    options = parser.parse_args()
    if options.speed:
        return speed(options.output_dir / "speed")
    runs, rows = train(ARMS, options, then=accuracy), []
    for name, folders in runs.items():
        cells = [spread(map(accuracy, folders), 1, 100), core_minutes(folders), *selection_cells(folders)]
        rows.append((name, len(folders), *cells))
    header = ("run", "seeds", "test accuracy, %", "core-minutes", "precision", "AUROC of c", "AUROC of confidence")
    print(table(header, rows))


if __name__ == "__main__":
    main()

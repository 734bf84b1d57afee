"""The TC-SSL study on CIFAR-10 with 1,000 labels: against labelled-only training, and against two other selections."""

import json
import os
from pathlib import Path

from runs import SUPERVISED, Arm, core_minutes, scores, spread, study_parser, train
from scl_hf.evaluation.text import table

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


def main() -> None:
    runs, rows = train(ARMS, study_parser(__doc__, "tcssl").parse_args(), then=accuracy), []
    for name, folders in runs.items():
        cells = [spread(map(accuracy, folders), 1, 100), core_minutes(folders)]
        for key in ("pseudo_label_precision", "auroc_time_consistency", "auroc_confidence"):
            curves = [curve for folder in folders if (curve := logged(folder, key))]
            cells.append(spread([sum(curve) / len(curve) for curve in curves], 3) if curves else "")
        shares = [sum(logged(run, "scoring_seconds")[-1:]) / logged(run, "train_runtime")[0] for run in folders]
        rows.append((name, len(folders), *cells, spread(shares, 1, 100)))
    header = ("run", "seeds", "test accuracy, %", "core-minutes", "precision", "AUROC of c", "AUROC of confidence")
    print(table((*header, "scoring, % of time"), rows))


if __name__ == "__main__":
    main()

"""TC-SSL on DINOv2 with 40 CIFAR-10 labels: against its linear probe, other selections, and other next labels.

All runs share the frozen backbone's features, so only the first one and its scoring take minutes.
"""

import os
from argparse import Namespace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.arms import SUPERVISED, Arm, scores, spread, study_parser, train
from benchmarks.tcssl import accuracy, selection_cells
from scl_hf.report.held_out import recipe_for_inference
from scl_hf.tasks.tcssl.features import Backbone
from scl_hf.tasks.tcssl.labelling import stored_consistency, suggest
from scl_hf.text import table

IMAGES, FEW_IMAGES = {"train": 4000, "test": 2000}, {"train": 160, "test": 250}
LABELS, SEEDS = 40, 5
WORDS = {
    "confidence": [],
    "time-consistency": ["--selection=time_consistency"],
    "uniform": ["--selection=uniform"],
    "labelled-only": [SUPERVISED],
}
FEW_STEPS = ["--num_train_epochs=2", "--round_size=96", "--per_device_train_batch_size=16", "--save_strategy=no"]
TUNED = {"lora": [], "whole": ["--use_peft=false", "--learning_rate=0.000005"]}
CHOICES = ("label-next", "random", "random-by-class")


def write_data(folder: Path, counts: dict[str, int]) -> list[str]:
    """The first images of each split. Returns the keys that train on them."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in counts.items():
        first = min(Path(os.environ["SCL_DATA_DIR"], "cifar10").rglob(f"{split}-*.parquet"))
        pq.write_table(pq.read_table(first).slice(0, count), folder / f"{split}.parquet")
    return [f"--dataset_name={folder}", f"--labelled_samples={LABELS}", "--eval_size=0"]


def next_labels(run: Path) -> dict[str, list[int]]:
    """For each way of choosing, the rows that have a label: those of `run`, and as many more."""
    recipe = recipe_for_inference(run)
    task, random = recipe.task, np.random.default_rng(recipe.args.seed)
    model, processor = task.open_model(str(run))
    examples = task.prepare(
        task.build(recipe.options, recipe.args).train_dataset, model, processor, recipe.args, "train"
    )
    backbone, images = Backbone(model, processor, recipe.args), examples.images()[LABELS:]
    classes, shuffled = backbone.head(backbone.features(images)).argmax(1).numpy(), random.permutation(len(images))
    each = LABELS // model.config.num_labels
    choices = (
        [suggestion.position for suggestion in suggest(backbone, images, stored_consistency(str(run)), LABELS)],
        shuffled[:LABELS],
        np.concatenate([shuffled[classes[shuffled] == number][:each] for number in np.unique(classes)]),
    )
    rows = [position for _, position in examples.places]
    return {name: rows[:LABELS] + [rows[LABELS + n] for n in more] for name, more in zip(CHOICES, choices, strict=True)}


def write_labels(data: Path, rows: list[int], folder: Path) -> None:
    """A copy of the data in which only `rows` keep their label."""
    whole = pq.read_table(data / "train.parquet")
    labels = np.where(np.isin(np.arange(len(whole)), rows), whole["label"].to_numpy(), -1)
    folder.mkdir(exist_ok=True)
    pq.write_table(
        whole.set_column(whole.column_names.index("label"), "label", pa.array(labels)), folder / "train.parquet"
    )


def probe_accuracy(folder: Path) -> float:
    return scores(folder, "test")["linear probe"]["accuracy"]


def row(name: str, folders: list[Path]) -> list[str]:
    trained, probes = np.array([(accuracy(folder), probe_accuracy(folder)) for folder in folders]).T
    gains = ", ".join(f"{100 * gain:+.1f}" for gain in trained - probes)
    return [name, spread(probes, 1, 100), spread(trained, 1, 100), gains, *selection_cells(folders)]


def tuned_runs(options: Namespace) -> dict[str, list[Path]]:
    common = [*write_data(options.output_dir.resolve() / "few", FEW_IMAGES), *FEW_STEPS]
    return train({name: Arm("tcssl-lora", [*common, *words]) for name, words in TUNED.items()}, options, accuracy)


def frozen_runs(options: Namespace) -> dict[str, list[Path]]:
    common = write_data(data := options.output_dir.resolve() / "data", IMAGES)
    runs = train({name: Arm("tcssl", [*common, *words], SEEDS) for name, words in WORDS.items()}, options, accuracy)
    for seed, run in enumerate(runs["confidence"]):
        for name, rows in next_labels(run).items():
            write_labels(data, rows, folder := data.with_name(f"data-{name}-{seed}"))
            (folder / "test.parquet").write_bytes((data / "test.parquet").read_bytes())
            arm = {f"{name}-after-{seed}": Arm("tcssl", [f"--dataset_name={folder}", "--eval_size=0"])}
            runs.setdefault(f"{LABELS} more: {name}", []).extend(*train(arm, options, accuracy).values())
    return runs


def main() -> None:
    parser = study_parser(__doc__, "tcssl-pretrained")
    parser.add_argument("--tuned", action="store_true", help="a few steps with LoRA and with the whole model instead")
    options = parser.parse_args()
    runs = (tuned_runs if options.tuned else frozen_runs)(options)
    header = ("run", "linear probe, %", "trained, %", "gains", "precision", "AUROC of c", "AUROC of confidence")
    print(table(header, [row(name, folders) for name, folders in runs.items()]))


if __name__ == "__main__":
    main()

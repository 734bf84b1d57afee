"""The recipe keys that say where the examples come from."""

from dataclasses import dataclass, field
from typing import Any


def option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(kw_only=True)
class DataOptions:
    dataset_name: str | list[str] | None = option(None, "A hub id, file, folder or glob, or a list of them.")
    dataset_config: str | None = option(None, "The configuration of a hub data set.")
    dataset_train_split: str = option("train", "The split to train on. Slices such as train[:10%] work.")
    dataset_test_split: str | None = option(None, "The split to evaluate on. Unset: the validation split.")
    test_as_validation: bool = option(False, "The split named test is for validation, and may select checkpoints.")
    dataset_streaming: bool = option(False, "Read examples while training, and prepare nothing ahead.")
    datasets: list[dict[str, Any]] | None = option(
        None, "A mixture: entries with path, and optionally name, data_dir, data_files, split, columns, and a share."
    )
    eval_dataset_name: str | list[str] | None = option(None, "Where to evaluate; written like dataset_name.")
    eval_size: float | None = option(
        None,
        "Share or number held out if there is no validation split; 0 for none. Unset: 5%, at most 500.",
    )
    max_train_samples: int | None = option(None, "Train on a seeded subset of this many examples.")
    max_eval_samples: int | None = option(None, "Evaluate on a seeded subset of this many examples.")

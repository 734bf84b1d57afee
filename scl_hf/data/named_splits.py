"""Choosing a split of examples that are not rows of text: pictures, or systems of particles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self, TypeVar

import numpy as np

from scl_hf.data.locations import split_of
from scl_hf.data.options import option
from scl_hf.errors import InputError

SPLITS = ("train", "validation", "test")  # a place in this seeds generated data, so the order is part of its format


class Examples(Protocol):
    def __len__(self) -> int: ...

    def subset(self, indices: np.ndarray) -> Self: ...


E = TypeVar("E", bound=Examples)
Opener = Callable[[str, str | None], Mapping[str, Callable[[], E]]]
"""From a data set's name and configuration to its splits, which open when called."""


@dataclass(kw_only=True)
class SplitOptions:
    dataset_name: str
    dataset_config: str | None = option(None, "The configuration of a hub data set.")
    dataset_train_split: str = option("train", "The split to train on.")
    eval_dataset_name: str | None = option(None, "Data to evaluate on, in place of the validation and test splits.")
    eval_size: float = option(0.1, "The share or number of examples held out if there is no validation split.")

    def __post_init__(self) -> None:
        if self.eval_size <= 0:
            raise InputError(f"eval_size must be a share or a number above 0, not {self.eval_size}.")


def load_split(options: SplitOptions, split: str, opener: Opener[E]) -> E:
    """The test split never stands in for validation. What is held out does not depend on the run's seed."""
    if split not in SPLITS:
        raise InputError(f"There is no split {split!r}. Use validation or test.")
    elsewhere = options.eval_dataset_name if split != "train" else None
    name = elsewhere or options.dataset_name
    splits = opener(name, options.dataset_config if name == options.dataset_name else None)
    held = {split_of(Path(key)): key for key in reversed(list(splits))}
    if elsewhere and len(splits) == 1:
        return next(iter(splits.values()))()
    holds_out = split != "test" and "validation" not in held and not options.eval_dataset_name
    key = options.dataset_train_split if split == "train" or holds_out else held.get(split, split)
    if key not in splits:
        way_out = (
            "Set dataset_train_split."
            if split == "train" or holds_out
            else "Pass --split validation, or --eval_dataset_name."
        )
        raise InputError(f"{name} has no {key} split, only {', '.join(splits)}. {way_out}")
    examples = splits[key]()
    if not holds_out:
        return examples
    count = max(1, round(options.eval_size * (len(examples) if options.eval_size < 1 else 1)))
    if count >= len(examples):
        raise InputError(
            f"{name}: eval_size would hold out {count} of {len(examples)} examples. Add more, or lower it."
        )
    order = np.random.default_rng(0).permutation(len(examples))
    return examples.subset(order[count:] if split == "train" else order[:count])

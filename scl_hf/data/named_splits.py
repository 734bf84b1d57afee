"""Choosing a split of examples that are not text: images, graphs, or systems of particles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from scl_hf.data.options import option
from scl_hf.data.sampling import mark_held_out
from scl_hf.data.split_names import SPLITS, find_split
from scl_hf.errors import InputError


class Examples(Protocol):
    def __len__(self) -> int: ...

    def subset(self, indices: np.ndarray) -> Self: ...

    def hashes(self) -> np.ndarray:
        """Equal for copies of an example."""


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


class NamedSplits(Generic[E]):
    """Finds and opens each once. The test split never stands in for validation."""

    def __init__(self, options: SplitOptions, opener: Opener[E]) -> None:
        self.options = options
        self.find = cache(lambda name, config: {key: cache(each) for key, each in opener(name, config).items()})

    def load(self, split: str, limit: int | None = None) -> E:
        examples = self._whole(split)
        return examples if limit is None else examples.subset(np.arange(len(examples))[:limit])

    def _whole(self, split: str) -> E:
        if split not in SPLITS:
            raise InputError(f"There is no split {split!r}. Use validation or test.")
        options = self.options
        elsewhere = options.eval_dataset_name if split != "train" else None
        name = elsewhere or options.dataset_name
        splits: Mapping[str, Callable[[], E]]
        splits = self.find(name, options.dataset_config if name == options.dataset_name else None)
        if elsewhere and len(splits) == 1:
            return next(iter(splits.values()))()
        holds_out = split != "test" and not find_split("validation", splits) and not options.eval_dataset_name
        training = split == "train" or holds_out
        key = options.dataset_train_split if training else find_split(split, splits) or split
        if key not in splits:
            way_out = "Set dataset_train_split." if training else "Pass --split validation, or --eval_dataset_name."
            raise InputError(f"{name} has no {key} split, only {', '.join(splits)}. {way_out}")
        examples = splits[key]()
        return self._side(examples, options.eval_size, held_out=split != "train") if holds_out else examples

    def _side(self, examples: E, size: float, *, held_out: bool) -> E:
        """In a shuffled order. Which side an example is on does not depend on the run's seed."""
        marks = mark_held_out(examples.hashes(), size, seed=0)
        if not marks.any():
            raise InputError(f"{self.options.dataset_name}: all examples are the same, so none can be held out.")
        order = np.random.default_rng(0).permutation(len(examples))
        return examples.subset(order[marks[order] == held_out])

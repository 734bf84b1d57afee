"""What is added to any collator's batch: the keys that fix the examples' noise, and the task's layout."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


def content_key(example: Any) -> int:
    """A 63-bit hash of an example's numbers and text."""
    digest = hashlib.blake2b(digest_size=8)
    for value in example.values() if isinstance(example, Mapping) else [example]:
        if isinstance(value, torch.Tensor):
            # The view needs a stride of 1, which `contiguous` does not give a single element.
            flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray):
            digest.update(value.tobytes())
        elif isinstance(value, list | tuple | str | int | float):
            digest.update(repr(value).encode())
    return int.from_bytes(digest.digest()) >> 1


@dataclass
class Batch(Sequence[Any]):
    """For a data set's `__getitems__` to return when it can cut a whole batch from its tensors.

    Any collator can read it as a list of examples. The task's own takes `tensors`, and no example is ever made.
    """

    dataset: Any
    indices: list[int]
    tensors: dict[str, torch.Tensor]
    noise_keys: torch.Tensor  # each example's `content_key`

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self.indices[index]
        return [self.dataset[each] for each in chosen] if isinstance(index, slice) else self.dataset[chosen]


@dataclass
class KeyedCollator:
    """Adds `noise_keys`, one a sequence, that depend on the example alone. The trainer folds in the seed and step."""

    collate: Callable[[Any], Any]
    layout: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None

    def __call__(self, examples: Sequence[Any]) -> dict[str, Any]:
        batch = dict(self.collate(examples))
        batch |= self.layout(batch) if self.layout else {}
        keys = examples.noise_keys if isinstance(examples, Batch) else torch.tensor(list(map(content_key, examples)))
        joined = "labels" in batch and len(batch["labels"]) == 1  # a collator may lay all examples in one sequence
        return batch | {"noise_keys": keys.sum(0, keepdim=True) if joined else keys}

"""Giving each example the key that fixes its noise."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


def content_key(example: Any) -> int:
    """A 63-bit hash of an example's numbers and text."""
    digest = hashlib.blake2b(digest_size=8)
    for value in example.values() if isinstance(example, Mapping) else [example]:
        if isinstance(value, torch.Tensor):
            digest.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray):
            digest.update(value.tobytes())
        elif isinstance(value, list | tuple | str | int | float):
            digest.update(repr(value).encode())
    return int.from_bytes(digest.digest()) >> 1


@dataclass
class KeyedCollator:
    """Adds `noise_keys`, one a row, that depend on the example alone. The trainer folds in the seed and the step."""

    collate: Callable[[list[Any]], Any]

    def __call__(self, examples: list[Any]) -> dict[str, Any]:
        batch = dict(self.collate(examples))
        keys = torch.tensor([content_key(example) for example in examples])
        joined = "labels" in batch and len(batch["labels"]) == 1  # a collator may lay all examples in one row
        return batch | {"noise_keys": keys.sum(0, keepdim=True) if joined else keys}

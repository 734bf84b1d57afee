"""Splitting sequences into micro-batches that cost the same: their tokens, with each shared beginning counted once."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from datasets import Dataset

from scl_hf.lm.fast.prefixes import shared_length, sorted_order
from scl_hf.training.dealing import Balance

TOLERANCE = 0.01  # by which the fullest micro-batch may exceed the mean


def token_reader(dataset: Any) -> Callable[[list[int]], list[np.ndarray]] | None:
    """Reads the tokens of the examples with given indices. None unless they are stored."""
    if isinstance(dataset, Dataset) and "input_ids" in dataset.column_names:
        table = dataset.select_columns("input_ids").with_format("arrow")
        return lambda indices: list(table[indices]["input_ids"].to_numpy())
    if isinstance(dataset, list):
        return lambda indices: [np.asarray(dataset[index]["input_ids"], dtype=np.int64) for index in indices]
    return None


def balancer(dataset: Any) -> Balance | None:
    """Every rank must read the same tokens."""
    read = token_reader(dataset)
    return None if read is None else lambda indices, size: balance(indices, read(indices), size)


def balance(indices: list[int], sequences: Sequence[Any], size: int) -> list[tuple[int, list[int]]]:
    """Cut the sorted sequences into batches, which keeps those that begin alike together, and swap to even them."""
    tokens = [np.asarray(sequence, dtype=np.int64) for sequence in sequences]
    order = sorted_order(tokens)
    lengths, shared = np.array([len(tokens[number]) for number in order]), _shared([tokens[n] for n in order])
    batches = np.arange(len(order)).reshape(-1, size)
    while True:
        batches.sort(1)
        costs = lengths[batches].sum(1) - shared[batches[:, :-1], batches[:, 1:]].sum(1)
        if size == 1 or costs.max() <= (1 + TOLERANCE) * costs.mean() or not _swap(batches, costs, lengths, shared):
            return [(int(cost), [indices[order[n]] for n in batch]) for cost, batch in zip(costs, batches, strict=True)]


def _shared(tokens: list[np.ndarray]) -> np.ndarray:
    """[n, n]: how many first tokens two of these sorted sequences share. The diagonal is zero."""
    neighbours = np.array([shared_length(a, b) for a, b in pairwise(tokens)])
    shared = np.zeros((len(tokens), len(tokens)), dtype=np.int32)
    for first in range(len(neighbours)):
        shared[first, first + 1 :] = np.minimum.accumulate(neighbours[first:])
    return shared + shared.T


def _swap(batches: np.ndarray, costs: np.ndarray, lengths: np.ndarray, shared: np.ndarray) -> bool:
    """Make the swap that relieves the fullest batch best, if one leaves both batches below its cost."""
    fullest = costs.argmax()
    own = lengths[batches] - shared[batches[:, :, None], batches[:, None]].max(2)  # what a batch saves without each
    across = shared[batches[fullest]][:, batches]  # [the sequence that leaves, the other batch, the one that comes]
    here = costs[fullest] - own[fullest, :, None, None] + lengths[batches] - _largest_other(across, 0)
    there = costs[:, None] - own + lengths[batches[fullest], None, None] - _largest_other(across, 2)
    worse = np.maximum(here, there)
    worse[:, fullest] = costs[fullest]
    leaves, other, comes = np.unravel_index(worse.argmin(), worse.shape)
    if worse[leaves, other, comes] >= costs[fullest]:
        return False
    batches[fullest, leaves], batches[other, comes] = batches[other, comes], batches[fullest, leaves]
    return True


def _largest_other(values: np.ndarray, axis: int) -> np.ndarray:
    """For each element, the largest of the others along `axis`."""
    second, first = np.split(np.sort(values, axis).take([-2, -1], axis), 2, axis)
    return np.where(values == first, second, first)

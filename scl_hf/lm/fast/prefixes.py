"""Finding the tokens that documents share because they begin alike.

In a causal model a token's state depends only on the tokens up to it, so an instruction template or a system prompt
has the same states in every document. Running it once changes neither the loss nor its gradient.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

LEAST_SAVING = 0.03  # of the tokens; below it, copying them out again for attention costs as much


class Prefixes(NamedTuple):
    distinct: Tensor  # [distinct]: the tokens that are run, as places in the packed sequence
    source: Tensor  # [tokens]: for every token of the packed sequence, the distinct one that stands for it
    own_lengths: list[int]  # how many of each document's tokens are run: its last ones
    own_offsets: Tensor  # [documents + 1], int32: where those start
    spans: list[list[range]]  # each document's part of `source`, as runs of consecutive tokens

    def spread(self, values: Tensor) -> Tensor:
        """[1, distinct, ...] -> [1, tokens, ...]"""
        return gather(values.squeeze(0).flatten(1), self.source).view(1, -1, *values.shape[2:])


def gather(values: Tensor, index: Tensor) -> Tensor:
    """values[index] for a matrix. Unlike that of `index_select`, its gradient is deterministic on CUDA."""
    return nn.functional.embedding(index.to(values.device), values)


def shared_prefixes(tokens: Tensor, lengths: list[int]) -> Prefixes | None:
    """`tokens` are documents of these `lengths`, end to end. None if they share too little."""
    texts, starts = [part.numpy() for part in tokens.split(lengths)], [0, *accumulate(lengths)]
    places = np.arange(len(tokens))
    origin, own_lengths = places.copy(), list(lengths)
    # In sorted order, no earlier document shares more with this one than the one just before.
    for before, this in pairwise(sorted_order(texts)):
        count = shared_length(texts[before], texts[this])
        origin[starts[this] : starts[this] + count] = origin[starts[before] : starts[before] + count]
        own_lengths[this] -= count
    own = origin == places
    if own.sum() >= (1 - LEAST_SAVING) * len(tokens):
        return None
    source = (own.cumsum() - 1)[origin]
    spans = [_runs(source[start:stop]) for start, stop in pairwise(starts)]
    own_offsets = torch.tensor([0, *accumulate(own_lengths)], dtype=torch.int32, device="cpu")
    return Prefixes(torch.from_numpy(places[own]), torch.from_numpy(source), own_lengths, own_offsets, spans)


def _runs(numbers: np.ndarray) -> list[range]:
    return [range(run[0], run[-1] + 1) for run in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)]


def sorted_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """An order in which those that begin alike are neighbours."""
    return sorted(range(len(sequences)), key=lambda number: sequences[number].tobytes())


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    return int(np.append(first[: len(second)] == second[: len(first)], False).argmin())


def shared_start(sequences: Sequence[Sequence[int]]) -> list[int]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))]

"""Filling rows with whole documents."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import islice

from scl_hf.lm.data.examples import Document

# Packing a window at a time keeps memory flat, works on streams, and leaves under one row a window part-filled.
WINDOW = 1_000


def _best_fit_decreasing(documents: list[Document], capacity: int) -> list[list[Document]]:
    bins: list[list[Document]] = []
    spaces: list[tuple[int, int]] = []
    for document in sorted(documents, key=lambda document: -len(document.input_ids)):
        length = len(document.input_ids)
        tightest = bisect_left(spaces, (length, 0))
        if tightest < len(spaces):
            space, index = spaces.pop(tightest)
        else:
            space, index = capacity, len(bins)
            bins.append([])
        bins[index].append(document)
        insort(spaces, (space - length, index))
    return bins


def packed(documents: Iterable[Document], capacity: int) -> Iterator[list[Document]]:
    remaining = iter(documents)
    while window := list(islice(remaining, WINDOW)):
        yield from _best_fit_decreasing(window, capacity)

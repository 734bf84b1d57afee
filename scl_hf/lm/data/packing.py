"""Filling packs of max_length tokens with sequences."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import islice

from scl_hf.lm.data.examples import IGNORE, TokenSequence

# Packing a window at a time keeps memory flat, works on streams, and leaves under one pack a window part-filled.
WINDOW = 1_000


def _best_fit_decreasing(sequences: list[TokenSequence], capacity: int) -> list[list[TokenSequence]]:
    bins: list[list[TokenSequence]] = []
    spaces: list[tuple[int, int]] = []
    for sequence in sorted(sequences, key=lambda sequence: -len(sequence.input_ids)):
        length = len(sequence.input_ids)
        tightest = bisect_left(spaces, (length, 0))
        if tightest < len(spaces):
            space, index = spaces.pop(tightest)
        else:
            space, index = capacity, len(bins)
            bins.append([])
        bins[index].append(sequence)
        insort(spaces, (space - length, index))
    return bins


def best_fit(sequences: Iterable[TokenSequence], capacity: int) -> Iterator[list[TokenSequence]]:
    remaining = iter(sequences)
    while window := list(islice(remaining, WINDOW)):
        yield from _best_fit_decreasing(window, capacity)


def wrapped(sequences: Iterable[TokenSequence], capacity: int) -> Iterator[list[TokenSequence]]:
    """Fill each pack in order, and go on in the next with a sequence that does not fit."""
    pack: list[TokenSequence] = []
    space = capacity
    for ids, labels in sequences:
        start = 0
        while start < len(ids) - 1:
            piece = TokenSequence(ids[start : start + space], labels[start : start + space].copy())
            # A piece repeats the last token of the one before it, so that every label has a token to follow.
            piece.labels[0] = IGNORE
            start += len(piece.input_ids) - 1
            if (piece.labels != IGNORE).any():
                pack.append(piece)
                space -= len(piece.input_ids)
            if space < 2:
                yield pack
                pack, space = [], capacity
    if pack:
        yield pack


# First fit, which older TRL recipes name, packs no better than best fit.
STRATEGIES = {"bfd": best_fit, "ffd": best_fit, "bfd_split": best_fit, "wrapped": wrapped}

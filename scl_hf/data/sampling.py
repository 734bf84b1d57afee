"""Seeded choices of examples: subsets, mixtures and the held-out set."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, islice

import numpy as np

from scl_hf.data.hashing import hash_row
from scl_hf.data.rows import Part, Rows, Stream, Table
from scl_hf.data.sources import PythonSource
from scl_hf.errors import InputError

DEFAULT_SHARE = 0.05
DEFAULT_CAP = 500
STREAM_POOL = 10_000


def sample(table: Table, count: int, seed: int) -> Table:
    return table.select(np.random.default_rng(seed).permutation(len(table))[:count])


def subset(rows: Rows, count: int | None, seed: int) -> Rows:
    if count is None:
        return rows
    return replace(rows, limit=count) if isinstance(rows, Stream) else sample(rows, count, seed)


def mixed(tables: Sequence[Table], fractions: Sequence[float], seed: int) -> list[Table]:
    """The largest mixture with these shares in which no example is repeated."""
    scale = min(len(table) / fraction for table, fraction in zip(tables, fractions, strict=True) if fraction)
    return [sample(table, round(fraction * scale), seed) for table, fraction in zip(tables, fractions, strict=True)]


def mark_held_out(hashes: np.ndarray, size: float | None, seed: int) -> np.ndarray:
    """Mark the examples to hold out. Copies of an example go together, or the model would train on its test."""
    if size is None:
        wanted = min(int(DEFAULT_SHARE * len(hashes)), DEFAULT_CAP)
    else:
        wanted = int(size) if size >= 1 else max(1, round(size * len(hashes)))
    _, first, copies = np.unique(hashes, return_index=True, return_counts=True)
    # Ordered by position, not by hash, so that the choice is the same in every file format.
    order = np.random.default_rng(seed).permutation(np.argsort(first))
    fitting = order[copies[order] <= wanted]
    order = fitting if len(fitting) or size is None else order[:-1]
    taken_before = np.cumsum(copies[order]) - copies[order]
    held = np.isin(hashes, hashes[first[order[taken_before < wanted]]])
    if wanted >= len(hashes) or held.all():
        raise InputError(
            f"eval_size would hold out all {len(hashes)} examples, with their copies. Lower it, or add more."
        )
    return held


def hold_out(rows: Rows, size: float | None, seed: int) -> tuple[Rows, Table | None]:
    """Split off `size` examples, or that share. A stream gives them from its first ones."""
    if size == 0:
        return rows, None
    if isinstance(rows, Stream):
        pool = islice(rows, max(STREAM_POOL, 2 * int(size or 0)))
        hashes = np.fromiter((hash_row(row.values) for row in pool), np.uint64)
    else:
        hashes = rows.row_hashes()
    held = mark_held_out(hashes, size, seed)
    if not held.any():
        return rows, None
    if isinstance(rows, Stream):
        evaluation = Table([Part(PythonSource("the held-out examples", list(compress(rows, held))))])
        return replace(rows, held_out=frozenset(hashes[held].tolist())), evaluation
    return rows.select(np.flatnonzero(~held)), rows.select(np.flatnonzero(held))

"""A split: a table of known size, or a stream. Either may draw on sources of different shapes."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from os import PathLike
from typing import Any

import numpy as np

from scl_hf.data.hashing import hash_bytes, hash_row, hash_values
from scl_hf.data.sources import ArrowSource, PythonSource, Row, Source
from scl_hf.errors import InputError

SHUFFLE_BUFFER = 10_000


@dataclass(frozen=True)
class Part:
    """Some rows of a source (all, if `indices` is None), and some of its columns."""

    source: Source
    indices: np.ndarray | None = None
    columns: Sequence[str] | None = None

    def __iter__(self) -> Iterator[Row]:
        rows = iter(self.source) if self.indices is None else self.source.take(self.indices)
        return rows if self.columns is None else map(self._narrowed, rows)

    def _narrowed(self, row: Row) -> Row:
        values = {name: row.values[name] for name in self.columns or () if name in row.values}
        return row._replace(values=values)

    def positions(self) -> np.ndarray:
        return np.arange(self.source.count()) if self.indices is None else self.indices


@dataclass(frozen=True)
class Table:
    parts: Sequence[Part]

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(self.parts)

    def __len__(self) -> int:
        return sum(len(part.positions()) for part in self.parts)

    def head(self, count: int) -> Iterator[Row]:
        """The first rows of each source."""
        return chain.from_iterable(islice(part, count) for part in self.parts)

    def select(self, indices: np.ndarray) -> "Table":
        """The rows at these positions, in the table's own order."""
        parts, start = [], 0
        indices = np.sort(indices)
        for part in self.parts:
            positions = part.positions()
            first, last = np.searchsorted(indices, [start, start + len(positions)])
            if last > first:
                parts.append(Part(part.source, positions[indices[first:last] - start], part.columns))
            start += len(positions)
        return Table(parts)

    def row_hashes(self) -> np.ndarray:
        return np.concatenate([part.source.row_hashes[part.positions()] for part in self.parts])

    def fingerprint(self) -> str:
        return hash_values(
            [(p.source.name, p.source.fingerprint, hash_bytes([p.positions()]), p.columns) for p in self.parts]
        )


def _shuffled(rows: Iterator[Row], seed: int) -> Iterator[Row]:
    draw = random.Random(seed)
    buffer = list(islice(rows, SHUFFLE_BUFFER))
    for row in rows:
        index = draw.randrange(len(buffer))
        yield buffer[index]
        buffer[index] = row
    draw.shuffle(buffer)
    yield from buffer


@dataclass(frozen=True)
class Stream:
    """Takes a row from each strand in turn. A strand is one data set, whose files are read in order."""

    strands: Sequence[Sequence[Part]]
    held_out: frozenset[int] = frozenset()
    limit: int | None = None
    shuffle_seed: int | None = None

    def __iter__(self) -> Iterator[Row]:
        turns = zip_longest(*(chain.from_iterable(strand) for strand in self.strands))
        rows = (row for turn in turns for row in turn if row is not None)
        if self.held_out:
            rows = (row for row in rows if hash_row(row.values) not in self.held_out)
        first = islice(rows, self.limit)
        return first if self.shuffle_seed is None else _shuffled(first, self.shuffle_seed)

    def head(self, count: int) -> Iterator[Row]:
        return islice(replace(self, shuffle_seed=None), count * len(self.strands))


Rows = Table | Stream


def as_rows(data: Any, name: str = "train") -> Rows:
    """Accept a split, a `datasets` data set or stream, a list of dicts, or a torch data set of dicts."""
    from datasets import Dataset

    if isinstance(data, Table | Stream):
        return data
    label = f"the {name} data"
    if isinstance(data, Dataset) and data.format["type"] != "custom":
        return Table([Part(ArrowSource(label, data))])
    if not isinstance(data, str | PathLike | Mapping | Iterator) and not hasattr(data, "iloc"):
        if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
            return Table([Part(PythonSource(label, data))])
        if isinstance(data, Iterable):
            return Stream([[Part(PythonSource(label, data))]])
    raise InputError(
        f"The {name} data is a {type(data).__name__}. Pass one split: a datasets.Dataset or IterableDataset, "
        "a list of dicts, or a torch Dataset of dicts."
    )

"""One file, data set or list, behind one interface."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scl_hf.data.arrow_reader import BATCH_ROWS, python_rows, read_parquet, transposed
from scl_hf.data.cache import cached
from scl_hf.data.columns import Wanted
from scl_hf.data.csv_reader import find_separator, read_csv
from scl_hf.data.files import COMPRESSIONS
from scl_hf.data.hashing import hash_bytes, hash_file, hash_row, hash_values, serialized
from scl_hf.data.json_reader import read_json
from scl_hf.data.text_reader import read_text
from scl_hf.errors import InputError

TABLES = (".csv", ".tsv")
SMALL_FILE = 32_768  # bytes; reading one again is as quick as a cache, which would take a folder for each
READERS: dict[str, Callable[[str, Wanted], Iterator[tuple[int, dict[str, Any]]]]] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], lambda path, _: read_json(path)),
    **dict.fromkeys(TABLES, read_csv),
    ".parquet": lambda path, _: read_parquet(path),
    ".txt": read_text,
}


def file_format(path: str) -> str:
    name = Path(path.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix


class Row(NamedTuple):
    source: str
    number: int
    values: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.source}, row {self.number}"


@dataclass
class Source(ABC):
    name: str

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    def separator(self) -> str | None:
        """Of a table in a text file."""
        return None

    @cached_property
    def fingerprint(self) -> str:
        return hash_bytes(map(serialized, self))

    @cached_property
    def row_hashes(self) -> np.ndarray:
        def hashes() -> np.ndarray:
            return np.fromiter((hash_row(row.values) for row in self), np.uint64)

        if self.is_small():
            return hashes()
        return np.load(cached(self.fingerprint, lambda folder: np.save(folder / "rows.npy", hashes())) / "rows.npy")

    def is_small(self) -> bool:
        return False

    def count(self) -> int:
        return len(self.row_hashes)

    def take(self, indices: np.ndarray) -> Iterator[Row]:
        """The rows at these ascending positions."""
        rows = enumerate(self)
        for wanted in indices:
            yield next(row for index, row in rows if index == wanted)


@dataclass
class FileSource(Source):
    path: str
    format: str
    wanted: Wanted = ()

    def __iter__(self) -> Iterator[Row]:
        return (Row(self.name, *row) for row in READERS[self.format](self.path, self.wanted))

    def separator(self) -> str | None:
        return find_separator(self.path, self.wanted) if self.format in TABLES else None

    def is_small(self) -> bool:
        return os.path.isfile(self.path) and os.path.getsize(self.path) <= SMALL_FILE

    @cached_property
    def fingerprint(self) -> str:
        try:
            return hash_values(self.format, self.wanted, hash_file(self.path))
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror}.") from error


@dataclass
class ArrowSource(Source):
    """A `datasets.Dataset`."""

    dataset: Any

    def __iter__(self) -> Iterator[Row]:
        return self.take(np.arange(len(self.dataset)))

    @cached_property
    def fingerprint(self) -> str:
        # The data set's own fingerprint is random after a `map` that cannot be pickled, and blind to edited files.
        batches = (batch for table in self.dataset.with_format("arrow").iter(4096) for batch in table.to_batches())
        return hash_values(str(self.dataset.features), hash_bytes(batch.serialize() for batch in batches))

    def count(self) -> int:
        return len(self.dataset)

    def take(self, indices: np.ndarray) -> Iterator[Row]:
        arrow = self.dataset.with_format("arrow")
        for start in range(0, len(indices), BATCH_ROWS):
            chosen = indices[start : start + BATCH_ROWS].tolist()
            contiguous = chosen[-1] - chosen[0] < len(chosen)
            batch = arrow[chosen[0] : chosen[-1] + 1] if contiguous else arrow[chosen]
            for index, values in zip(chosen, python_rows(batch, self.dataset.features), strict=True):
                yield Row(self.name, index + 1, values)


@dataclass
class PythonSource(Source):
    """A list, a torch data set or anything else that gives dicts, as often as it is asked."""

    items: Any

    def __iter__(self) -> Iterator[Row]:
        for number, item in enumerate(self._items(), 1):
            if isinstance(item, Row):
                yield item
            elif isinstance(item, Mapping):
                yield Row(self.name, number, {str(key): value for key, value in item.items()})
            else:
                raise InputError(f"{self.name}, row {number}: a row must be a dict, not a {type(item).__name__}.")

    def _items(self) -> Iterator[Any]:
        from datasets import IterableDataset

        if isinstance(self.items, IterableDataset):
            # Plain iteration inside a DataLoader worker would see only that worker's shards.
            return (row for batch in self.items.iter(BATCH_ROWS) for row in transposed(batch, self.items.features))
        if hasattr(self.items, "__iter__"):
            return iter(self.items)
        return (self.items[index] for index in range(len(self.items)))

    def count(self) -> int:
        return len(self.items)

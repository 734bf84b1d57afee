"""Content hashes that are the same in every process."""

import json
import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import xxhash

_STREAM_ROWS = 100
# The last two are what pandas leaves of its index.
_ID_COLUMN = re.compile(r"(.*_)?(id|idx|index|uid|uuid)|__index_level_0__|unnamed: 0", re.IGNORECASE)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def serialized(value: Any) -> bytes:
    return json.dumps(value, default=_plain).encode()


def hash_bytes(chunks: Iterable[Any]) -> str:
    state = xxhash.xxh3_128()
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()


def hash_values(*values: Any) -> str:
    return hash_bytes([serialized(values)])


def hash_file(path: str) -> str:
    with open(path, "rb") as file:
        return hash_bytes(iter(lambda: file.read(1 << 20), b""))


def hash_row(values: dict[str, Any]) -> int:
    """Equal for copies of a row, even if each has its own id."""
    content = [values[key] for key in sorted(values) if not _ID_COLUMN.fullmatch(key)]
    return xxhash.xxh3_64_intdigest(serialized(content))


def digest(dataset: Any) -> str:
    """Hash a prepared data set, whose columns are lists of integers. Of a stream, hash the first rows."""
    from datasets import Dataset

    if not isinstance(dataset, Dataset):
        return hash_bytes(map(serialized, islice(dataset, _STREAM_ROWS)))
    columns = sorted(dataset.column_names)
    return hash_bytes(
        np.asarray(part, dtype=np.int64)
        for batch in dataset.with_format("arrow").iter(1024)
        for column in (batch[name].combine_chunks() for name in columns)
        for part in (column.value_lengths(), column.flatten())
    )

"""Parquet files and other Arrow data as plain Python rows."""

from collections.abc import Iterator
from typing import Any

from scl_hf.data.files import open_bytes
from scl_hf.errors import InputError

BATCH_ROWS = 256
_ARGUMENTS = ("arguments", "args", "input")  # of a call, beside its name


def _without_nulls(value: Any, feature: Any) -> Any:
    """Arrow gives every nested object the keys of all the others, with null values.

    What was stored as JSON text has only its own. Which nulls of a call's arguments are meant, only its tool can tell.
    """
    if type(feature).__name__ == "Json":
        return value
    if isinstance(value, dict):
        features = feature if isinstance(feature, dict) else {}
        kept = _ARGUMENTS if isinstance(value.get("name"), str) else ()
        items = ((key, item) for key, item in value.items() if item is not None)
        return {key: item if key in kept else _without_nulls(item, features.get(key)) for key, item in items}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item, getattr(feature, "feature", None)) for item in value]
    return value


def transposed(columns: dict[str, list[Any]], features: Any) -> Iterator[dict[str, Any]]:
    kinds = [(features or {}).get(name) for name in columns]
    for values in zip(*columns.values(), strict=True):
        yield dict(zip(columns, map(_without_nulls, values, kinds), strict=True))


def python_rows(batch: Any, features: Any) -> Iterator[dict[str, Any]]:
    columns = batch.to_pydict()
    for name, values in columns.items():
        # `datasets` stores values of mixed type as JSON text. Images and audio stay undecoded.
        if "Json(" in repr(features[name]):
            columns[name] = features.decode_column(values, name)
    return transposed(columns, features)


def read_parquet(path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow
    from datasets import Features
    from pyarrow.parquet import ParquetFile

    with open_bytes(path) as file:
        try:
            parquet = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            features = Features.from_arrow_schema(parquet.schema_arrow)
            batches = parquet.iter_batches(BATCH_ROWS, use_threads=False)
            yield from enumerate((row for batch in batches for row in python_rows(batch, features)), 1)
        except (pyarrow.ArrowException, ValueError) as error:
            raise InputError(f"{path} cannot be read as Parquet: {error}") from error

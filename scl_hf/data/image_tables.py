"""Tables with images in them: Parquet files, hub data sets, or text files of paths."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from scl_hf.data.cache import cached
from scl_hf.data.columns import find_column, value_in
from scl_hf.data.images import folder_images
from scl_hf.data.record import without_outputs
from scl_hf.data.sources import READERS, Row, Source, file_format
from scl_hf.errors import InputError

IMAGE_COLUMNS = ("image", "img", "pixel_values", "photo", "file_name")


def is_image_folder(name: str) -> bool:
    """Whether `name` has images in files, and no table that says what they are."""
    folder = Path(name).expanduser()
    if not folder.is_dir() or any(any(folder.rglob(pattern)) for pattern in ("*.parquet", "*.arrow")):
        return False
    for path in without_outputs(folder, folder.iterdir()):
        with suppress(InputError, StopIteration, KeyError):  # a file that is no table of images
            rows = READERS[file_format(path.name)](str(path), [[column] for column in IMAGE_COLUMNS])
            find_column(next(rows)[1], IMAGE_COLUMNS, name)
            return False
    return any(folder_images(folder))


def image_cell(row: Row, names: Sequence[str]) -> dict[str, Any]:
    """A row's image as {"bytes", "path"}. A path in a table's file counts from that file's folder."""
    value = row.values[column := find_column(row.values, names, row.place)]
    cell = value if isinstance(value, Mapping) else {"bytes" if isinstance(value, bytes) else "path": value}
    content, path = cell.get("bytes"), cell.get("path")
    if isinstance(content, bytes) and content:
        return {"bytes": content, "path": None}
    if not isinstance(path, str) or not path.strip():
        raise InputError(
            f"{row.place}: {column} must hold an image's bytes or its path. Fill it in, or remove the row."
        )
    folder = Path(row.source).parent if os.path.isfile(row.source) else Path()
    return {"bytes": None, "path": os.path.abspath(folder / os.path.expanduser(path.strip()))}


def stored_rows(
    sources: Sequence[Source], images: Mapping[str, Sequence[str]], texts: Mapping[str, Sequence[str]]
) -> Any:
    """A `datasets.Dataset` on disk, with each row's "place". Keys are its columns, and values the names to look for.

    Images stay undecoded, and a text that a row lacks is None.
    """
    import pyarrow
    from datasets import Dataset

    cell = pyarrow.struct({"bytes": pyarrow.large_binary(), "path": pyarrow.string()})
    schema = pyarrow.schema(dict.fromkeys(["place", *texts], pyarrow.string()) | dict.fromkeys(images, cell))

    def convert(row: Row) -> dict[str, Any]:
        cells = {key: value_in(row.values, names, row.place) for key, names in texts.items()}
        found = {key: str(value) for key, value in cells.items() if value is not None}
        return {"place": row.place, **found, **{key: image_cell(row, names) for key, names in images.items()}}

    def build(folder: Path) -> None:
        rows = (convert(row) for source in sources for row in source)
        with pyarrow.ipc.new_stream(str(folder / "images.arrow"), schema) as writer:
            while batch := list(islice(rows, 64)):
                writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, schema))

    key = [[(source.name, source.fingerprint) for source in sources], images, texts, os.getcwd()]
    rows = Dataset.from_file(str(cached(key, build) / "images.arrow"))
    if not len(rows):
        raise InputError(f"{sources[0].name} has no rows. Add some, or leave it out.")
    return rows

"""The files that are written for a user's inputs."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from scl_hf.errors import InputError


def output_paths(inputs: Sequence[str | Path], folder: Path, endings: Sequence[str]) -> list[list[Path]]:
    """Each input's path in `folder` with each ending. Whole names and subfolders are kept, so all paths differ."""
    sources = [Path(os.path.abspath(path)) for path in inputs]
    root = os.path.commonpath([source.parent for source in sources])
    paths = [[folder / f"{source.relative_to(root)}{ending}" for ending in endings] for source in sources]
    taken = {source.resolve() for source in sources}
    for path in (path for group in paths for path in group):
        if path.resolve() in taken:
            raise InputError(f"A prediction would be written over the input {path}. Choose another --output_dir.")
        path.parent.mkdir(parents=True, exist_ok=True)
    return paths


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def cell(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-](?![\d.]+$)", value) else value

    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows(map(cell, row) for row in [header, *rows])

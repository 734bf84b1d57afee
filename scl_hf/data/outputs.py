"""The files that are written for a user's inputs."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from scl_hf.errors import InputError


def output_paths(inputs: Sequence[str | Path], folder: Path, endings: Sequence[str]) -> list[list[Path]]:
    """For each input, a path in `folder` for each ending. Subfolders are kept, so no two paths are equal."""
    sources = [Path(os.path.abspath(path)) for path in inputs]
    root = os.path.commonpath([source.parent for source in sources])
    names = [source.relative_to(root) for source in sources]
    if len({str(name.with_suffix("")).casefold() for name in names}) == len(set(names)):
        names = [name.with_suffix("") for name in names]
    paths = [[folder / f"{name}{ending}" for ending in endings] for name in names]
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

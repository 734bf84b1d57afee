"""Edge lists as programs and spreadsheets write them: two node names a row, then anything."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from scl_hf.errors import InputError
from scl_hf.mis.graph import Graph

logger = logging.getLogger(__name__)

_DELIMITERS = "\t;,| "
_SAMPLE_ROWS = 40
_MOST_UNNAMED_COLUMNS = 4  # two nodes, a weight and a time
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_COLUMN_NAMES = [
    ("source", "target"),
    ("src", "dst"),
    ("from", "to"),
    ("fromnodeid", "tonodeid"),
    ("node1", "node2"),
    ("nodea", "nodeb"),
    ("id1", "id2"),
]

Row = tuple[int, list[str]]


def read_edge_list(lines: list[str], path: str) -> Graph:
    rows = _rows(lines, path)
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{path} has no edges. Write two node names a line.")
    skipped, columns = _header(sample, path)
    header = sample[skipped - 1][1] if skipped else None
    position: dict[str, int] = {}
    ends = []
    for number, cells in chain(sample[skipped:], rows):
        if cells == header:
            continue
        if not all(column < len(cells) and cells[column] for column in columns):
            raise InputError(
                f"{path}, line {number}: an edge needs two nodes, but this has {' '.join(cells)!r:.60}. Begin a "
                "comment with #, write a lone node as a loop (`a a`), or name the file's format with --format."
            )
        if header is None and len(cells) > _MOST_UNNAMED_COLUMNS:
            raise InputError(
                f"{path}, line {number}: {len(cells)} columns are too many for an edge. Head the two that hold "
                "nodes `source` and `target`, or name the file's format with --format."
            )
        ends += [position.setdefault(cells[column], len(position)) for column in columns]
    if not position:
        raise InputError(f"{path} has a header and no edges.")
    _refuse_two_spellings(list(position), path)
    return Graph.from_edges(list(position), np.array(ends).reshape(-1, 2))


def _rows(lines: list[str], path: str) -> Iterator[Row]:
    """The cells of each row that is not empty, a comment or a spreadsheet's `sep=` line."""
    texts = [
        (number, line.partition(" {")[0])  # networkx ends a row with a dictionary
        for number, line in enumerate(lines, 1)
        if line.strip(_DELIMITERS + '"') and not line.lstrip().startswith(("#", "%", "sep="))
    ]
    sample = [re.sub('"[^"]*"', "_", text).strip() for _, text in texts[:_SAMPLE_ROWS]]
    delimiter = next((mark for mark in _DELIMITERS if 2 * sum(mark in text for text in sample) > len(sample)), " ")
    for number, text in texts:
        spaced = delimiter == " " or (delimiter == "\t" and "\t" not in text)
        try:
            words = " ".join(text.split()) if spaced else text
            (row,) = csv.reader([words], delimiter=" " if spaced else delimiter, skipinitialspace=True)
        except csv.Error as error:
            raise InputError(f"{path}, line {number}: {error}. Write two node names a line.") from None
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if spaced and cells[1:] and _NUMBER.fullmatch(cells[0]) is None and not all(map(_NUMBER.fullmatch, cells[2:])):
            cells = cells if _named_columns(cells) else [text.strip()]  # a sentence, or names with spaces
        if cells:
            yield number, cells


def _named_columns(cells: list[str]) -> tuple[int, int] | None:
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    return next(((names.index(u), names.index(v)) for u, v in _COLUMN_NAMES if u in names and v in names), None)


def _header(sample: list[Row], path: str) -> tuple[int, tuple[int, int]]:
    """How many rows come before the edges, and which columns hold the nodes."""
    for index, (_, cells) in enumerate(sample):
        if columns := _named_columns(cells):
            return index + 1, columns
    numeric = [len(cells) > 1 and all(map(_NUMBER.fullmatch, cells[:2])) for _, cells in sample]
    first = numeric.index(True) if any(numeric) else 0
    if not all(numeric[first:]) or any(_NUMBER.fullmatch(cell) for _, cells in sample[:first] for cell in cells[:2]):
        return 0, (0, 1)
    if first:
        logger.warning("%s: the words above line %d are taken for a heading, not for nodes.", path, sample[first][0])
    return first, (0, 1)


def _refuse_two_spellings(names: list[str], path: str) -> None:
    """A table's column of floats makes 7.0 of 7."""
    known = set(names)
    for name in names:
        if (whole := re.fullmatch(r"(\d+)[.,]0+", name)) and whole[1] in known:
            raise InputError(f"{path} has both {whole[1]} and {name} as nodes. Spell each node in one way.")

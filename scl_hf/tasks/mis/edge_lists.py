"""Edge lists as programs and spreadsheets write them: two node names a row, then anything."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from scl_hf.errors import InputError
from scl_hf.tasks.mis.graph import Graph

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
    ("sourceid", "targetid"),
    ("fromid", "toid"),
]
_NAME_THEM = "Head the two columns that hold nodes `source` and `target`"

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
        if header is None and len(cells) > 2 and not _weighted_edge(cells):
            raise InputError(
                f"{path}, line {number}: {' '.join(cells)!r:.60} is more than two nodes and a weight. {_NAME_THEM}, "
                "or name the file's format with --format."
            )
        ends += [position.setdefault(cells[column], len(position)) for column in columns]
    if not position:
        raise InputError(f"{path} has a header and no edges.")
    if header is None and len(sample) > 2:
        _refuse_doubtful_start(sample, ends, path)
    _refuse_two_spellings(list(position), path)
    return Graph.from_edges(list(position), np.array(ends).reshape(-1, 2))


def _rows(lines: list[str], path: str) -> Iterator[Row]:
    """The cells of each row that is not empty, a comment or a spreadsheet's `sep=` line."""
    texts = [
        (number, re.sub(r"^\s*\((.*)\),?\s*$", r"\1", line.partition(" {")[0]))  # as Python and networkx print them
        for number, line in enumerate(lines, 1)
        if line.strip(_DELIMITERS + '"') and not line.lstrip().startswith(("# ", "%", "sep="))
    ]
    uncommented = (text for _, text in texts if not text.lstrip().startswith("#"))
    sample, headed = [re.sub('"[^"]*"', "_", text).strip() for text in islice(uncommented, _SAMPLE_ROWS)], False
    delimiter = next((mark for mark in _DELIMITERS if 2 * sum(mark in text for text in sample) > len(sample)), " ")
    for number, text in texts:
        if text.lstrip().startswith("#") and not (headed and delimiter in text):  # below a header, #tag is a name
            continue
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
            headed = headed or bool(_named_columns(cells))
            yield number, cells


def _weighted_edge(cells: list[str]) -> bool:
    first, second, *rest = (bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return len(cells) <= _MOST_UNNAMED_COLUMNS and all(rest) and (second or not first)  # not `1 -> 2`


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
    if first and len(sample[first - 1][1]) == len(sample[first][1]) > 2:
        names = [cell.lower() for cell in sample[first - 1][1]]
        if "u" in names and "v" in names:
            return first, (names.index("u"), names.index("v"))
        raise InputError(f"{path}, line {sample[first - 1][0]}: these names do not tell the columns. {_NAME_THEM}.")
    if first:
        logger.warning("%s: the words above line %d are taken for a heading, not for nodes.", path, sample[first][0])
    return first, (0, 1)


def _refuse_doubtful_start(sample: list[Row], ends: list[int], path: str) -> None:
    (number, first), *rest = sample
    counts = len(first) == 2 and all(len(cells) > 2 for _, cells in rest)
    heading = not any(map(_NUMBER.fullmatch, first)) and min(ends[2:]) > max(ends[:2])  # names that never return
    if counts or heading:
        raise InputError(
            f"{path}, line {number}: {' '.join(first)!r:.60} may be a heading or an edge. "
            f"{_NAME_THEM}, in its place or above it."
        )


def _refuse_two_spellings(names: list[str], path: str) -> None:
    """A table's column of floats makes 7.0 of 7."""
    known = set(names)
    for name in names:
        if (whole := re.fullmatch(r"(\d+)[.,]0+", name)) and whole[1] in known:
            raise InputError(f"{path} has both {whole[1]} and {name} as nodes. Spell each node in one way.")

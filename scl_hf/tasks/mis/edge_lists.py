"""Edge lists: a table whose header names the two columns of nodes, or else two nodes and a weight a line."""

import csv
import re

import numpy as np

from scl_hf.data.columns import match_column
from scl_hf.data.csv_reader import HEADER_LINES, Header, find_header, parse_table
from scl_hf.data.spelling import MISSING, check_spellings, clean_name
from scl_hf.errors import InputError
from scl_hf.tasks.mis.graph import Graph

_SEPARATORS = "\t;,| "
_COLUMNS = [
    *(("source", "target"), ("src", "dst"), ("from", "to"), ("u", "v"), ("node1", "node2"), ("node_a", "node_b")),
    *(("id1", "id2"), ("source_id", "target_id"), ("from_id", "to_id"), ("from_node_id", "to_node_id")),
]
_NUMBER = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_NAME_THEM = "Head the two columns that hold nodes `source` and `target`"

Row = tuple[int, list[str]]


def read_edge_list(lines: list[str], path: str) -> Graph:
    # Python prints an edge in brackets, and networkx its attributes after it.
    lines = [re.sub(r"^\(([^()]*)\),?$|^[#%](\s.*)?$", r"\1", line.partition(" {")[0].strip(" ")) for line in lines]
    header = find_header([re.sub("^[#%].*", "", line) for line in lines[:HEADER_LINES]], _COLUMNS, _SEPARATORS)
    position: dict[str, int] = {}
    rows = _below_header(lines, header, path) if header.found == 1 else _without_header(lines, path)
    ends = [position.setdefault(node, len(position)) for _, cells in rows for node in cells[:2]]
    if not position:
        raise InputError(f"{path} has no edges. Write two node names a line.")
    check_spellings(position, f"{path}: the nodes")
    words = [name for name in position if not _NUMBER.fullmatch(name)]
    if words and len(words) < len(position) and any(map(MISSING.fullmatch, words)):
        number, gap = next((number, name) for number, cells in rows for name in cells[:2] if MISSING.fullmatch(name))
        raise InputError(f"{path}, line {number}: among numbers, {gap!r} is a missing value. Fill it in, or rename it.")
    return Graph.from_edges(list(position), np.array(ends).reshape(-1, 2))


def _below_header(lines: list[str], header: Header, path: str) -> list[Row]:
    names = _cells(lines[header.number - 1], header.separator)
    pairs = ([match_column(names, [name], path) or "" for name in pair] for pair in _COLUMNS)
    columns, rows = next(filter(all, pairs)), []
    table = (f"{line}\n" if number >= header.number else "\n" for number, line in enumerate(lines, 1))
    for number, row in parse_table(table, path, _COLUMNS, header.separator):
        rows.append((number, [clean_name(row[column]) for column in columns]))
        if not all(rows[-1][1]):
            raise InputError(f"{path}, line {number}: an edge needs two nodes. Write a lone node as a loop, `a a`.")
    above = (_cells(line, header.separator) for line in lines[: header.number - 1])
    if twice := set(columns) & {name for cells in (*above, *(cells for _, cells in rows)) for name in cells}:
        raise InputError(
            f"{path}, line {header.number} may be a header or an edge, since {min(twice)!r} is a node too. "
            "Begin the file with a header whose names are no nodes, such as `source_id` and `target_id`."
        )
    return rows


def _without_header(lines: list[str], path: str) -> list[Row]:
    sample = [line for line in lines[: 10 * HEADER_LINES] if line[:1] not in "#%"] or lines[-HEADER_LINES:]
    separator = max(_SEPARATORS, key=lambda mark: sum(_is_edge(_cells(line, mark)) for line in sample))
    rows = [(number, cells) for number, line in enumerate(lines, 1) if (cells := _cells(line, separator))]
    marked = [(number, cells) for number, cells in rows if lines[number - 1][0] in "#%" and _is_edge(cells)]
    rows = [(number, cells) for number, cells in rows if lines[number - 1][0] not in "#%"]
    numbered = all(_NUMBER.fullmatch(cell) for _, cells in rows[1:] for cell in cells[:2])
    if numbered and rows[1:] and len(rows[0][1]) <= 2 and not any(map(_NUMBER.fullmatch, rows[0][1])):
        del rows[0]  # words above nothing but numbers
    for number, cells in rows:
        if not _is_edge(cells):
            raise InputError(
                f"{path}, line {number}: an edge needs two nodes and perhaps a weight, but this is "
                f"{lines[number - 1]!r:.60}. {_NAME_THEM}, begin a comment with #, or name the format with --format."
            )
    if marked and not (numbered and rows and _NUMBER.fullmatch(rows[0][1][0])):
        raise InputError(f"{path}, line {marked[0][0]} may be a comment or an edge. {_NAME_THEM}.")
    if rows[1:] and _may_be_heading(rows[0][1], [cells for _, cells in rows[1:]]):
        raise InputError(
            f"{path}, line {rows[0][0]}: {lines[rows[0][0] - 1]!r:.60} may be a heading, counts or an edge. "
            f"{_NAME_THEM}: above this line if it is an edge, else in its place."
        )
    return rows


def _cells(line: str, separator: str) -> list[str]:
    text = " ".join(line.split()) if separator == " " else line.rstrip(separator)
    try:
        return [clean_name(cell) for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return [line]


def _is_edge(cells: list[str]) -> bool:
    """Two nodes, then perhaps a weight and a time. `1 2` is no node's name, and neither is `->`."""
    nodes = [name for name in cells[:2] if name.isalnum() or not re.fullmatch(r"[-=<>]*|[\d.]+[\s;|][\d\s.;|]*", name)]
    return len(nodes) == 2 and len(cells) <= 4 and all(map(_NUMBER.fullmatch, cells[2:]))


def _may_be_heading(first: list[str], edges: list[list[str]]) -> bool:
    nodes = {name for cells in edges for name in cells[:2]}
    if first[0].isdecimal() and first[1].isdecimal():
        counts = {len(edges), len(edges) / 2}  # each edge once, or in both directions
        u, v = float(first[0]), float(first[1])
        if (u >= len(nodes) and v in counts) or (v >= len(nodes) > 2 and u in counts - {1}):
            return True
    # pandas heads unnamed columns with their numbers.
    unlike_nodes = (first[:2] == ["0", "1"] and "2" not in nodes) or not any(map(_NUMBER.fullmatch, first))
    return len(edges) > 1 and (
        (unlike_nodes and nodes.isdisjoint(first[:2])) or all(len(cells) != len(first) for cells in edges)
    )

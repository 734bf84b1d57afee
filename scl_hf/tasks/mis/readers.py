"""Graph files: DIMACS, METIS, Matrix Market and edge lists. Weights and directions are ignored."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from scl_hf.data.files import COMPRESSIONS, checked, open_text
from scl_hf.errors import InputError
from scl_hf.tasks.mis.edge_lists import read_edge_list
from scl_hf.tasks.mis.graph import MAX_NODES, Graph

MAX_LONE_NODES = 100_000
_SUFFIXES = {
    **dict.fromkeys([".clq", ".col", ".dimacs", ".gph", ".mis"], "dimacs"),
    **dict.fromkeys([".graph", ".metis"], "metis"),
    ".mtx": "matrixmarket",
}
_PROBLEM = re.compile(r"\s*p\s+[a-z]+\s+\d+\s+\d+\s*", re.IGNORECASE)
_BANNER = re.compile(r"\s*%+matrixmarket\s+matrix\s+(\w+)", re.IGNORECASE)


def read_graph(path: str | Path, format: str | None = None) -> Graph:
    """Read a graph. Unless `format` is given, the file's header tells it, or else its suffix."""
    if format is not None and format not in READERS:
        raise InputError(f"There is no graph format {format!r}. Use {', '.join(READERS)}.")
    with open_text(str(path)) as file:
        lines = checked(file.read(), str(path), 1).split("\n")
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} is empty.")
    return READERS[format or _format_of(Path(path), lines)](lines, str(path))


def _format_of(path: Path, lines: list[str]) -> str:
    suffix = Path(path.stem if path.suffix in COMPRESSIONS else path.name).suffix.lower()
    _, first = next(_rows(lines, "%#c"), (0, [""]))
    if first[0].lower() == "p" and _PROBLEM.fullmatch(" ".join(first)):
        return "dimacs"
    # Some edge lists keep the banner, with the size line made a comment.
    if any(map(_BANNER.match, lines[:20])) and len(first) == 3 and first[0] == first[1]:
        return "matrixmarket"
    return _SUFFIXES.get(suffix, "edgelist")


def _rows(lines: list[str], comments: str, start: int = 0) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines[start:], start + 1):
        if (words := line.split()) and words[0][0].lower() not in comments:
            yield number, words


def _integers(words: list[str], path: str, number: int) -> list[int]:
    try:
        return list(map(int, words))
    except ValueError:
        raise InputError(
            f"{path}, line {number}: {' '.join(words)!r:.60} must be whole numbers. "
            "Correct it, or name the file's format with --format."
        ) from None


def _node_count(count: int, lines: list[str], path: str, number: int) -> int:
    if not 1 <= count <= MAX_NODES:
        raise InputError(f"{path}, line {number}: a graph must have from 1 to {MAX_NODES:,} nodes, not {count:,}.")
    if count > 2 * len(lines) + MAX_LONE_NODES:  # else a header alone could ask for gigabytes
        raise InputError(
            f"{path}, line {number}: the header announces {count:,} nodes, of which more than {MAX_LONE_NODES:,} "
            "have no edge. Correct it, or write the edges alone as an edge list."
        )
    return count


def _nodes(words: list[str], count: int, path: str, number: int) -> list[int]:
    nodes = _integers(words, path, number)
    for node in nodes:
        if not 1 <= node <= count:
            raise InputError(f"{path}, line {number}: node {node} is outside the header's 1 to {count}. Correct one.")
    return nodes


def _edge(words: list[str], count: int, path: str, number: int) -> list[int]:
    if len(words) < 2:
        raise InputError(f"{path}, line {number}: an edge needs two nodes. Is the file cut short?")
    return _nodes(words[:2], count, path, number)


def _numbered(count: int, ends: list[int]) -> Graph:
    return Graph.from_edges(range(1, count + 1), np.array(ends, dtype=np.int64).reshape(-1, 2) - 1)


def _miscounted(path: str, declared: int, found: int) -> InputError:
    return InputError(
        f"{path}: the header announces {declared:,} edges, and the file has {found:,}. "
        "Get the whole file, or correct the header."
    )


def _read_dimacs(lines: list[str], path: str) -> Graph:
    start = next((number for number, line in enumerate(lines, 1) if _PROBLEM.fullmatch(line)), None)
    if start is None:
        raise InputError(f"{path} has no line `p edge NODES EDGES`. Add it, or name the file's format with --format.")
    count, declared = map(int, lines[start - 1].split()[2:])
    count, ends = _node_count(count, lines, path, start), []
    for number, words in _rows(lines, "cn%#", start):  # n gives a node's weight
        ends += _edge(words[words[0].lower() in ("e", "a") :], count, path, number)
    graph = _numbered(count, ends)
    if declared not in (len(ends) // 2, len(graph.neighbours) // 2, len(graph.neighbours)):  # all three are in use
        raise _miscounted(path, declared, len(ends) // 2)
    return graph


def _read_matrix_market(lines: list[str], path: str) -> Graph:
    if any((banner := _BANNER.match(line)) and banner[1].lower() != "coordinate" for line in lines[:20]):
        raise InputError(f"{path} holds a dense array. Save it as a sparse matrix, in the coordinate layout.")
    rows = _rows(lines, "%#")
    number, words = next(rows, (1, []))
    size = _integers(words, path, number)
    if len(size) != 3 or size[0] != size[1]:
        raise InputError(
            f"{path}, line {number}: the size line of a square matrix, `NODES NODES EDGES`, must come first. "
            "For a file without one, pass --format edgelist."
        )
    count = _node_count(size[0], lines, path, number)
    ends = [node for number, words in rows for node in _edge(words, count, path, number)]
    if len(ends) != 2 * size[2]:
        raise _miscounted(path, size[2], len(ends) // 2)
    return _numbered(count, ends)


def _read_metis(lines: list[str], path: str) -> Graph:
    start, words = next(_rows(lines, "%#"), (1, []))
    header = _integers(words, path, start)
    if not 2 <= len(header) <= 4 or not re.fullmatch("[01]{0,3}", "".join(words[2:3])):
        raise InputError(f"{path}, line {start}: METIS begins with `NODES EDGES [FMT [NCON]]`. Or pass --format.")
    count = _node_count(header[0], lines, path, start)
    sizes, node_weights, edge_weights = map(int, "".join(words[2:3]).zfill(3))
    skipped = sizes + node_weights * (header[3] if len(header) == 4 else 1)

    lists = [(n, line) for n, line in enumerate(lines[start:], start + 1) if not line.lstrip().startswith(("%", "#"))]
    filled = [(number, line) for number, line in lists if line.strip()]
    ends: list[int] = []
    # An empty line is a node without neighbours, unless every node has another line.
    for node, (number, line) in enumerate(filled if len(filled) == count else lists, 1):
        if node > count and line.strip():
            raise InputError(
                f"{path}, line {number}: the header announces {count:,} nodes, and this is one more. In METIS an "
                "empty line is a node too. Remove stray lines, or name the file's format with --format."
            )
        for neighbour in _nodes(line.split()[skipped :: 1 + edge_weights], count, path, number):
            ends += (node, neighbour)
    graph = _numbered(count, ends)
    if len(ends) // 2 < len(graph.neighbours):
        raise InputError(
            f"{path}: some edges stand in the line of only one of their nodes. In METIS line i lists all neighbours "
            "of node i. Look for missing or stray lines, or name the file's format with --format."
        )
    if header[1] not in (len(ends) // 4, len(graph.neighbours) // 2):
        raise _miscounted(path, header[1], len(graph.neighbours) // 2)
    return graph


READERS: dict[str, Callable[[list[str], str], Graph]] = {
    "dimacs": _read_dimacs,
    "metis": _read_metis,
    "matrixmarket": _read_matrix_market,
    "edgelist": read_edge_list,
}

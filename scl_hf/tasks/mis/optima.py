"""A table of graph files with known optima."""

from itertools import islice
from pathlib import Path

import numpy as np

from scl_hf.data.csv_reader import read_csv
from scl_hf.errors import InputError
from scl_hf.tasks.mis.batch import Example, as_example
from scl_hf.tasks.mis.readers import read_graph


def read_optima(path: str, limit: int | None = None) -> list[Example]:
    """Its columns: `file`, from the table's folder, `optimum`, and perhaps `format` and `problem` (mis or clique)."""
    examples: list[Example] = []
    for number, row in islice(read_csv(path), limit):
        cells = {name.lower(): cell.strip() for name, cell in row.items()}
        optimum, problem = cells.get("optimum", "").removesuffix(".0"), cells.get("problem", "").lower() or "mis"
        if not (cells.get("file") and optimum.isdecimal() and int(optimum) and problem in ("mis", "clique")):
            raise InputError(
                f"{path}, row {number}: give a file, an optimum of 1 or more and, if there is a problem, mis or clique."
            )
        try:
            graph = read_graph(Path(path).parent / cells["file"], cells.get("format", "").lower() or None)
            example = as_example(graph.complement() if problem == "clique" else graph)
        except InputError as error:
            raise InputError(f"{path}, row {number}: {error}") from None
        examples.append({**example, "optimum": np.array(int(optimum)), "place": np.array(f"{path}, row {number}")})
    if not examples:
        raise InputError(f"{path} lists no graphs. Give the columns file and optimum.")
    return examples

"""A table of graph files with known optima."""

from itertools import islice
from pathlib import Path

import numpy as np

from scl_hf.data.columns import find_column, fold_name, value_in
from scl_hf.data.csv_reader import read_csv
from scl_hf.data.spelling import plain_integer
from scl_hf.errors import InputError
from scl_hf.tasks.mis.batch import Example, as_example
from scl_hf.tasks.mis.readers import read_graph


def read_optima(path: str, limit: int | None = None) -> list[Example]:
    """Its columns: `file`, from the table's folder, `optimum`, and perhaps `format` and `problem` (mis or clique)."""
    examples: list[Example] = []
    for number, row in islice(read_csv(path, [("file", "optimum")]), limit):
        place = f"{path}, row {number}"
        file, optimum = (row[find_column(row, [name], place)].strip() for name in ("file", "optimum"))
        form, problem = (fold_name(value_in(row, [name], place) or "") for name in ("format", "problem"))
        optimum = plain_integer(optimum)
        if not (file and optimum.isdecimal() and int(optimum) and problem in ("", "mis", "clique")):
            raise InputError(f"{place}: give a file, a whole optimum from 1 and, as the problem, mis or clique.")
        try:
            graph = read_graph(Path(path).parent / file, form or None)
            if int(optimum) > len(graph):
                raise InputError(f"the optimum is {optimum}, but {file} has {len(graph):,} nodes. Correct it.")
            example = as_example(graph.complement() if problem == "clique" else graph)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        examples.append({**example, "optimum": np.array(int(optimum)), "place": np.array(place)})
    if not examples:
        raise InputError(f"{path} lists no graphs. Give the columns file and optimum.")
    return examples

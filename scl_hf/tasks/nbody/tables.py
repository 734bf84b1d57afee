"""Particles in a user's table: a row for each, and a column that says which system it belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scl_hf.data.outputs import write_csv
from scl_hf.data.sources import Row
from scl_hf.errors import InputError
from scl_hf.tasks.nbody.systems import MAX_PARTICLES, Systems

INPUTS = ("x", "y", "z", "vx", "vy", "vz", "charge")
TARGETS = ("target_x", "target_y", "target_z")
LARGEST = 1e30


class Table(NamedTuple):
    systems: Systems
    names: list[str]  # of each row's system, in the file's order
    order: np.ndarray  # the row of each particle of `systems`


@cache
def _plain(column: str) -> str:
    return re.sub(r"[\W_]", "", column.lower())


_KNOWN = set(map(_plain, INPUTS + TARGETS))


def read_particles(rows: Iterable[Row], *, targets: bool | None) -> Table:
    """Without a `system` column, a file is one system. With `targets=None`, they are read if the first row has them."""
    members, names, numbers = defaultdict[tuple[str, str], list[int]](list), list[str](), []
    marks, others = dict[str, str](), defaultdict[tuple[str, str], list[str]](list)
    for row in rows:
        cells = {_plain(column): value for column, value in row.values.items()}
        if targets is None:
            targets = all(cells.get(_plain(column)) not in (None, "") for column in TARGETS)
        numbers.append([_number(cells, column, row, marks) for column in INPUTS + TARGETS * targets])
        name = cells.get("system", cells.get("systemid", Path(row.source).stem))
        if not cells.keys() & {"system", "systemid"}:
            for column in cells.keys() - _KNOWN:
                others[row.source, column].append(str(cells[column]))
        if name is None or not (name := str(name).strip()):
            raise InputError(f"{row.place}: system is empty. Name the system in every row.")
        group = members[row.source, name]
        if len(group) == MAX_PARTICLES:
            raise InputError(
                f"{row.place}: a system may have at most {MAX_PARTICLES:,} particles. "
                "If these are several systems, tell them apart in a column named system."
            )
        group.append(len(names))
        names.append(name)
    if not numbers:
        raise InputError(f"There are no particles. Write a row for each, under the columns {', '.join(INPUTS)}.")
    for (source, column), values in others.items():
        if 1 < len(set(values)) < len(values):
            raise InputError(
                f"{source}: the column {column} may tell systems apart. Name it system, or add one that is."
            )
    table = np.array(numbers)
    return Table(Systems.of([table[group] for group in members.values()]), names, np.concatenate([*members.values()]))


def _number(cells: dict[str, Any], column: str, row: Row, marks: dict[str, str]) -> float:
    """`marks` remembers each file's decimal mark: beside 0.5, 1,234 may be a thousand."""
    if _plain(column) not in cells:
        raise InputError(f"{row.place}: there is no column {column}, only {', '.join(row.values):.200}. Add it.")
    value = cells[_plain(column)]
    if isinstance(value, str) and (mark := re.search("[.,]", value)):
        if marks.setdefault(row.source, mark[0]) != mark[0]:
            raise InputError(f"{row.place}: {column} is {value!r:.40}, but other numbers have another decimal mark.")
        value = value.replace(",", ".")
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = np.nan
    if not abs(number) < LARGEST:
        raise InputError(f"{row.place}: {column} is {value!r:.40}, but must be a number below {LARGEST:g} in size.")
    return number


def write_positions(path: Path, table: Table, positions: np.ndarray) -> None:
    """A row for each of the table's, in its order. `positions` are in the order of `table.systems`."""
    rows = zip(table.names, *positions[np.argsort(table.order)].T, strict=True)
    write_csv(path, ["system", "x", "y", "z"], rows)

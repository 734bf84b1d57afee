"""Particles in a user's table: a row for each, and a column that says which system it belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scl_hf.data.columns import find_column, match_column, value_in
from scl_hf.data.locations import Location, Splits, find_splits
from scl_hf.data.numbers import read_numbers
from scl_hf.data.outputs import write_csv
from scl_hf.data.sources import Row, Source
from scl_hf.data.spelling import check_spellings, clean_name
from scl_hf.errors import InputError
from scl_hf.tasks.nbody.systems import MAX_PARTICLES, Systems

INPUTS = ("x", "y", "z", "vx", "vy", "vz", "charge")
TARGETS = ("target_x", "target_y", "target_z")
SYSTEM = ("system", "system_id")
_SUMMARY = re.compile(r"\b((sub)?totals?|sum|mean|average)\b", re.IGNORECASE)


class Table(NamedTuple):
    systems: Systems
    names: list[str]  # of each row's system, in the file's order
    order: np.ndarray  # the row of each particle of `systems`


def particle_splits(name: str, config: str | None = None) -> Splits:
    return find_splits(Location(path=name, name=config), False, [INPUTS])


def read_particles(sources: Iterable[Source], *, targets: bool | None) -> Table:
    """Without a `system` column, a file is one system. With `targets=None`, they are read if the first row has them."""
    names, tables, groups = list[str](), list[np.ndarray](), list[list[int]]()
    for source in sources:
        if not (rows := list(source)):
            raise InputError(f"{source.name} has no particles. Write a row for each, under {', '.join(INPUTS)}.")
        if targets is None:
            targets = all(value_in(rows[0].values, [name], rows[0].place) not in (None, "") for name in TARGETS)
        columns = INPUTS + TARGETS * targets
        named = any(match_column(row.values, SYSTEM, row.place) for row in rows)
        tables.append(read_numbers(rows, columns, semicolons=source.separator() == ";"))
        members = defaultdict[str, list[int]](list)
        for index, row in enumerate(rows):
            name = _system(row) if named else Path(source.name).stem
            members[name].append(index)
            if len(members[name]) > MAX_PARTICLES:
                raise InputError(
                    f"{row.place}: a system may have at most {MAX_PARTICLES:,} particles. "
                    "If these are several systems, tell them apart in a column named system."
                )
        check_spellings(members, f"{source.name}: the systems", cased_letters=False)
        for group in members.values():
            if len(group) == 1 or not named:
                _refuse_summary(rows[group[-1]], group[-1], tables[-1])
        if not named:
            _refuse_other_grouping(rows)
        system_of = {index: name for name, group in members.items() for index in group}
        groups += [[len(names) + index for index in group] for group in members.values()]
        names += [system_of[index] for index in range(len(rows))]
    table = np.concatenate(tables)
    return Table(Systems.of([table[group] for group in groups]), names, np.concatenate(groups))


def _system(row: Row) -> str:
    name = row.values[find_column(row.values, SYSTEM, row.place)]
    if name is None or not clean_name(name):
        raise InputError(f"{row.place}: system is empty. Name the system in every row.")
    return clean_name(name)


def _refuse_summary(row: Row, index: int, numbers: np.ndarray) -> None:
    """A total is called one or, in any language, is the last row and the sum of at least three others."""
    is_last = index == len(numbers) - 1 >= 3
    is_sum = is_last and numbers[-1].any() and np.allclose(numbers[:-1].sum(0), numbers[-1], 1e-3)
    if is_sum or (index and any(_SUMMARY.search(str(value)) for value in row.values.values())):
        raise InputError(f"{row.place} looks like a total of other rows, and not like a particle. Remove it.")


def _refuse_other_grouping(rows: list[Row]) -> None:
    known = {match_column(rows[0].values, [name], rows[0].place) for name in INPUTS + TARGETS}
    for column in (column for column in rows[0].values if column not in known):
        if 1 < len({str(row.values.get(column)) for row in rows}) < len(rows):
            raise InputError(
                f"{rows[0].source}: the column {column} may tell systems apart. Name it system, or add one that is."
            )


def write_positions(path: Path, table: Table, positions: np.ndarray) -> None:
    """A row for each of the table's, in its order. `positions` are in the order of `table.systems`."""
    rows = zip(table.names, *positions[np.argsort(table.order)].T, strict=True)
    write_csv(path, ["system", "x", "y", "z"], rows)

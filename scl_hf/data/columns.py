"""Finding the columns that a task wants among those that a user wrote."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from scl_hf.errors import InputError

Wanted = Sequence[Sequence[str]]
"""The sets of column names that a task can read. Any one whole set will do."""


@lru_cache(4096)
def fold_name(name: str) -> str:
    """`Target X`, `target-x` and ` TARGET_X ` all become `target_x`."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


@lru_cache(4096)
def _letters(name: str) -> str:
    return fold_name(name).replace("_", "")


def share_found(cells: Sequence[str], wanted: Wanted) -> float:
    """How much of one wanted set is among these cells, from 0 to 1."""
    present = {_letters(cell) for cell in cells if len(cell) < 200}
    return max((sum(_letters(name) in present for name in names) / len(names) for names in wanted), default=0)


@lru_cache(4096)
def _match(columns: tuple[str, ...], name: str) -> str | None:
    if name in columns:
        return name
    found = [column for column in columns if _letters(column) == _letters(name)]
    if len(found) > 1:
        raise InputError(f"the columns {found[0]!r} and {found[1]!r} could both be {name}. Rename one.")
    return found[0] if found else None


def match_column(columns: Iterable[str], names: Sequence[str], place: str) -> str | None:
    """The column for the first of `names` that has one. An exact name wins over `Target X` or `targetX`."""
    present = tuple(columns)
    try:
        return next(filter(None, (_match(present, name) for name in names)), None)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def find_column(columns: Iterable[str], names: Sequence[str], place: str) -> str:
    """As `match_column`, for a column that must be there."""
    present = tuple(columns)
    if (found := match_column(present, names, place)) is None:
        raise InputError(f"{place} has no column {' or '.join(names)}, only {', '.join(present):.200}. Name one so.")
    return found


def value_in(values: Mapping[str, Any], names: Sequence[str], place: str) -> Any:
    """The value under the first of `names` that has one."""
    columns = (match_column(values, [name], place) for name in names)
    return next((values[column] for column in columns if column and values[column] is not None), None)

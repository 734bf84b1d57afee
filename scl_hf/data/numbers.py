"""Columns of numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence

import numpy as np

from scl_hf.data.columns import find_column
from scl_hf.data.sources import Row
from scl_hf.data.spelling import clean_number
from scl_hf.errors import InputError

LARGEST = 1e30
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def read_numbers(rows: Sequence[Row], columns: Sequence[str], *, semicolons: bool) -> np.ndarray:
    """[rows, columns] of one file. Where `semicolons` separate cells, a point may also mark thousands."""
    numbers, mark, proven, doubtful = np.empty((len(rows), len(columns))), "", False, ""
    for index, row in enumerate(rows):
        place = row.place
        for position, column in enumerate(columns):
            cell = value = row.values[find_column(row.values, [column], place)]
            if isinstance(cell, str) and (found := re.search("[.,]", value := clean_number(cell))):
                if (mark := mark or found[0]) != found[0]:
                    raise InputError(
                        f"{place}: {column} is {cell!r:.40}, but other numbers have another decimal mark. "
                        "Use one, and no thousands separators."
                    )
                proven = proven or not _THOUSANDS.fullmatch(value)
                doubtful, value = doubtful or f"{place}: {column} is {cell!r}", value.replace(",", ".")
            try:
                number = np.nan if isinstance(value, bool) else float(value)
            except (TypeError, ValueError, OverflowError):
                number = np.nan
            if not abs(number) < LARGEST:
                raise InputError(
                    f"{place}: {column} is {cell!r:.40}, but must be a plain number such as -1234.5, "
                    f"below {LARGEST:g} in size."
                )
            numbers[index, position] = number
    if not proven and (mark == "," or (mark and semicolons)):
        raise InputError(
            f"{doubtful}, which is ambiguous: {mark!r} may mark decimals or thousands. "
            "Remove thousands separators or, if these are decimals, add a 0 to the end of one."
        )
    return numbers

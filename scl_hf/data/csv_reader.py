"""CSV and TSV files, in which every cell is text."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any

from scl_hf.data.files import MAX_ROW_SIZE, checked, open_text, too_large
from scl_hf.errors import InputError

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_MAX_TITLE_ROWS = 20
_COLUMN_NAME = re.compile(r"(?=.*[^\W\d])[^\n,;\t|\"]{0,63}[^\n,;\t|\":.!]|#")


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header_row: int
    spaced: bool = False


def _lines(file: IO[str], path: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            raise too_large(f"{path}, line {number}")
        yield checked(line, path, number)


def _first_lines(lines: Iterator[str]) -> list[str]:
    first: list[str] = []
    for line in islice(lines, _SAMPLE_LINES):
        first.append(line)
        if sum(map(len, first)) > MAX_ROW_SIZE:
            break
    return first


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _extent(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _sample(lines: list[str], delimiter: str, spaced: bool = False) -> list[tuple[int, list[str]]]:
    rows = []
    # The real read reports what is malformed, with its row.
    with suppress(csv.Error):
        for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced), 1):
            if _filled(cells):
                rows.append((number, cells))
    return rows


def _find_layout(lines: list[str], usual: str) -> _Layout:
    """The header is the first row of column names that is as wide as the rows below it; above it are titles."""
    candidates = []
    for delimiter in _DELIMITERS:
        rows = _sample(lines, delimiter, spaced=True)
        for index, (number, cells) in enumerate(rows[:_MAX_TITLE_ROWS]):
            names = _filled(cells)
            below = [len(other) == len(cells) and _extent(other) <= _extent(cells) for _, other in rows[index + 1 :]]
            one_word_each = all(len(name.split()) == 1 for name in names)
            if len(names) < 2 or not all(_COLUMN_NAME.fullmatch(name) for name in names):
                continue
            if 2 * sum(below) > len(below) or (index == 0 and one_word_each):
                candidates.append((number, -len(names), delimiter))
                break
    if candidates:
        number, _, delimiter = min(candidates)
        body = [cell for row, cells in _sample(lines, delimiter) if row >= number for cell in cells[1:2]]
        return _Layout(delimiter, number, spaced=len(body) > 1 and all(cell.startswith(" ") for cell in body))
    rows = _sample(lines, usual)[:_MAX_TITLE_ROWS]
    one_word = (number for number, cells in rows if "".join(cells).strip().isidentifier())
    return _Layout(usual, next(one_word, rows[0][0] if rows else 1))


def _header(cells: list[str], place: str) -> list[str]:
    names = _filled(cells)
    if repeated := {name for name in names if names.count(name) > 1}:
        raise InputError(f"{place}: two columns are named {min(repeated)!r}. Rename one.")
    return [cell.strip() for cell in cells]


def read_csv(path: str, usual_delimiter: str = ",") -> Iterator[tuple[int, dict[str, Any]]]:
    """Number the rows as a spreadsheet does."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    with open_text(path, newline="") as file:
        lines = _lines(file, path)
        sample = _first_lines(lines)
        layout = _find_layout(sample, usual_delimiter)
        # An editor that converts the ends of rows converts those inside cells too.
        line_end = next((line[len(line.rstrip("\r\n")) :] for line in sample), "") or "\n"
        dialect: dict[str, Any] = {"delimiter": layout.delimiter, "skipinitialspace": layout.spaced}
        lines = chain(sample, lines)
        *_, cells = [[], *islice(csv.reader(lines, **dialect), layout.header_row)]
        number = layout.header_row
        header = _header(cells, f"{path}, row {number}")
        named = _extent(header)
        try:
            for number, cells in enumerate(csv.reader(lines, strict=True, **dialect), layout.header_row + 1):
                if not _filled(cells) or [cell.strip().lstrip("\ufeff") for cell in cells] == header:
                    continue
                if len(cells) < named or _filled(cells[named:]):
                    names = str(header[:named])[1:-1]
                    raise InputError(
                        f"{path}, row {number}: the header ({names:.80}) has {named} cells and this row {len(cells)}. "
                        f"Put text that holds {layout.delimiter!r} or a line break in double quotes."
                    )
                if sum(map(len, cells)) > MAX_ROW_SIZE:
                    raise too_large(f"{path}, row {number}")
                named_cells = zip(header, cells, strict=False)
                yield number, {name: cell.replace(line_end, "\n") for name, cell in named_cells if name}
        except csv.Error as error:
            if "limit" in str(error):
                raise too_large(f"{path}, row {number + 1}") from None
            raise InputError(
                f"{path}, row {number + 1}: a quotation mark is out of place ({error}). "
                'Put the whole cell in double quotes, and write "" for each one inside it.'
            ) from None

"""Tables in text files. The separator and the header are those under which the wanted column names appear."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, tee
from typing import NamedTuple

from scl_hf.data.columns import Wanted, share_found
from scl_hf.data.files import MAX_ROW_SIZE, read_lines, too_large
from scl_hf.errors import InputError

SEPARATORS = ",;\t|"
HEADER_LINES = 50  # searched for the header


class Header(NamedTuple):
    found: float  # the share of a wanted set of names that it holds
    number: int
    separator: str
    cells: list[str]


def find_header(lines: Sequence[str], wanted: Wanted, separators: str) -> Header:
    """The first row with the most of what is wanted, under the separator that gives it the most cells."""
    rows = []
    for separator in separators:
        with suppress(csv.Error):  # the real read reports what is malformed, with its row
            for number, cells in enumerate(csv.reader(lines[:HEADER_LINES], delimiter=separator), 1):
                if "".join(cells).strip(SEPARATORS + ' "'):
                    rows.append(Header(share_found(cells, wanted), number, separator, cells))
    return max(rows, key=lambda row: (row.found, -row.number, len(row.cells)), default=Header(0, 1, ",", []))


def _separators(path: str) -> str:
    """The first is that of a table with one column."""
    return "\t,;|" if ".tsv" in path.lower() else SEPARATORS


def find_separator(path: str, wanted: Wanted) -> str:
    return find_header(list(islice(read_lines(path), HEADER_LINES)), wanted, _separators(path)).separator


def read_csv(path: str, wanted: Wanted = ()) -> Iterator[tuple[int, dict[str, str]]]:
    """Every cell is text. Rows are numbered as a spreadsheet shows them."""
    return parse_table(read_lines(path), path, wanted, _separators(path))


def parse_table(
    lines: Iterator[str], path: str, wanted: Wanted, separators: str
) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    start = list(islice(lines, HEADER_LINES))
    header = find_header(start, wanted, separators)
    # An editor that converts the ends of rows converts those inside cells too.
    line_end = next((line[len(line.rstrip("\r\n")) :] for line in start), "") or "\n"
    rows = _rows(chain(start, lines), header, path)
    names = [cell.strip() for cell in next(rows, (0, []))[1]]
    if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise InputError(f"{path}, row {header.number}: two columns are named {repeated[0]!r}. Rename one.")
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for number, cells in rows:
        is_empty = not "".join(cells).strip() or (cells == ["```"] and width > 1)  # or the end of a code fence
        if is_empty or [cell.strip().lstrip("\ufeff") for cell in cells] == names:
            continue
        if wanted and not header.found and width == 1 < len(cells):
            raise InputError(
                f"{path}: no row has the columns that are read here, such as {', '.join(wanted[0])}. Rename the "
                "header's or, for text, give your names in dataset_columns."
            )
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"{path}, row {number}: the header ({str(names[:width])[1:-1]:.80}) has {width} cells and this row "
                f"{len(cells)}. Put text that holds {header.separator!r} or a line break in double quotes."
            )
        if sum(map(len, cells)) > MAX_ROW_SIZE:
            raise too_large(f"{path}, row {number}")
        yield number, {name: cell.replace(line_end, "\n") for name, cell in zip(names, cells, strict=False) if name}


def _rows(lines: Iterable[str], header: Header, path: str) -> Iterator[tuple[int, list[str]]]:
    """The header and the rows below it."""
    separator, (lines, raw) = header.separator, tee(lines)
    indented = [cell[0] == " " for cell in header.cells if cell]
    spaced = separator == " " or (len(indented) > 1 and all(indented[1:]) and not indented[0])  # typed as `a, b, c`
    titles = csv.reader(lines, delimiter=separator)
    list(islice(titles, header.number - 1))
    list(islice(raw, titles.line_num))
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
    # Two stray quotation marks make one cell of the rows between them. That reading is ruled out by a header in
    # quotes, and by any cell of several lines that would not make whole rows.
    number, read, doubtful, settled = header.number - 1, 0, 0, len(header.cells) < 2
    try:
        for number, cells in enumerate(reader, header.number):
            own, read = list(islice(raw, reader.line_num - read)), reader.line_num
            settled |= number == header.number and '"' in own[0]
            if len(own) > 1:
                doubtful = doubtful or number
                settled |= any(line.count(separator) + 1 != len(cells) or line[0] == "\t" for line in own)
            yield number, cells
    except csv.Error as error:
        if "limit" in str(error):
            raise too_large(f"{path}, row {number + 1}") from None
        raise InputError(
            f"{path}, row {number + 1}: a quotation mark is out of place ({error}). "
            'Put the whole cell in double quotes, and write "" for each one inside it.'
        ) from None
    if doubtful and not settled:
        raise InputError(
            f"{path}, row {doubtful}: a quotation mark here joins lines that are also whole rows. If it is text, put "
            'its cell in double quotes and write it as "". If the lines are one cell, quote the header\'s names too.'
        )

"""Plain text files. A file is one document, and a long one is cut between paragraphs."""

from collections.abc import Iterator

from scl_hf.data.columns import Wanted
from scl_hf.data.csv_reader import SEPARATORS, find_header
from scl_hf.data.files import read_lines
from scl_hf.errors import InputError

DOCUMENT_SIZE = 10_000  # characters; so that a single book has parts to hold out


def read_text(path: str, wanted: Wanted = ()) -> Iterator[tuple[int, dict[str, str]]]:
    """Number each document by its first line."""
    lines, size, first = list[str](), 0, 1
    for number, line in enumerate(read_lines(path, newline=None), 1):
        if number == 1:
            _refuse_other_formats(line, path, wanted)
        if not lines and line.isspace():
            continue
        first = first if lines else number
        lines.append(line)
        size += len(line)
        if size > DOCUMENT_SIZE * (1 if line.isspace() else 2):
            yield first, {"text": "".join(lines).rstrip()}
            lines, size = [], 0
    if lines:
        yield first, {"text": "".join(lines).rstrip()}


def _refuse_other_formats(line: str, path: str, wanted: Wanted) -> None:
    """Spreadsheets save tables as .txt."""
    header = find_header([line], wanted, SEPARATORS)
    if (is_json := line.startswith(('{"', '[{"'))) or (header.found == 1 and len(header.cells) > 1):
        kind, suffix = ("JSON", ".jsonl") if is_json else ("a table", ".csv")
        raise InputError(
            f"{path} begins like {kind}, but .txt means plain text. Rename it to {suffix} or, if it is plain text, "
            "begin it with an empty line."
        )

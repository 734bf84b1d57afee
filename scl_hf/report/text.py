"""Showing users' text as text."""

from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    """One line, with control characters spelled out, so that a terminal obeys none."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table whose columns line up."""
    cells = [[printable(cell).replace("|", r"\|") for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)

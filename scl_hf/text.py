"""Showing users' text as text."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate


def printable(text: object) -> str:
    """One line, with control characters spelled out, so that a terminal obeys none."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table whose columns line up."""
    names, *cells = ([printable(cell).replace("|", r"\|") for cell in row] for row in [header, *rows])
    return tabulate(cells, names, tablefmt="github", disable_numparse=True)

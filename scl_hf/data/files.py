"""Opening a file, local or remote, compressed or not."""

import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from scl_hf.errors import InputError

MAX_ROW_SIZE = 2_000_000
COMPRESSIONS = (".gz", ".bz2", ".xz")

# Undecodable bytes arrive as surrogates, and UTF-16 without a byte-order mark as NULs.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    import fsspec

    try:
        filesystem, location = fsspec.url_to_fs(path)
        with filesystem.open(location, "rb", compression="infer") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error


@contextmanager
def open_text(path: str, newline: str | None = None) -> Iterator[IO[str]]:
    """Pass whatever is read through `checked`, which knows the line of a byte that is not UTF-8."""
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape", newline=newline)


def checked(text: str, path: str, first_line: int) -> str:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        cause = "a NUL byte, as in UTF-16" if found[0] == "\0" else f"the byte {ord(found[0]) - 0xDC00:#x}"
        raise InputError(f"{path}, line {line}: this is not UTF-8 text ({cause}). Save the file as UTF-8.")
    return text


def read_lines(path: str, newline: str | None = "") -> Iterator[str]:
    with open_text(path, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), 1):
            if len(line) > MAX_ROW_SIZE:
                raise too_large(f"{path}, line {number}")
            yield checked(line, path, number)


def too_large(place: str, fix: str = "Split this one into several.") -> InputError:
    return InputError(f"{place}: a row may hold at most {MAX_ROW_SIZE:,} characters. {fix}")

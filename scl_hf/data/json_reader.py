"""JSON arrays and JSON Lines, read a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any, Self

from scl_hf.data.files import MAX_ROW_SIZE, checked, open_text, too_large
from scl_hf.errors import InputError

# Files joined end to end keep their byte-order marks between rows.
_SPACE = re.compile(r"[\s\ufeff]*")
_SPLIT_IT = "Split this one into several. If it wraps all the rows, save them as an array, [{...}, {...}]."


class Numeral(float):
    """A JSON number that prints as it was typed: 1.50, not 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated = next(key for (key, _), kept in zip(pairs, [*values, None], strict=False) if key != kept)
        raise ValueError(f"the key {repeated!r} appears twice")
    return values


_DECODER = json.JSONDecoder(parse_float=Numeral, object_pairs_hook=_unique_keys, strict=False)


class _Cursor:
    """A window on a file that always reaches further ahead than the largest row allowed."""

    def __init__(self, file: IO[str], path: str) -> None:
        self.file, self.path = file, path
        self.text, self.position, self.line, self.exhausted = "", 0, 1, False

    def advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.position, end)
        self.position = end

    def peek(self) -> str:
        """Skip white space, and return the next character, or nothing at the end of the file."""
        while True:
            self.advance(_SPACE.match(self.text, self.position).end())  # type: ignore[union-attr]
            if self.exhausted or len(self.text) - self.position > MAX_ROW_SIZE:
                return self.text[self.position : self.position + 1]
            more = self.file.read(MAX_ROW_SIZE)
            self.text = checked(self.text[self.position :] + more, self.path, self.line)
            self.position, self.exhausted = 0, not more

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self.position += 1
        return found

    def row(self) -> dict[str, Any]:
        place = f"{self.path}, line {self.line}"
        if self.peek() != "{":
            found = self.text[self.position : self.position + 20].partition("\n")[0]
            raise InputError(f"{place}: a row must be a JSON object, {{...}}, but here is {found!r}.")
        try:
            values, end = _DECODER.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            ran_out = error.pos - self.position > MAX_ROW_SIZE - 10 or error.msg.startswith("Unterminated")
            if ran_out and not self.exhausted:
                raise too_large(place, _SPLIT_IT) from None
            raise InputError(
                f"{place}: the row that starts here is not valid JSON ({error.msg.removesuffix(' at')} at "
                f"{self.text[error.pos : error.pos + 20]!r}). Correct or remove it."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: {error}. Correct or remove the row.") from None
        if end - self.position > MAX_ROW_SIZE:
            raise too_large(place, _SPLIT_IT)
        self.advance(end)
        return values


def read_json(path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Number the rows by their position in an array, and otherwise by their line."""
    with open_text(path) as file:
        cursor = _Cursor(file, path)
        number = 0
        while cursor.peek():
            if not cursor.take("["):
                yield cursor.line, cursor.row()
                cursor.take(",")
                continue
            while not cursor.take("]"):
                if not cursor.peek():
                    raise InputError(f"{path} ends before its closing ']'. The file is incomplete.")
                number += 1
                yield number, cursor.row()
                cursor.take(",")

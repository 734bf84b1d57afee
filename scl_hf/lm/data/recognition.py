"""Recognising each example's dataset format from its columns."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from scl_hf.data import Row
from scl_hf.data.columns import fold_name
from scl_hf.errors import InputError
from scl_hf.lm.data import dataset_formats as formats
from scl_hf.lm.data.cells import is_missing
from scl_hf.lm.data.dataset_formats import STANDARD_COLUMNS, DatasetFormat, Values
from scl_hf.lm.data.examples import Chat, Example
from scl_hf.lm.data.flags import FLAG_COLUMNS, is_marked_bad
from scl_hf.lm.data.options import TextOptions

# Beside one of these, a `text` column is more likely half of an example than a whole text.
_HALVES = {"instruction", "prompt", "question", "output", "response", "completion", "answer"}


@contextmanager
def located(row: Row) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from None
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise InputError(f"{row.place}: {half!a} is half of a character, as left by a cut emoji. Remove it.") from None


class Reading(NamedTuple):
    format: DatasetFormat
    # The example under standard column names.
    values: Values
    example: Example
    is_bad: bool


class Recognizer:
    """Looks at each example by itself, so that one file or mixture may hold several formats."""

    def __init__(self, options: TextOptions) -> None:
        self.options = options
        columns: dict[str, Any] = {fold_name(str(k)): v for k, v in (options.dataset_columns or {}).items()}
        if unknown := columns.keys() - STANDARD_COLUMNS:
            raise InputError(
                f"dataset_columns: {min(unknown)!r} is no standard column. Put the standard name first and yours "
                "second, as in {instruction: question, output: answer}."
            )
        self.mapping = {standard: fold_name(str(own)) for standard, own in columns.items() if own is not None}
        if options.dataset_text_field not in (None, "text"):
            self.mapping["text"] = fold_name(str(options.dataset_text_field))
        self.hidden = {*self.mapping.values(), *(columns.keys() - self.mapping.keys())}
        self.formats = formats.FORMATS
        if options.dataset_text_field:
            # TRL recipes name the text column by habit; there, too, it yields to chats.
            self.formats = (formats.TOKENS, *formats.CHATS, formats.TEXT, *formats.INSTRUCTIONS)

    def check_mapping(self, rows: Iterable[Row]) -> None:
        """A misspelt optional column would otherwise be left out in silence."""
        columns = {fold_name(column) for row in rows for column in row.values} if self.mapping else set()
        if missing := set(self.mapping.values()) - columns:
            raise InputError(
                f"dataset_columns or dataset_text_field names the column {min(missing)!r}, "
                f"but the data has: {', '.join(sorted(columns))}."
            )

    def standardize(self, row: Values) -> Values:
        values = {fold_name(column): value for column, value in row.items()}
        if len(values) < len(row):
            used = [name for name in map(fold_name, row) if name in STANDARD_COLUMNS or name in self.hidden]
            if len(set(used)) < len(used):
                raise InputError(f"two of the columns {list(row)} differ only in case or spaces. Rename one.")
        mapped = {standard: values[own] for standard, own in self.mapping.items() if own in values}
        return {column: value for column, value in values.items() if column not in self.hidden} | mapped

    def find_format(self, values: Values) -> DatasetFormat | None:
        found = [form for form in self.formats if form.required[-1] in values and form.required[0] in values]
        if len(found) > 1 and isinstance(values.get("chosen"), bool):
            found = [form for form in found if form not in formats.PREFERENCES]
        if len(found) > 1 and "contents" in values and isinstance(values["contents"], str):
            found = [form for form in found if form.required != ("contents",)]
        text_is_meant = self.options.dataset_text_field or "text" in self.mapping
        if "text" in values and not text_is_meant and not all(is_missing(values.get(name)) for name in _HALVES):
            found.remove(formats.TEXT)

        def rank(form: DatasetFormat) -> tuple[int, bool]:
            # Tables that were joined have each other's columns, filled with nulls.
            return -len(self.mapping.keys() & form.required), is_missing(values[form.required[-1]])

        return min(found, key=rank, default=None)

    def read(self, row: Values) -> Reading:
        values = self.standardize(row)
        if (form := self.find_format(values)) is None:
            raise InputError(_unrecognized(row))
        return self.read_as(form, values)

    def read_as(self, form: DatasetFormat, values: Values) -> Reading:
        example = form.read(values, form.required, self.options)
        flags = {name: values[name] for name in values if name in FLAG_COLUMNS and name not in form.required}
        return Reading(form, values, example, is_marked_bad(flags, has_answer=isinstance(example, Chat)))


def wanted_columns(options: TextOptions) -> list[tuple[str, ...]]:
    """Each format's required columns, under the user's names, by which a table's header is found."""
    mapping = Recognizer(options).mapping
    required = [form.required for form in formats.FORMATS]
    return list(dict.fromkeys([*(tuple(mapping.get(name, name) for name in names) for names in required), *required]))


def _unrecognized(row: Values) -> str:
    names = [column[:40] for column in list(row)[:12]]
    start = f"the columns ({', '.join(map(repr, names))}) match no known format."
    for column, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            if {"role", "from"} & value[0].keys():
                return f"{start} If {column!r} is the chat, set dataset_columns: {{messages: {column}}}."
            return (
                f"{start} {column!r} holds examples of its own ({', '.join(list(value[0])[:12])}). "
                "Write one row for each of them, with those keys at the top level."
            )
    present = set(map(fold_name, row))
    for form in formats.FORMATS:
        if len(form.required) == 2 and form.required[0] in present:
            question, answer = form.required
            return f"{start} Add {answer!r} to go with {question!r}, or set dataset_columns: {{{answer}: YOUR_COLUMN}}."
    return (
        f"{start} Use instruction and output, prompt and completion, messages, conversations, or text alone; or map "
        "your names, as in dataset_columns: {instruction: question, output: answer}. A table needs a header row."
    )

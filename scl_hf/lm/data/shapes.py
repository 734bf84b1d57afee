"""Recognising a row's shape from its columns, and reading it as an example."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from scl_hf.data import Row
from scl_hf.errors import InputError
from scl_hf.lm.data.cells import as_list, as_object, as_text, is_missing
from scl_hf.lm.data.examples import Chat, Document, Example
from scl_hf.lm.data.messages import read_messages, read_tools
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.token_rows import TOKEN_COLUMNS, read_tokens

Values = dict[str, Any]

_CHAT_COLUMNS = ("system", "tools", "functions", "chat_template_kwargs")
_PROMPT_COLUMNS = ("input", "context", "history", *_CHAT_COLUMNS)
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")


def _chat(turns: list[Any], values: Values, first_answer: int = 0) -> Chat:
    messages, answers = read_messages(turns)
    answers = [index for index in answers if index >= first_answer]
    system = as_text(values.get("system"), "system")
    if system.strip() and messages[:1] != [{"role": "system", "content": system}]:
        if messages and messages[0]["role"] == "system":
            raise InputError("the system column and the first turn give different system prompts. Keep one.")
        messages, answers = [{"role": "system", "content": system}, *messages], [index + 1 for index in answers]
    tools = read_tools(values.get("tools")) + read_tools(values.get("functions"))
    return Chat(messages, answers, tools, as_object(values.get("chat_template_kwargs"), "chat_template_kwargs"))


def _conversation(values: Values, required: tuple[str, ...], options: TextOptions) -> Chat:
    (name,) = required
    chat = _chat(as_list(values[name], name), values)
    chat.learn_all = options.assistant_only_loss is False
    return chat


def _question_turns(values: Values, name: str) -> list[Any]:
    turns = []
    for pair in as_list(values.get("history"), "history"):
        if isinstance(pair, dict):
            turns.append(pair)
        elif isinstance(pair, list | tuple) and len(pair) == 2:
            turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        else:
            raise InputError("history must be a list of [question, answer] pairs.")
    texts = (as_text(values.get(column), column) for column in (name, "input", "context"))
    return [*turns, {"role": "user", "content": "\n\n".join(text for text in texts if text.strip())}]


def _instruction(values: Values, required: tuple[str, ...], options: TextOptions) -> Chat:
    question, answer = required
    turns = _question_turns(values, question)
    if not turns[-1]["content"]:
        return Chat([], [])
    chat = _chat([*turns, {"role": "assistant", "content": as_text(values[answer], answer)}], values)
    flags = (options.assistant_only_loss, options.completion_only_loss)
    chat.learn_all = False in flags and True not in flags
    return chat


def _is_turns(value: Any) -> bool:
    return bool(_TURNS_AS_TEXT.match(value)) if isinstance(value, str) else isinstance(value, list | np.ndarray)


def _prompt_completion(values: Values, required: tuple[str, ...], options: TextOptions) -> Chat:
    if str(values.get("label")).strip().lower() == "false":
        raise InputError("label is false, which marks an answer to avoid. Remove such rows, or rename the column.")
    has_turns = _is_turns(values["prompt"])
    prompt = as_list(values["prompt"], "prompt") if has_turns else _question_turns(values, "prompt")
    completion = values["completion"]
    if _is_turns(completion) and (has_turns or not isinstance(completion, str)):
        completion, has_turns = as_list(completion, "completion"), True
    else:
        completion = [{"role": "assistant", "content": as_text(completion, "completion")}]
    whole = options.completion_only_loss is False
    chat = _chat(prompt + completion, values, first_answer=0 if whole else len(prompt))
    chat.learn_all = whole and not options.assistant_only_loss
    chat.learn_between = options.assistant_only_loss is False
    chat.is_pair = not has_turns and len(chat.messages) == 2 and not chat.tools
    return chat


def _tokens(values: Values, required: tuple[str, ...], options: TextOptions) -> list[Document]:
    return read_tokens(values, options)


def _text(values: Values, required: tuple[str, ...], options: TextOptions) -> str:
    return as_text(values["text"], "text")


@dataclass(frozen=True)
class Shape:
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[Values, tuple[str, ...], TextOptions], Example]

    def unused(self, values: Values) -> list[str]:
        return [column for column in values if column not in self.required and column not in self.optional]


_TOKENS = Shape("tokenised", ("input_ids",), TOKEN_COLUMNS, _tokens)
_TEXT = Shape("plain text", ("text",), (), _text)
_INSTRUCTIONS = (
    Shape("Alpaca", ("instruction", "output"), _PROMPT_COLUMNS, _instruction),
    Shape("Dolly", ("instruction", "response"), _PROMPT_COLUMNS, _instruction),
)
_CHATS = (
    Shape("messages", ("messages",), _CHAT_COLUMNS, _conversation),
    Shape("ShareGPT", ("conversations",), _CHAT_COLUMNS, _conversation),
    Shape("prompt and completion", ("prompt", "completion"), _PROMPT_COLUMNS, _prompt_completion),
)
_SHAPES = (_TOKENS, *_CHATS, *_INSTRUCTIONS, _TEXT)
_STANDARD_COLUMNS = {column for shape in _SHAPES for column in shape.required + shape.optional}
# Beside one of these, a `text` column is more likely half of an example than a document.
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


def _plain_name(column: str) -> str:
    return column.strip().casefold()


class Recognizer:
    """Finds each row's shape, so that one file or mixture may hold several."""

    def __init__(self, options: TextOptions) -> None:
        self.options = options
        self.mapping = {_plain_name(str(k)): _plain_name(str(v)) for k, v in (options.dataset_columns or {}).items()}
        if unknown := self.mapping.keys() - _STANDARD_COLUMNS:
            raise InputError(
                f"dataset_columns: {min(unknown)!r} is no standard column. Put the standard name first and yours "
                "second, as in {instruction: question, output: answer}."
            )
        if options.dataset_text_field not in (None, "text"):
            self.mapping["text"] = _plain_name(str(options.dataset_text_field))
        # TRL recipes name the text column by habit; there, too, it yields to chats.
        self.shapes = (_TOKENS, *_CHATS, _TEXT, *_INSTRUCTIONS) if options.dataset_text_field else _SHAPES

    def check_mapping(self, rows: Iterable[Row]) -> None:
        """A misspelt optional column would otherwise be left out in silence."""
        columns = {_plain_name(column) for row in rows for column in row.values} if self.mapping else set()
        if missing := set(self.mapping.values()) - columns:
            raise InputError(
                f"dataset_columns or dataset_text_field names the column {min(missing)!r}, "
                f"but the data has: {', '.join(sorted(columns))}."
            )

    def recognize(self, row: Values) -> tuple[Shape, Values]:
        """Return the shape, and the row under standard column names."""
        values = {_plain_name(column): value for column, value in row.items()}
        if len(values) < len(row):
            raise InputError(f"two of the columns {list(row)} differ only in case or spaces. Rename one.")
        mapped = {standard: values[own] for standard, own in self.mapping.items() if own in values}
        values = {column: value for column, value in values.items() if column not in self.mapping.values()} | mapped
        shapes = [shape for shape in self.shapes if all(column in values for column in shape.required)]
        text_is_meant = self.options.dataset_text_field or "text" in mapped
        if "text" in values and not text_is_meant and not all(is_missing(values.get(name)) for name in _HALVES):
            shapes.remove(_TEXT)
        if not shapes:
            raise InputError(_unrecognized(row))
        # Tables that were joined have each other's columns, filled with nulls.
        return min(shapes, key=lambda s: (-len(mapped.keys() & s.required), is_missing(values[s.required[-1]]))), values

    def read(self, row: Values) -> Example:
        shape, values = self.recognize(row)
        return shape.read(values, shape.required, self.options)


def _unrecognized(row: Values) -> str:
    names = [column[:40] for column in list(row)[:12]]
    start = f"the columns ({', '.join(map(repr, names))}) match no known shape."
    for column, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            if {"role", "from"} & value[0].keys():
                return f"{start} If {column!r} is the chat, set dataset_columns: {{messages: {column}}}."
            return (
                f"{start} {column!r} holds rows of its own ({', '.join(list(value[0])[:12])}). "
                "Write one row for each of them, with those keys at the top level."
            )
    present = set(map(_plain_name, row))
    for shape in _SHAPES:
        if len(shape.required) == 2 and shape.required[0] in present:
            question, answer = shape.required
            return f"{start} Add {answer!r} to go with {question!r}, or set dataset_columns: {{{answer}: YOUR_COLUMN}}."
    return (
        f"{start} Use instruction and output, prompt and completion, messages, conversations, or text alone; or map "
        "your names, as in dataset_columns: {instruction: question, output: answer}. A table needs a header row."
    )

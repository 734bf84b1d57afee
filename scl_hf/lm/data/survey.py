"""Reading a split once before the slow work: to find a malformed example wherever it is, and what the rest holds."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from scl_hf.data import Row, Rows, Stream
from scl_hf.data.cache import cached, code_version
from scl_hf.data.files import MAX_ROW_SIZE, too_large
from scl_hf.lm.data.examples import Chat
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.recognition import Recognizer, located
from scl_hf.lm.data.turns import has_reasoning

HEAD_ROWS = 1_000

_BATCH_ROWS = 512
_BATCH_SIZE = 1_000_000


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return sum(map(_size, value))
    return len(value) if isinstance(value, str | list | tuple) else 1


def batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Bound both the examples and the text of a batch, so that memory does not depend on the data."""
    batch: list[Row] = []
    total = 0
    for row in rows:
        if (size := _size(row.values)) > MAX_ROW_SIZE:
            raise too_large(row.place)
        batch.append(row)
        total += size
        if len(batch) == _BATCH_ROWS or total >= _BATCH_SIZE:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


@dataclass
class Survey:
    # Pairs of strings have answers, but are no chats.
    has_answers: bool = False
    has_chats: bool = False
    has_calls: bool = False
    has_reasoning: bool = False


def _read(rows: Iterable[Row], recognizer: Recognizer) -> Survey:
    found = Survey()
    for batch in batches(rows):
        for row in batch:
            with located(row):
                _, _, chat, is_bad = recognizer.read(row.values)
            if isinstance(chat, Chat) and not is_bad:
                found.has_answers = True
                found.has_chats |= not chat.is_pair
                for index in chat.answers:
                    found.has_calls |= bool(chat.tools) or "tool_calls" in chat.messages[index]
                    found.has_reasoning |= has_reasoning(chat.messages[index])
    return found


def survey(rows: Rows, options: TextOptions) -> Survey:
    """Of a stream, only the first examples are read."""
    recognizer = Recognizer(options)
    if isinstance(rows, Stream):
        return _read(rows.head(HEAD_ROWS), recognizer)

    def build(folder: Path) -> None:
        (folder / "survey.json").write_text(json.dumps(asdict(_read(rows, recognizer))))

    reading = [options.dataset_columns, options.dataset_text_field, options.completion_only_loss]
    folder = cached(["survey", rows.fingerprint(), reading, code_version(Path(__file__).parent)], build)
    return Survey(**json.loads((folder / "survey.json").read_text()))

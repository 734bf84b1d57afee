"""From a batch of rows to documents, with an account of every row."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from scl_hf.data import Row
from scl_hf.data.files import MAX_ROW_SIZE, too_large
from scl_hf.lm.data.encoding import Encoder
from scl_hf.lm.data.examples import IGNORE, Chat, Document, Example, Exchange
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.rendering import Renderer
from scl_hf.lm.data.report import CUT, EMPTY, NOTHING, PROMPT_TOO_LONG, SPLIT, Report
from scl_hf.lm.data.shapes import Recognizer, located
from scl_hf.lm.data.token_rows import check_vocabulary

_BATCH_ROWS = 512
_BATCH_SIZE = 1_000_000
_CHARACTERS_PER_TOKEN = 6


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return sum(map(_size, value))
    return len(value) if isinstance(value, str | list | tuple) else 1


def batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Bound both the rows and the text of a batch, so that memory does not depend on the data."""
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


class Converter:
    def __init__(self, tokenizer: Any, options: TextOptions) -> None:
        self.options = options
        self.vocabulary_size = len(tokenizer)
        self.recognizer = Recognizer(options)
        self.encoder = Encoder(tokenizer)
        self.renderer = Renderer(tokenizer, self._fills_row)

    def _fills_row(self, text: str) -> bool:
        limit = self.options.max_length
        # The count of characters spares most prompts a second tokenising.
        if limit is None or len(text) < _CHARACTERS_PER_TOKEN * limit:
            return False
        text.encode()
        return len(self.encoder.encode([text])[0]) >= limit

    def check(self, rows: Iterable[Row]) -> None:
        """Reading alone is quick, so this finds a malformed row before the slow work, wherever it is."""
        for batch in batches(rows):
            for row in batch:
                with located(row):
                    self.recognizer.read(row.values)

    def __call__(self, rows: list[Row]) -> tuple[list[Document], Report]:
        report = Report()
        drafts: list[list[Any]] = []
        for row in rows:
            with located(row):
                shape, values = self.recognizer.recognize(row.values)
                report.shapes[shape.name] += 1
                report.unused_columns.update(shape.unused(values))
                example = shape.read(values, shape.required, self.options)
                drafts.append(self._draft(example, report, row))
        texts = [draft for row_drafts in drafts for draft in row_drafts if not isinstance(draft, Document)]
        encoded = iter(self.encoder.documents(texts, self.renderer.dialect.stop_tokens))
        documents = []
        for row, row_drafts in zip(rows, drafts, strict=True):
            whole = [draft if isinstance(draft, Document) else next(encoded) for draft in row_drafts]
            documents += self._cut(whole, report, row) if whole else []
        report.totals.update(rows=len(rows), documents=len(documents))
        return documents, report

    def _draft(self, example: Example, report: Report, row: Row) -> list[list[Exchange]] | list[Document]:
        """A row's documents, as text unless they came tokenised."""
        if isinstance(example, list):
            for document in example:
                check_vocabulary(document, self.vocabulary_size)
            if any(len(document.input_ids) for document in example):
                return example
            dropped = EMPTY
        else:
            dropped = self._drop_empty(example)
        if dropped or isinstance(example, list):
            report.note(dropped, row.place)
            return []
        drafts = self.renderer.chat(example) if isinstance(example, Chat) else [self.renderer.text(example)]
        if len(drafts) > 1:
            report.note(SPLIT, row.place)
        for exchanges in drafts:
            for context, answer, _ in exchanges:
                # The tokenizer refuses half a surrogate pair without saying where it is.
                (context + answer).encode()
        return drafts

    def _drop_empty(self, example: Chat | str) -> str:
        """Stop learning answers that say nothing. Return the reason if that leaves no use for the row."""
        if isinstance(example, str):
            return "" if self.renderer.trim(example).strip() else EMPTY
        said = set()
        for index, message in enumerate(example.messages):
            if message["role"] == "assistant":
                message["content"] = self.renderer.trim(message["content"])
            if message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"}:
                said.add(index)
        had_answers = bool(example.answers)
        example.answers = [index for index in example.answers if index in said]
        if not said or (had_answers and not example.answers):
            return EMPTY
        return "" if example.answers or example.learn_all else NOTHING

    def _cut(self, documents: list[Document], report: Report, row: Row) -> list[Document]:
        limit = self.options.max_length
        kept, was_cut = [], False
        for ids, labels in documents:
            report.lengths[len(ids)] += 1
            # Nothing precedes the first token, so nothing can predict it.
            labels[:1] = IGNORE
            learned = np.flatnonzero(labels[:limit] != IGNORE)
            is_long = limit is not None and len(ids) > limit
            was_cut |= is_long
            if len(learned):
                end = int(learned[-1]) + 1 if is_long else len(ids)
                kept.append(Document(ids[:end].copy(), labels[:end].copy()))
                report.totals.update(tokens=end, learned=len(learned))
        if not kept:
            report.note(PROMPT_TOO_LONG if was_cut else NOTHING, row.place)
        elif was_cut:
            report.note(CUT, row.place)
        return kept

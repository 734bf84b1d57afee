"""From a batch of raw examples to token sequences, with an account of each."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from scl_hf.data import Row
from scl_hf.lm.data.encoding import Encoder
from scl_hf.lm.data.examples import IGNORE, Chat, Draft, Example, TokenSequence, says_something
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.pretokenized import check_vocabulary
from scl_hf.lm.data.recognition import Recognizer, located
from scl_hf.lm.data.rendering import Renderer
from scl_hf.lm.data.report import BAD, CUT, EMPTY, LONG_TEXT, NOTHING, PROMPT_TOO_LONG, SPLIT, Report

_CHARACTERS_PER_TOKEN = 6


class Converter:
    def __init__(self, tokenizer: Any, options: TextOptions, max_length: int | None) -> None:
        self.options = options
        self.max_length = max_length
        self.vocabulary_size = len(tokenizer)
        self.recognizer = Recognizer(options)
        self.encoder = Encoder(tokenizer)
        self.renderer = Renderer(tokenizer, self._fills_sequence, options.chat_template_kwargs or {})

    def _fills_sequence(self, text: str) -> bool:
        # The count of characters spares most prompts a second tokenising.
        if self.max_length is None or len(text) < _CHARACTERS_PER_TOKEN * self.max_length:
            return False
        text.encode()
        return len(self.encoder.encode([text])[0]) >= self.max_length

    def __call__(self, rows: list[Row]) -> tuple[list[TokenSequence], Report]:
        report = Report()
        kept: list[tuple[Row, Example, list[Draft]]] = []
        for row in rows:
            with located(row):
                form, values, example, is_bad = self.recognizer.read(row.values)
                report.formats[form.name] += 1
                report.unused_columns.update(form.unused(values))
                if dropped := BAD if is_bad else self._drop_empty(example):
                    report.note(dropped, row.place)
                else:
                    kept.append((row, example, self._draft(example, report)))
                for event in example.events if isinstance(example, Chat) and not is_bad else ():
                    report.note(event, row.place)
        all_drafts = [draft for _, _, drafts in kept for draft in drafts]
        encoded = iter(self.encoder.sequences(all_drafts, self.renderer.info.stop_tokens))
        sequences = []
        for row, example, drafts in kept:
            whole = example if isinstance(example, list) else [one for _ in drafts for one in next(encoded)]
            report.lengths.update(len(sequence.input_ids) for sequence in whole)
            if isinstance(example, str):
                whole = list(self._pieces(whole[0]))
            if len(whole) > 1 and drafts:
                report.note(LONG_TEXT if isinstance(example, str) else SPLIT, row.place)
            sequences += self._cut(whole, report, row)
        report.totals.update(examples=len(rows), sequences=len(sequences))
        return sequences, report

    def _draft(self, example: Example, report: Report) -> list[Draft]:
        if isinstance(example, list):
            for sequence in example:
                check_vocabulary(sequence, self.vocabulary_size)
            return []
        if isinstance(example, str):
            drafts = [self.renderer.text(example)]
        elif pair := self.renderer.pair(example):
            drafts = [pair]
        else:
            protected, taught = self.renderer.control_tokens.protect(example)
            report.taught_tokens.update(taught)
            drafts = self.renderer.chat(protected)
        for draft in drafts:
            for exchange in draft.exchanges:
                # The tokenizer refuses half a surrogate pair without saying where it is.
                (exchange.context + exchange.answer).encode()
        return drafts

    def _drop_empty(self, example: Example) -> str:
        """Stop learning answers that say nothing. Return the reason if that leaves no use for the example."""
        if isinstance(example, list):
            return "" if any(len(sequence.input_ids) for sequence in example) else EMPTY
        if isinstance(example, str):
            return "" if self.renderer.trim(example).strip() else EMPTY
        said = set()
        for index, message in enumerate(example.messages):
            if message["role"] == "assistant":
                message["content"] = self.renderer.trim(message["content"])
            if says_something(message):
                said.add(index)
        had_answers = bool(example.answers)
        example.answers = [index for index in example.answers if index in said]
        if not said or (had_answers and not example.answers):
            return EMPTY
        return "" if example.answers or example.learn_all else NOTHING

    def _pieces(self, text: TokenSequence) -> Iterator[TokenSequence]:
        """A text in pieces of max_length. Each begins with the BOS, which some models need, and the previous token."""
        ids, limit = text.input_ids, self.max_length or len(text.input_ids)
        yield TokenSequence(ids[:limit], text.labels[:limit])
        bos = np.array(self.encoder.bos_ids[: limit - 2], dtype=np.int32)
        for start in range(limit - 1, len(ids) - 1, max(limit - 1 - len(bos), 1)):
            piece = np.concatenate([bos, ids[start : start + limit - len(bos)]])
            yield TokenSequence(piece, np.where(np.arange(len(piece)) > len(bos), piece, IGNORE))

    def _cut(self, sequences: list[TokenSequence], report: Report, row: Row) -> list[TokenSequence]:
        limit = self.max_length
        kept, was_cut = [], False
        for ids, labels in sequences:
            # Nothing precedes the first token, so nothing can predict it.
            labels[:1] = IGNORE
            learned = np.flatnonzero(labels[:limit] != IGNORE)
            is_long = limit is not None and len(ids) > limit
            was_cut |= is_long
            if len(learned):
                end = int(learned[-1]) + 1 if is_long else len(ids)
                kept.append(TokenSequence(ids[:end].copy(), labels[:end].copy()))
                report.totals.update(tokens=end, learned=len(learned))
        if not kept:
            report.note(PROMPT_TOO_LONG if was_cut else NOTHING, row.place)
        elif was_cut:
            report.note(CUT, row.place)
        return kept

"""The text of a dry run."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import numpy as np

from scl_hf.data import Rows, Stream, as_rows
from scl_hf.lm.data import templates
from scl_hf.lm.data.conversion import Converter
from scl_hf.lm.data.examples import IGNORE, Document
from scl_hf.lm.data.formats import HEAD_ROWS, choose_format
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.preparation import prepare
from scl_hf.lm.data.report import Report

_ROWS_SHOWN = 3
_MAX_SHAPES_SHOWN = 6
_SPAN_SHOWN = 600
_BAR_WIDTH = 30
_GREEN, _RESET = "\x1b[32m", "\x1b[0m"
# Control characters other than newline and tab, and those that reorder the text around them.
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _highlighted(document: Document, tokenizer: Any, color: bool) -> str:
    ids, shown = document.input_ids.tolist(), ""
    end = offset = 0
    for learned, run in groupby(document.labels != IGNORE):
        end += len(list(run))
        # Decoding a span alone would lose the space that it starts with.
        decoded = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text, offset = _printable(decoded[offset:]), len(decoded)
        if len(text) > _SPAN_SHOWN:
            text = f"{text[: _SPAN_SHOWN // 2]} [...] {text[-_SPAN_SHOWN // 2 :]}"
        shown += text if not learned else f"{_GREEN}⟦{text}⟧{_RESET}" if color else f"⟦{text}⟧"
    return "\n".join(f"  | {line}" for line in shown.split("\n"))


def _samples(rows: Rows, tokenizer: Any, options: TextOptions, color: bool) -> Iterator[str]:
    """The first rows that have something to learn, and the first of each other shape."""
    converter = Converter(tokenizer, options)
    shapes: list[str] = []
    for row in rows.head(HEAD_ROWS):
        shape = converter.recognizer.recognize(row.values)[0].name
        if len(shapes) >= _ROWS_SHOWN and shape in shapes:
            continue
        for document in converter([row])[0][:1]:
            shapes.append(shape)
            title = _printable(f"{row.place} ({shape}, {len(document.input_ids):,} tokens)")
            yield f"{title}\n{_highlighted(document, tokenizer, color)}"


def _spread(report: Report) -> list[str]:
    lengths, counts = np.array(sorted(report.lengths.items())).T
    median, most, nearly_all = lengths[np.searchsorted(np.cumsum(counts), np.array([0.5, 0.9, 0.99]) * counts.sum())]
    lines = [
        f"tokens before cutting: least {lengths[0]:,}, median {median:,}, 90% within {most:,}, "
        f"99% within {nearly_all:,}, most {lengths[-1]:,}"
    ]
    powers = np.ceil(np.log2(np.maximum(lengths, 1))).astype(int)
    bins = np.bincount(powers, counts).astype(int)
    for power in range(powers[0], len(bins)):
        bar = "#" * int(np.ceil(_BAR_WIDTH * bins[power] / bins.max()))
        lines.append(f"  up to {2**power:>7,}  {bins[power]:>9,}  {bar}".rstrip())
    return lines


def _account(rows: Rows, tokenizer: Any, options: TextOptions, name: str, pack: bool) -> str:
    dataset, report = prepare(rows, tokenizer, options, name, pack)
    lines = [f"{name}{', the first rows' if isinstance(rows, Stream) else ''}: {report.summary()}"]
    if len(report.shapes) > 1:
        lines += [f"{count:,} rows of shape {shape}" for shape, count in report.shapes.items()]
    lines += _spread(report) + report.findings()
    if not report.has_losses:
        lines.append("no row is cut or dropped")
    if pack and not isinstance(rows, Stream):
        lines.append(f"packed into {len(dataset):,} rows")
    return _printable("\n  ".join(lines))


def preview(train: Any, eval: Any, tokenizer: Any, options: TextOptions, *, color: bool) -> str:
    """Describe what training would see. The tokens are cached, so the run itself then starts at once."""
    rows = as_rows(train)
    stop_tokens = tokenizer.convert_ids_to_tokens(choose_format(tokenizer, rows, options))
    ours = (
        name for name, text in templates.BUILT_IN.items() if tokenizer.chat_template in (text, templates.BOS + text)
    )
    template = options.chat_template_path or next(ours, "the tokenizer's own")
    sections = [
        _printable(f"template: {template}\nstop tokens: {' '.join(stop_tokens)}\nmax_length: {options.max_length}"),
        _account(rows, tokenizer, options, "train", options.packing),
        "eval: none" if eval is None else _account(as_rows(eval, "eval"), tokenizer, options, "eval", False),
        "Learned tokens are inside ⟦ ⟧.",
        *islice(_samples(rows, tokenizer, options, color), _MAX_SHAPES_SHOWN),
    ]
    return "\n\n".join(sections)

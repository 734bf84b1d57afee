"""The text of a dry run."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import numpy as np

from scl_hf.data import Rows, Stream, as_rows
from scl_hf.lm.data import templates
from scl_hf.lm.data.conversion import Converter
from scl_hf.lm.data.examples import IGNORE, TokenSequence
from scl_hf.lm.data.formats import choose_format
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.preparation import prepare
from scl_hf.lm.data.report import Report
from scl_hf.lm.data.survey import HEAD_ROWS

_EXAMPLES_SHOWN = 3
_MAX_FORMATS_SHOWN = 6
_SPAN_SHOWN = 600
_BAR_WIDTH = 30
_GREEN, _RESET = "\x1b[32m", "\x1b[0m"
# Control characters other than newline and tab, and those that reorder the text around them.
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _highlighted(sequence: TokenSequence, tokenizer: Any, color: bool) -> str:
    ids, shown = sequence.input_ids.tolist(), ""
    start = end = 0
    for learned, run in groupby(sequence.labels != IGNORE):
        previous, start, end = start, end, end + len(list(run))
        # Decoding a span without the one before would lose the space that it starts with.
        before, both = (tokenizer.decode(ids[previous:x], clean_up_tokenization_spaces=False) for x in (start, end))
        text = _printable(both[len(before) :])
        if len(text) > _SPAN_SHOWN:
            text = f"{text[: _SPAN_SHOWN // 2]} [...] {text[-_SPAN_SHOWN // 2 :]}"
        shown += text if not learned else f"{_GREEN}⟦{text}⟧{_RESET}" if color else f"⟦{text}⟧"
    return "\n".join(f"  | {line}" for line in shown.split("\n"))


def _samples(rows: Rows, tokenizer: Any, options: TextOptions, color: bool) -> Iterator[str]:
    """The first examples that have something to learn, and the first of each other format."""
    converter = Converter(tokenizer, options, options.max_length)
    formats: list[str] = []
    for row in rows.head(HEAD_ROWS):
        form = converter.recognizer.read(row.values).format.name
        if len(formats) >= _EXAMPLES_SHOWN and form in formats:
            continue
        for sequence in converter([row])[0][:1]:
            formats.append(form)
            title = _printable(f"{row.place} ({form}, {len(sequence.input_ids):,} tokens)")
            yield f"{title}\n{_highlighted(sequence, tokenizer, color)}"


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
    lines = [f"{name}{', the first examples' if isinstance(rows, Stream) else ''}: {report.summary()}"]
    if len(report.formats) > 1:
        lines += [f"{count:,} examples in the format {form}" for form, count in report.formats.items()]
    lines += _spread(report) + report.findings()
    if not report.has_losses:
        lines.append("no example is cut or dropped")
    if pack and not isinstance(rows, Stream):
        lines.append(f"packed into {len(dataset):,} packs")
    return _printable("\n  ".join(lines))


def preview(train: Any, eval: Any, tokenizer: Any, options: TextOptions, *, color: bool) -> str:
    """Describe what training would see. The tokens are cached, so the run itself then starts at once."""
    rows = as_rows(train)
    stop_tokens = tokenizer.convert_ids_to_tokens(choose_format(tokenizer, rows, options))
    ours = (name for name, text in templates.BUILT_IN.items() if tokenizer.get_chat_template().endswith(text))
    template = (
        "the recipe's" if options.chat_template else options.chat_template_path or next(ours, "the tokenizer's own")
    )
    sections = [
        _printable(f"template: {template}\nstop tokens: {' '.join(stop_tokens)}\nmax_length: {options.max_length}"),
        _account(rows, tokenizer, options, "train", options.packing),
        "eval: none" if eval is None else _account(as_rows(eval, "eval"), tokenizer, options, "eval", False),
        "Learned tokens are inside ⟦ ⟧.",
        *islice(_samples(rows, tokenizer, options, color), _MAX_FORMATS_SHOWN),
    ]
    return "\n\n".join(sections)

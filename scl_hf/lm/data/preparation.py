"""Tokenising a whole split: once and onto disk for a table, on the fly for a stream."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from scl_hf.data import Row, Rows, Stream, Table, as_rows
from scl_hf.data.cache import cached, code_version
from scl_hf.data.hashing import hash_bytes
from scl_hf.errors import InputError
from scl_hf.lm.data.control_tokens import keep_as_tokens
from scl_hf.lm.data.conversion import Converter
from scl_hf.lm.data.examples import TokenSequence
from scl_hf.lm.data.formats import choose_format
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.packing import STRATEGIES
from scl_hf.lm.data.pretokenized import is_prepared
from scl_hf.lm.data.report import PROMPT_TOO_LONG, Report
from scl_hf.lm.data.survey import HEAD_ROWS, batches, survey
from scl_hf.lm.data.workers import convert_all

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

logger = logging.getLogger(__name__)

_WRITE_TOKENS = 1 << 19
# A stream cannot be checked without reading it, so ours are remembered: whether each is packed, and its max_length.
_our_streams: "WeakKeyDictionary[Any, tuple[bool, int | None]]" = WeakKeyDictionary()


@dataclass(frozen=True)
class _Job:
    rows: Rows
    converter: Converter
    name: str
    capacity: int | None

    @property
    def features(self) -> Any:
        from datasets import Features, List, Value

        names = ["input_ids", "labels", *(["position_ids"] if self.capacity else [])]
        return Features({name: List(Value("int32")) for name in names})

    def examples(self, rows: Iterable[Row], report: Report, processes: int = 1) -> Iterator[dict[str, np.ndarray]]:
        def sequences() -> Iterator[TokenSequence]:
            for converted, batch_report in convert_all(self.converter, batches(rows), processes):
                report.add(batch_report)
                yield from converted

        if self.capacity:
            for pack in STRATEGIES[self.converter.options.packing_strategy](sequences(), self.capacity):
                ids, labels = map(np.concatenate, zip(*pack, strict=True))
                positions = np.concatenate([np.arange(len(sequence.input_ids), dtype=np.int32) for sequence in pack])
                yield {"input_ids": ids, "labels": labels, "position_ids": positions}
        else:
            yield from (sequence._asdict() for sequence in sequences())
        if not report.totals["sequences"]:
            fix = "Raise max_length." if report.events[PROMPT_TOO_LONG] else "An example needs an answer to learn."
            found = "; ".join(report.findings()) or "it has no examples"
            raise InputError(f"The {self.name} data has nothing to learn: {found}. {fix}")


def _log(name: str, report: Report) -> None:
    level = logging.WARNING if report.has_losses else logging.INFO
    logger.log(level, "%s", "\n  ".join([f"{name}: {report.summary()}", *report.findings()]))


def _write(examples: Iterator[dict[str, np.ndarray]], schema: Any, path: Path) -> None:
    import pyarrow as pa

    def flush() -> None:
        offsets = np.cumsum([0, *(len(example["input_ids"]) for example in pending)], dtype=np.int32)
        values = (np.concatenate([example[name] for example in pending]) for name in schema.names)
        writer.write_batch(pa.record_batch([pa.ListArray.from_arrays(offsets, v) for v in values], schema=schema))
        pending.clear()

    pending: list[dict[str, np.ndarray]] = []
    tokens = 0
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for example in examples:
            if tokens >= _WRITE_TOKENS:
                flush()
                tokens = 0
            pending.append(example)
            tokens += len(example["input_ids"])
        flush()


def _prepare_table(job: _Job, table: Table, tokenizer: Any) -> tuple["Dataset", Report]:
    from datasets import Dataset
    from datasets.utils import tqdm

    def build(folder: Path) -> None:
        report = Report()
        survey(table, options)
        with tqdm(iter(table), desc=f"Tokenising {job.name}", total=len(table), unit=" examples", delay=0.5) as rows:
            examples = job.examples(rows, report, options.dataset_num_proc or 1)
            _write(examples, job.features.arrow_schema, folder / "tokens.arrow")
        (folder / "report.json").write_text(report.to_json())

    options = job.converter.options
    key = [
        table.fingerprint(),
        job.capacity,
        [getattr(options, field.name) for field in fields(TextOptions) if field.name != "dataset_num_proc"],
        [
            hash_bytes([tokenizer.backend_tokenizer.to_str().encode()]),
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            job.converter.renderer.control_tokens.names,
        ],
        [code_version(Path(__file__).parent), version("transformers"), version("tokenizers")],
    ]
    folder = cached(key, build)
    return Dataset.from_file(str(folder / "tokens.arrow")), Report.from_json((folder / "report.json").read_text())


def _stream_examples(job: _Job) -> Iterator[dict[str, list[int]]]:
    report = Report()
    next_log = 10 * HEAD_ROWS
    for example in job.examples(job.rows, report):
        yield {name: column.tolist() for name, column in example.items()}
        # Training may stop long before the stream does.
        if report.totals["examples"] >= next_log:
            _log(f"{job.name}, so far", report)
            next_log *= 2
    _log(job.name, report)


def _prepare_stream(job: _Job) -> tuple["IterableDataset", Report]:
    from datasets import IterableDataset

    report = Report()
    for _ in job.examples(job.rows.head(HEAD_ROWS), report):
        pass
    stream = IterableDataset.from_generator(_stream_examples, job.features, gen_kwargs={"job": job})
    _our_streams[stream] = (job.capacity is not None, job.converter.options.max_length)
    return stream, report


def _check_options(options: TextOptions, pack: bool) -> None:
    if options.max_length is not None and options.max_length < 2:
        raise InputError(f"max_length is {options.max_length}. Give at least 2, or null for no limit.")
    if options.packing_strategy not in STRATEGIES:
        raise InputError(f"packing_strategy is {options.packing_strategy!r}. Use one of {', '.join(STRATEGIES)}.")
    if pack and options.max_length is None:
        raise InputError("packing fills packs of max_length tokens, so max_length cannot be null.")


def prepare(rows: Rows, tokenizer: Any, options: TextOptions, name: str, pack: bool) -> tuple[Any, Report]:
    """The report on a stream covers its first examples."""
    _check_options(options, pack)
    if not tokenizer.chat_template:
        choose_format(tokenizer, rows, options)
    # The options may be a whole TrainingArguments, which must not travel to other processes.
    options = TextOptions(**{field.name: getattr(options, field.name) for field in fields(TextOptions)})
    cut_at = None if pack and options.packing_strategy == "wrapped" else options.max_length
    job = _Job(rows, Converter(tokenizer, options, cut_at), name, options.max_length if pack else None)
    dataset, report = _prepare_stream(job) if isinstance(rows, Stream) else _prepare_table(job, rows, tokenizer)
    keep_as_tokens(tokenizer, report.taught_tokens)
    return dataset, report


def _needs_no_work(rows: Any, tokenizer: Any, max_length: int | None, pack: bool) -> bool:
    from datasets import Dataset, IterableDataset

    if isinstance(rows, IterableDataset):
        return _our_streams.get(rows) in ((True, max_length), (pack, max_length))
    is_table = isinstance(rows, Dataset)
    return is_table and (not pack or "position_ids" in rows.features) and is_prepared(rows, len(tokenizer), max_length)


def tokenize(
    rows: Any, tokenizer: Any, options: TextOptions, *, name: str = "train", pack: bool = False, log: bool = True
) -> "Dataset | IterableDataset":
    """Return `input_ids` and unshifted `labels`, and for packs `position_ids` that restart at each sequence."""
    if _needs_no_work(rows, tokenizer, options.max_length, pack):
        return rows
    split = as_rows(rows, name)
    dataset, report = prepare(split, tokenizer, options, name, pack)
    if log:
        _log(f"{name}, the first examples" if isinstance(split, Stream) else name, report)
    return dataset

"""Examples that arrive tokenised."""

from typing import Any

import numpy as np

from scl_hf.errors import InputError
from scl_hf.lm.data.cells import as_list, is_missing
from scl_hf.lm.data.examples import IGNORE, TokenSequence
from scl_hf.lm.data.options import TextOptions

TOKEN_COLUMNS = ("labels", "attention_mask", "completion_mask", "assistant_masks", "position_ids", "seq_lengths")


def _integers(value: Any, name: str) -> np.ndarray:
    items = as_list(value, name)
    if not set(map(type, items)) <= {int, bool, np.int32, np.int64} or max(map(abs, items), default=0) >= 2**31:
        raise InputError(f"{name} must be a flat list of whole numbers that fit in 32 bits.")
    return np.array(items, dtype=np.int32)


def read_tokens(values: dict[str, Any], options: TextOptions) -> list[TokenSequence]:
    """Apply the masks, remove the padding, and split a packed example into its sequences."""
    ids = _integers(values["input_ids"], "input_ids")
    given = {name: _integers(values[name], name) for name in TOKEN_COLUMNS if not is_missing(values.get(name))}
    for name, column in given.items():
        if (length := column.sum() if name == "seq_lengths" else len(column)) != len(ids):
            raise InputError(f"{name} covers {length} tokens, but input_ids has {len(ids)}. Make them match.")
    everywhere = np.ones(len(ids), dtype=bool)
    learned = given.get("assistant_masks", everywhere) != 0
    if options.completion_only_loss is not False:
        learned &= given.get("completion_mask", everywhere) != 0
    labels = np.where(learned, given.get("labels", ids), IGNORE).astype(np.int32)
    targets = np.flatnonzero(labels[:-1] != IGNORE)
    if (labels[targets] != ids[targets]).any() and (labels[targets] == ids[targets + 1]).all():
        raise InputError("labels are shifted by one token, and the model shifts them again. Align them with input_ids.")
    real = given.get("attention_mask", everywhere) != 0
    starts = given.get("position_ids", everywhere) == 0
    if "seq_lengths" in given:
        starts = np.isin(np.arange(len(ids)), np.cumsum(given["seq_lengths"]))
    cuts = np.flatnonzero(starts[real][1:]) + 1
    return [TokenSequence(*pair) for pair in zip(np.split(ids[real], cuts), np.split(labels[real], cuts), strict=True)]


def check_vocabulary(sequence: TokenSequence, size: int) -> None:
    for name, ids in (("input_ids", sequence.input_ids), ("labels", sequence.labels[sequence.labels != IGNORE])):
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise InputError(
                f"{name} holds {outside[0]}, but the vocabulary ends at {size - 1}. "
                "Tokenise the data with this model's tokenizer."
            )


def is_prepared(dataset: Any, vocabulary_size: int, max_length: int | None) -> bool:
    """Whether preparing this `datasets.Dataset` would have nothing to change. It is checked in bulk."""
    from datasets import List, Value

    columns = set(dataset.column_names)
    if columns - {"position_ids"} != {"input_ids", "labels"} or dataset.format["type"] or not len(dataset):
        return False
    if any(feature != List(Value("int32")) for feature in dataset.features.values()):
        return False
    for batch in dataset.with_format("arrow").iter(1024):
        lists = {name: batch[name].combine_chunks() for name in columns}
        lengths = np.asarray(lists["input_ids"].value_lengths())
        if any(c.null_count or c.flatten().null_count or (lengths != c.value_lengths()).any() for c in lists.values()):
            return False
        if lengths.min() < 2 or lengths.max() > (max_length or lengths.max()):
            return False
        flat = {name: np.asarray(column.flatten()) for name, column in lists.items()}
        starts, learned = np.cumsum(lengths) - lengths, flat["labels"] != IGNORE
        if "position_ids" in flat and (flat["position_ids"][starts].any() or learned[flat["position_ids"] == 0].any()):
            return False
        ids = np.concatenate([flat["input_ids"], flat["labels"][learned]])
        if learned[starts].any() or not np.logical_or.reduceat(learned, starts).all():
            return False
        if ids.min() < 0 or ids.max() >= vocabulary_size:
            return False
    return True

"""From a recipe's data keys to its training and evaluation examples."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from scl_hf.data.columns import Wanted
from scl_hf.data.locations import Location, Splits, find_splits, listed
from scl_hf.data.options import DataOptions
from scl_hf.data.rows import Part, Rows, Stream, Table
from scl_hf.data.sampling import hold_out, mixed, sample, subset
from scl_hf.data.sources import FileSource
from scl_hf.data.split_names import find_split, split_of
from scl_hf.errors import InputError

logger = logging.getLogger(__name__)


def _check_sizes(options: DataOptions) -> None:
    size = options.eval_size
    if size is not None and not (0 <= size < 1 or (size >= 1 and float(size).is_integer())):
        raise InputError(f"eval_size is {size}. Give a share below 1, a whole number of examples, or 0 for none.")
    for key in ("max_train_samples", "max_eval_samples"):
        if (count := getattr(options, key)) is not None and count < 1:
            raise InputError(f"{key} is {count}. Give at least 1, or leave it unset to use every example.")


def _locations(options: DataOptions) -> list[Location]:
    if bool(options.dataset_name) == bool(options.datasets):
        raise InputError("Set either dataset_name (a file, folder, glob or hub id) or datasets (a mixture).")
    common = {"name": options.dataset_config, "split": options.dataset_train_split}
    entries = options.datasets or [{"path": str(path), **common} for path in listed(options.dataset_name)]
    keys = [field.name for field in fields(Location)]
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or "path" not in entry or entry.keys() - keys:
            raise InputError(f"datasets, entry {number}: {entry} needs a path, and may have {', '.join(keys[1:])}.")
    return [Location(**{**entry, "path": str(entry["path"])}) for entry in entries]


def _open(location: Location, splits: Splits, spec: str, streaming: bool) -> list[Part]:
    """The parts of a split such as `train` or `train[:10%]+test`."""
    from datasets import ReadInstruction

    parts: list[Part] = []
    for term in spec.replace(" ", "").split("+"):
        name = term.partition("[")[0]
        if name not in splits:
            raise InputError(f"{location.path} has no split {name!r}. Name one that it has: {', '.join(splits)}.")
        table = Table([Part(source, columns=location.columns) for source in splits[name]()])
        for part in table.parts:
            if (first := next(iter(part.source), None)) is None:
                raise InputError(f"{part.source.name} has no rows. Add some, or leave it out.")
            if missing := set(location.columns or ()) - first.values.keys():
                raise InputError(f"{first.place} has no column {min(missing)!r}. Correct `columns` in the mixture.")
        if term != name:
            if streaming or not re.fullmatch(r"[^[]+\[(-?[\d_]+%?)?:(-?[\d_]+%?)?\]", term):
                raise InputError(f"Cannot take {term!r}. Write a slice like train[:500] or train[:10%], unstreamed.")
            try:
                (bounds,) = ReadInstruction.from_spec(term).to_absolute({name: len(table)})
            except ValueError as error:
                raise InputError(f"Cannot take {term!r} of {location.path}: {error}") from None
            table = table.select(np.arange(bounds.from_, bounds.to))
        parts += table.parts
    return parts


def _evaluation_split(splits: Splits, options: DataOptions, selecting: bool, training: str = "") -> str | None:
    named = options.dataset_test_split
    # Recipes written for TRL carry its default, "test", whether or not the data has such a split.
    if named and (named != "test" or named in splits):
        if selecting and not options.test_as_validation and "test" in map(split_of, named.split("+")):
            raise InputError(
                f"dataset_test_split is {named}, and a test split must not select the checkpoint. Remove that key, "
                "or set test_as_validation: true if this split is in fact for validation."
            )
        return named
    others = [name for name in splits if name not in re.findall(r"[\w.-]+", training)]
    validation, test = find_split("validation", others), find_split("test", others)
    if test and not validation and not options.test_as_validation:
        logger.info("The split %s is kept for the final scores. Set test_as_validation to evaluate on it.", test)
    return validation or (test if options.test_as_validation else None)


def _named_evaluation(options: DataOptions, wanted: Wanted, selecting: bool) -> list[list[Part]]:
    strands = []
    for path in map(str, listed(options.eval_dataset_name)):
        location = Location(path=path, name=options.dataset_config if path in listed(options.dataset_name) else None)
        splits = find_splits(location, options.dataset_streaming, wanted)
        split = next(iter(splits)) if len(splits) == 1 else _evaluation_split(splits, options, selecting)
        if split is None:
            raise InputError(
                f"eval_dataset_name: {path} has no validation split, only {', '.join(splits)}. "
                "Name one with dataset_test_split."
            )
        strands.append(_open(location, splits, split, options.dataset_streaming))
    return strands


def _without_files(parts: list[Part], others: Sequence[Sequence[Part]]) -> list[Part]:
    """A folder or glob of training files often takes in the evaluation file too."""

    def file(part: Part) -> str | None:
        return os.path.realpath(part.source.path) if isinstance(part.source, FileSource) else None

    taken = {file(part) for strand in others for part in strand} - {None}
    return [part for part in parts if file(part) not in taken] or parts


def _joined(strands: Sequence[Sequence[Part]], streaming: bool) -> Rows:
    return Stream(strands) if streaming else Table([part for strand in strands for part in strand])


def _in_proportion(strands: list[list[Part]], locations: list[Location], seed: int) -> list[list[Part]]:
    fractions = [location.fraction for location in locations if isinstance(location.fraction, int | float)]
    if len(fractions) < len(locations) or min(fractions) < 0 or not any(fractions):
        raise InputError("datasets: give every entry a fraction, or none. They are numbers from 0 up, not all 0.")
    return [list(table.parts) for table in mixed([Table(strand) for strand in strands], fractions, seed)]


def _weighted(parts: list[Part], location: Location, streaming: bool, seed: int) -> list[Part]:
    if location.weight in (None, 1):
        return parts
    if (
        streaming
        or location.fraction is not None
        or not (isinstance(location.weight, float | int) and 0 <= location.weight < 1)
    ):
        raise InputError(
            f"{location.path} has the weight {location.weight}. Give the share of its examples to use, from 0 to 1, "
            "with neither a fraction nor dataset_streaming."
        )
    return list(sample(table := Table(parts), int(location.weight * len(table)), seed).parts)


def _warn_of_overlap(train: Table, evaluation: Table) -> None:
    if len(shared := np.flatnonzero(np.isin(evaluation.row_hashes(), train.row_hashes()))):
        logger.warning(
            "The training data also holds %s of the %s evaluation examples (first: %s), so the held-out loss will look "
            "too good. Remove them from one of the two.",
            len(shared),
            len(evaluation),
            next(iter(evaluation.select(shared[:1]))).place,
        )


def load_one_split(name: str, config: str | None, split: str | None, wanted: Wanted) -> Table:
    """All examples of `split`, in order. Unset, it is the data set's only split, or else its test split."""
    location = Location(path=name, name=config)
    splits = find_splits(location, False, wanted)
    split = split or (next(iter(splits)) if len(splits) == 1 else find_split("test", splits))
    if split is None:
        raise InputError(f"{name} has no test split, only {', '.join(splits)}. Name one of them, or one file.")
    return Table(_open(location, splits, split, False))


def load_splits(
    options: DataOptions, seed: int, wanted: Wanted = (), *, selecting: bool = False
) -> tuple[Rows, Rows | None]:
    """The training examples, and those for evaluation if there are any, by which a run may be `selecting` weights."""
    _check_sizes(options)
    locations, streaming = _locations(options), options.dataset_streaming
    named = _named_evaluation(options, wanted, selecting)
    training, evaluation = [], list(named)
    for location in locations:
        splits = find_splits(location, streaming, [location.columns] if location.columns else wanted)
        parts = _without_files(_open(location, splits, location.split, streaming), named)
        training.append(_weighted(parts, location, streaming, seed))
        if not named and (split := _evaluation_split(splits, options, selecting, location.split)):
            evaluation.append(_open(location, splits, split, streaming))
    if any(location.fraction is not None for location in locations):
        if streaming:
            raise InputError("datasets: a fraction needs each source's size, so it cannot go with dataset_streaming.")
        training = _in_proportion(training, locations, seed)

    train = _joined(training, streaming)
    if not any(train.head(1)):
        raise InputError("The training split has no examples. Check its slice.")
    held: Rows | None
    if evaluation:
        if not any(evaluation):
            raise InputError("The evaluation split has no examples. Check its slice.")
        held = _joined(evaluation, streaming)
        logger.info("Evaluating on %s", ", ".join(part.source.name for strand in evaluation for part in strand))
    else:
        train, held = hold_out(train, options.eval_size, seed)
    train = subset(train, options.max_train_samples, seed)
    if held is not None:
        held = subset(held, options.max_eval_samples, seed)
    if evaluation and isinstance(train, Table) and isinstance(held, Table):
        _warn_of_overlap(train, held)
    # The trainer shuffles a table, but reads a stream as it comes.
    return replace(train, shuffle_seed=seed) if isinstance(train, Stream) else train, held

"""The images that a recipe asks for: in class folders or in tables, and with labels hidden for an experiment."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from scl_hf.data.image_tables import IMAGE_COLUMNS, is_image_folder, stored_rows
from scl_hf.data.locations import Location, find_splits
from scl_hf.data.named_splits import NamedSplits, SplitOptions
from scl_hf.data.options import option
from scl_hf.data.sources import ArrowSource, FileSource, Source
from scl_hf.data.spelling import MISSING, check_spellings, clean_name
from scl_hf.data.split_names import split_of
from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.examples import LABEL_COLUMNS, ImageSet, declared_names
from scl_hf.tasks.tcssl.folders import UNLABELLED, folder_labels

logger = logging.getLogger(__name__)

# Unasked, this share of the labelled images is held out, but only if the rarest class has so many.
HELD_OUT_SHARE, PLENTY = 0.1, 50

Splits = dict[str, Callable[[], ImageSet]]


@dataclass(kw_only=True)
class ImageOptions(SplitOptions):
    eval_size: float | None = option(  # type: ignore[assignment]
        None, f"The share or number of labels held out; 0 for none. Unset: a tenth if each class has {PLENTY}, else 0."
    )
    unlabelled_dataset_name: str | None = option(None, "More images, whose labels, if any, are not read.")
    labelled_samples: int | None = option(None, "Keep only so many labels, equally many a class, and hide the rest.")

    def __post_init__(self) -> None:
        if (self.eval_size or 0) < 0:
            raise InputError(f"eval_size must be a share or a number, or 0 for none, not {self.eval_size}.")

    @property
    def spares_scarce_labels(self) -> bool:
        return self.eval_size is None


class LabelledSplits(NamedSplits[ImageSet]):
    """The validation split may be empty."""

    def _side(self, examples: ImageSet, size: float | None, *, held_out: bool) -> ImageSet:
        if size is None:
            size = HELD_OUT_SHARE * (min(Counter(item.label for item in examples.items).values()) >= PLENTY)
        if not size:
            return replace(examples, items=[]) if held_out else examples
        return super()._side(examples, size, held_out=held_out)


class ImageData:
    """Opens each split once."""

    def __init__(self, options: ImageOptions, processor: Any) -> None:
        self.options, self.splits = options, cache(partial(_splits, processor=processor))
        self.labelled = LabelledSplits(options, self._labelled_splits)

    def _labelled_splits(self, name: str, config: str | None) -> Splits:
        def of(key: str, opener: Callable[[], ImageSet]) -> ImageSet:
            if not len(images := opener().where(labelled=True)):
                raise InputError(
                    f"{name}: no image of the {key} split has a label. Use a folder a class, or a column named label."
                )
            return images

        found = self.splits(name, config).items()
        return {key: partial(of, key, opener) for key, opener in found if not UNLABELLED.search(key)}

    def training(self, seed: int) -> ImageSet:
        options, train = self.options, self.labelled.load("train")
        if options.labelled_samples is not None:
            train = _hide(train, options.labelled_samples, seed)
        splits = self.splits(options.dataset_name, options.dataset_config)
        more = [item for key in splits if UNLABELLED.search(key) for item in splits[key]().items]
        more += splits[options.dataset_train_split]().where(labelled=False).items
        if options.unlabelled_dataset_name:
            others = self.splits(options.unlabelled_dataset_name, None)
            more += [item for key in others if split_of(key) == "train" for item in others[key]().items]
        return replace(train, items=train.items + [replace(item, label=None) for item in more])


def class_names(images: ImageSet) -> list[str]:
    labels = {str(item.label) for item in images.items if item.label is not None}
    names = images.class_names or sorted(labels, key=lambda name: (int(name) if name.isdecimal() else -1, name))
    if len(names) < 2:
        raise InputError(
            f"There is only the class {names[0]!r}. Give a folder for each class, or a column named label."
        )
    check_spellings([] if images.class_names else names, "The classes")
    return names


def _hide(images: ImageSet, count: int, seed: int) -> ImageSet:
    members = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(images)):
        members[images.items[index].label].append(index)
    each, rest = divmod(count, len(members))
    most = min(map(len, members.values()))
    if rest or not 0 < each <= most:
        raise InputError(
            f"labelled_samples must be a multiple of the {len(members)} classes, up to {most * len(members)}."
        )
    kept = {index for indices in members.values() for index in indices[:each]}
    return replace(images, items=[replace(item, hidden=index not in kept) for index, item in enumerate(images.items)])


def _splits(name: str, config: str | None, processor: Any) -> Splits:
    def of_files(labels: dict[Path, str | None]) -> ImageSet:
        return ImageSet.of(list(labels), list(labels.values()), list(map(str, labels)), processor)

    def of_tables(sources: Callable[[], list[Source]]) -> ImageSet:
        parts = [_of_table(source, processor) for source in sources()]
        return ImageSet(
            [item for part in parts for item in part.items],
            next(filter(None, (part.class_names for part in parts)), None),
        )

    if is_image_folder(name):
        return {key: cache(partial(of_files, files)) for key, files in folder_labels(Path(name).expanduser()).items()}
    tables = find_splits(Location(path=name, name=config), False, list(product(IMAGE_COLUMNS, LABEL_COLUMNS)))
    return {key: cache(partial(of_tables, sources)) for key, sources in tables.items()}


def _of_table(source: Source, processor: Any) -> ImageSet:
    from datasets import Features
    from pyarrow.parquet import read_schema

    features = source.dataset.features if isinstance(source, ArrowSource) else {}
    if isinstance(source, FileSource) and source.format == ".parquet":
        features = Features.from_arrow_schema(read_schema(source.path))
    rows = stored_rows([source], {"image": IMAGE_COLUMNS}, {"label": LABEL_COLUMNS})
    labels = [None] * len(rows) if UNLABELLED.search(Path(source.name).name) else rows["label"][:]
    labels = [label and clean_name(label) for label in labels]
    if missing := {label for label in labels if label and MISSING.fullmatch(label)}:
        logger.info("%s: %s counts as no label. Rename it if it is a class.", source.name, ", ".join(sorted(missing)))
    labels = [None if label in missing else label for label in labels]
    return ImageSet.of(rows["image"], labels, rows["place"][:], processor, declared_names(features))

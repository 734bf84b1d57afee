"""The pictures that a recipe asks for: in class folders or in tables, and with labels hidden for an experiment."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from scl_hf.data.image_tables import IMAGE_COLUMNS, stored_rows
from scl_hf.data.images import image_files, is_image_folder
from scl_hf.data.locations import SPLIT_FOLDER, Location, find_splits, split_of
from scl_hf.data.named_splits import SplitOptions, load_split
from scl_hf.data.options import option
from scl_hf.data.sources import ArrowSource, FileSource, Source
from scl_hf.errors import InputError
from scl_hf.tcssl.pictures import LABEL_COLUMNS, Pictures

UNLABELLED = re.compile(r"unlabell?ed|unsup(ervised)?", re.IGNORECASE)

Splits = dict[str, Callable[[], Pictures]]


@dataclass(kw_only=True)
class PictureOptions(SplitOptions):
    unlabelled_dataset_name: str | None = option(None, "More pictures, whose labels, if any, are not read.")
    labelled_samples: int | None = option(None, "Keep only so many labels, equally many a class, and hide the rest.")


class PictureData:
    """Opens each split once."""

    def __init__(self, options: PictureOptions, processor: Any) -> None:
        self.options, self.splits = options, cache(partial(_splits, processor=processor))

    def labelled(self, split: str) -> Pictures:
        def of(name: str, key: str, opener: Callable[[], Pictures]) -> Pictures:
            if not len(pictures := opener().where(labelled=True)):
                raise InputError(
                    f"{name}: no picture of the {key} split has a label. Use a folder a class, or a column named label."
                )
            return pictures

        def splits(name: str, config: str | None) -> Splits:
            found = self.splits(name, config).items()
            return {key: partial(of, name, key, opener) for key, opener in found if not UNLABELLED.fullmatch(key)}

        return load_split(self.options, split, splits)

    def training(self, seed: int) -> Pictures:
        options, train = self.options, self.labelled("train")
        if options.labelled_samples is not None:
            train = _hide(train, options.labelled_samples, seed)
        splits = self.splits(options.dataset_name, options.dataset_config)
        more = [item for key in splits if UNLABELLED.fullmatch(key) for item in splits[key]().items]
        more += splits[options.dataset_train_split]().where(labelled=False).items
        if options.unlabelled_dataset_name:
            others = self.splits(options.unlabelled_dataset_name, None)
            more += [item for key in others if split_of(Path(key)) == "train" for item in others[key]().items]
        return replace(train, items=train.items + [replace(item, label=None) for item in more])


def class_names(pictures: Pictures) -> list[str]:
    labels = {str(item.label) for item in pictures.items if item.label is not None}
    names = pictures.class_names or sorted(labels, key=lambda name: (int(name) if name.isdecimal() else -1, name))
    if len(names) < 2:
        raise InputError(
            f"There is only the class {names[0]!r}. Give a folder for each class, or a column named label."
        )
    return names


def _hide(pictures: Pictures, count: int, seed: int) -> Pictures:
    members = defaultdict(list)
    for index in np.random.default_rng(seed).permutation(len(pictures)):
        members[pictures.items[index].label].append(index)
    each, rest = divmod(count, len(members))
    if rest or not 0 < each <= (most := min(map(len, members.values()))):
        most = min(map(len, members.values()))
        raise InputError(
            f"labelled_samples must be a multiple of the {len(members)} classes, up to {most * len(members)}."
        )
    kept = {index for indices in members.values() for index in indices[:each]}
    return replace(
        pictures, items=[replace(item, hidden=index not in kept) for index, item in enumerate(pictures.items)]
    )


def _splits(name: str, config: str | None, processor: Any) -> Splits:
    if is_image_folder(name):
        found = _folder_splits(Path(name).expanduser()).items()
        return {
            key: cache(partial(Pictures.of, [*files], [*files.values()], [*map(str, files)], processor))
            for key, files in found
        }
    tables = find_splits(Location(path=name, name=config), streaming=False).items()
    return {key: cache(partial(_of_table, sources, processor)) for key, sources in tables}


def _folder_splits(root: Path) -> dict[str, dict[Path, str | None]]:
    """Each file's class is its first folder below the split's. Without folders in it, `train` is a class."""
    paths = {path: path.relative_to(root).parts[:-1] for path in image_files([root])}
    by_split = any(len(folders) > 1 and SPLIT_FOLDER.fullmatch(folders[0]) for folders in paths.values())
    splits: dict[str, dict[Path, str | None]] = defaultdict(dict)
    for path, folders in paths.items():
        split = "train"
        if by_split and folders and not UNLABELLED.fullmatch(folders[0]):
            if not SPLIT_FOLDER.fullmatch(folders[0]):
                raise InputError(f"{root / folders[0]} is none of train, validation, test and unlabelled. Move it.")
            split, folders = split_of(Path(folders[0])), folders[1:]
        if folders and re.fullmatch("(?i)labell?ed", folders[0]):
            folders = folders[1:]
        splits[split][path] = folders[0] if folders and not UNLABELLED.fullmatch(folders[0]) else None
    return splits


def _of_table(sources: Callable[[], list[Source]], processor: Any) -> Pictures:
    opened = sources()
    rows, names = (
        stored_rows(lambda: opened, {"image": IMAGE_COLUMNS}, {"label": LABEL_COLUMNS}),
        _declared_names(opened[0]),
    )
    # A column of numbers with gaps is often stored as floats.
    labels = [label and re.sub(r"^(-?\d+)\.0$", r"\1", label.strip()) for label in rows["label"][:]]
    by_number = {str(number): name for number, name in enumerate(names or [])}
    pictures = Pictures.of(
        rows["image"], [by_number.get(label, label) for label in labels], rows["place"][:], processor
    )
    return replace(pictures, class_names=names)


def _declared_names(source: Source) -> list[str] | None:
    from datasets import Features
    from pyarrow.parquet import read_schema

    features = source.dataset.features if isinstance(source, ArrowSource) else {}
    if isinstance(source, FileSource) and source.format == ".parquet":
        features = Features.from_arrow_schema(read_schema(source.path))
    return next((getattr(features[name], "names", None) for name in LABEL_COLUMNS if name in features), None)

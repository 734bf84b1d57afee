"""The splits and the classes that a recipe asks for."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, product
from pathlib import Path

from scl_hf.data.csv_reader import read_csv
from scl_hf.data.image_tables import IMAGE_COLUMNS, is_image_folder, stored_rows
from scl_hf.data.locations import Location, find_splits
from scl_hf.data.named_splits import NamedSplits, SplitOptions
from scl_hf.data.options import option
from scl_hf.data.sources import Source
from scl_hf.errors import InputError
from scl_hf.tasks.segmentation.folders import complete, folder_pairs
from scl_hf.tasks.segmentation.pairs import MASK_COLUMNS, Pairs

logger = logging.getLogger(__name__)

ADE_CLASSES, NAMED_CLASSES = "objectInfo150.txt", "id2label.json"
UNLABELLED_NAMES = ("unlabelled", "unlabeled", "void", "ignore")


@dataclass(kw_only=True)
class PairOptions(SplitOptions):
    class_names: list[str] | None = option(None, "In the order of their values, leaving out the unlabelled one.")
    unlabelled_index: int | None = option(None, "The mask value that is no class; -1 for none. Unset: by the data.")


def pair_splits(options: PairOptions) -> NamedSplits[Pairs]:
    return NamedSplits(options, _splits)


def _splits(name: str, config: str | None) -> dict[str, Callable[[], Pairs]]:
    def of_files(pairs: list[dict[str, str]]) -> Pairs:
        return Pairs(complete(pairs))

    def of_table(sources: Callable[[], list[Source]]) -> Pairs:
        return Pairs(stored_rows(sources(), {"image": IMAGE_COLUMNS, "mask": MASK_COLUMNS}, {}))

    if is_image_folder(name):
        return {split: partial(of_files, pairs) for split, pairs in folder_pairs(Path(name).expanduser()).items()}
    splits = find_splits(Location(path=name, name=config), False, list(product(IMAGE_COLUMNS, MASK_COLUMNS)))
    return {split: partial(of_table, sources) for split, sources in splits.items()}


def find_classes(options: PairOptions, *splits: Pairs) -> tuple[dict[int, str], int]:
    """Each class's value and name, and the unlabelled value: from the recipe, a list in the folder, or the masks."""
    listed = listed_classes(options.dataset_name)
    unlabelled = options.unlabelled_index
    if unlabelled is None:
        named = (value for value, name in listed.items() if name.lower() in UNLABELLED_NAMES)
        unlabelled = next(named, -1 if 255 in listed else 255)
    if options.class_names:
        listed = dict(zip((value for value in count() if value != unlabelled), options.class_names, strict=False))
    names = listed or {value: str(value) for value in sorted(splits[0].pixels())}
    classes = {value: name for value, name in names.items() if value != unlabelled}
    if len(classes) < 2:
        raise InputError(
            f"{options.dataset_name}: besides the unlabelled value {unlabelled} there is only {list(classes)}. "
            f"If {unlabelled} is a class, as in black and white masks, set unlabelled_index: -1."
        )
    if (
        not listed
        and options.unlabelled_index is None
        and unlabelled in names
        and max(classes) - min(classes) >= len(classes)
    ):
        raise InputError(
            f"{options.dataset_name}: the masks hold the values {str(list(names))[1:-1]:.80}, so 255 may be a class. "
            "Set unlabelled_index to -1 if it is, else to 255. Masks resized with smoothing have stray values."
        )
    if listed.get(unlabelled, "void").lower() not in UNLABELLED_NAMES:
        logger.warning("unlabelled_index is %s, so the class %r is left out.", unlabelled, listed[unlabelled])
    if not listed:
        logger.info("The classes are the masks' values, %s, and %s is unlabelled.", list(classes), unlabelled)
    check_names(options, classes)
    for pairs in splits:
        pairs.check_values(classes, unlabelled)
    return classes, unlabelled


def check_names(options: PairOptions, classes: dict[int, str]) -> None:
    """Refuse evaluation data whose own list gives a value another name."""
    source = options.eval_dataset_name or options.dataset_name
    for value, name in ({} if options.class_names else listed_classes(source)).items():
        if classes.get(value, name).casefold() not in (name.casefold(), str(value)):
            raise InputError(f"{source} calls the value {value} {name!r}, not {classes[value]!r}. Number them alike.")


def listed_classes(name: str) -> dict[int, str]:
    """From the list in a data set's folder, or beside its file."""
    given = Path(name).expanduser()
    folder = given.parent if given.is_file() else given
    path = next((folder / name for name in (NAMED_CLASSES, ADE_CLASSES) if (folder / name).is_file()), None)
    try:
        if path is None:
            return {}
        if path.name == NAMED_CLASSES:
            return {int(value): str(name) for value, name in json.loads(path.read_bytes()).items()}
        rows = (row for _, row in read_csv(str(path), [("Idx", "Name")]))
        return {0: "unlabelled"} | {int(row["Idx"]): row["Name"].split(",")[0] for row in rows}
    except (ValueError, AttributeError, KeyError) as error:
        raise InputError(f"{path} must give each mask value a name ({error}). Correct or remove it.") from None

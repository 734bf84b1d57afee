"""Photos with their masks: opening them, and checking them all before training."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from torch.utils.data import Subset

from scl_hf.data.hashing import hash_bytes
from scl_hf.data.image_tables import IMAGE_COLUMNS, find_column
from scl_hf.data.images import ImageSource, name_of, open_photo, opened
from scl_hf.errors import InputError
from scl_hf.tasks.segmentation.config import LARGEST_VALUE

MASK_COLUMNS = ("annotation", "mask", "label", "labels", "segmentation", "segmentation_mask", "label_map")


def open_mask(source: ImageSource, name: str) -> np.ndarray:
    """The value of each pixel. That of a palette image is its index, not its colour."""
    with opened(source, name) as stored:
        if stored.format == "JPEG":
            raise InputError(f"{name} is a JPEG, whose compression changes class values. Save masks as PNG.")
        image = ImageOps.exif_transpose(stored)
        values = np.asarray(image)
    if values.ndim == 3:
        if image.mode not in ("LA", "PA") and np.ptp(values[..., :3], axis=2).any():
            raise InputError(f"{name} is a colour mask. Save it as a grey or palette PNG of class indices.")
        values = values[..., 0]
    if values.dtype.kind == "f" or not 0 <= values.min() <= values.max() <= LARGEST_VALUE:
        raise InputError(f"{name} must hold whole numbers from 0 to {LARGEST_VALUE}. Save it as an 8-bit PNG.")
    return values.astype(np.int16)


class Facts(NamedTuple):
    name: str
    size: tuple[int, int]
    pixels: dict[int, int]  # by mask value
    hash: str


@dataclass(eq=False)
class Pairs:
    """`rows` give a photo and a mask each, and perhaps the `place` to name in a message."""

    rows: Any
    image_column: str = "image"
    mask_column: str = "mask"

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, indices: np.ndarray) -> "Pairs":
        pairs = replace(self, rows=Subset(self.rows, indices.tolist()))
        if "facts" in vars(self):
            pairs.facts = [self.facts[index] for index in indices]
        return pairs

    def hashes(self) -> np.ndarray:
        return np.array([facts.hash for facts in self.facts])

    def open(self, index: int) -> tuple[Image.Image, np.ndarray, str]:
        row = self.rows[index]
        place = row.get("place") or f"Row {index + 1}"
        image, mask = (row.get(column) for column in (self.image_column, self.mask_column))
        photo = open_photo(image, name_of(image, f"{place}: the image"))
        values = open_mask(mask, name := name_of(mask, f"{place}: the mask"))
        if values.shape[::-1] != photo.size:
            turned = " The photo counts as its EXIF tag turns it." if values.shape == photo.size else ""
            raise InputError(
                f"{name} is {values.shape[1]} × {values.shape[0]} pixels, and its image {photo.width} × "
                f"{photo.height}.{turned} Make them match."
            )
        return photo, values, name

    def _facts(self, index: int) -> Facts:
        photo, values, name = self.open(index)
        counts = np.bincount(values.ravel())
        pixels = {int(value): int(counts[value]) for value in np.flatnonzero(counts)}
        return Facts(name, photo.size, pixels, hash_bytes([photo.tobytes(), values.tobytes()]))

    @cached_property
    def facts(self) -> list[Facts]:
        """Decodes every pair once, so this is the check."""
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(self._facts, range(len(self))))

    def pixels(self) -> Counter[int]:
        return sum((Counter(facts.pixels) for facts in self.facts), Counter())

    def check_values(self, classes: Mapping[int, str], unlabelled: int) -> None:
        for facts in self.facts:
            if stray := facts.pixels.keys() - classes.keys() - {unlabelled}:
                raise InputError(
                    f"{facts.name} holds the value {min(stray)}, but the {len(classes)} classes run from "
                    f"{min(classes)} to {max(classes)} and do not include it. If it marks unlabelled pixels, set "
                    f"unlabelled_index: {min(stray)}. If it is a class, list it in class_names."
                )
        if all(facts.pixels.keys() <= {unlabelled} for facts in self.facts):
            raise InputError(f"No pixel is labelled in {self.facts[0].name} or the others. Check unlabelled_index.")


def as_pairs(dataset: Any) -> Pairs:
    """From a list of dicts or a `datasets.Dataset`, with paths or PIL images."""
    if isinstance(dataset, Pairs):
        return dataset
    if not (hasattr(dataset, "__len__") and len(dataset) and isinstance(dataset[0], Mapping)):
        raise InputError("Give a list or a data set of known length, with an image and a mask in each row.")
    return Pairs(dataset, *(find_column(dataset[0], names, "Row 1") for names in (IMAGE_COLUMNS, MASK_COLUMNS)))

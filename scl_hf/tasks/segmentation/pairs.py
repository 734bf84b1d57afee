"""Images with their masks: opening them, and checking them all before training."""

import os
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Subset

from scl_hf.data.columns import find_column
from scl_hf.data.hashing import hash_bytes
from scl_hf.data.image_tables import IMAGE_COLUMNS
from scl_hf.data.images import LARGE, ImageSource, full_size, name_of, open_image, opened, upright
from scl_hf.errors import InputError
from scl_hf.tasks.segmentation.config import LARGEST_VALUE

MASK_COLUMNS = ("annotation", "mask", "label", "labels", "segmentation", "segmentation_mask", "label_map")


def _lossy_format(image: Image.Image) -> str | None:
    if image.format == "WEBP" and (file := getattr(image, "fp", None)):
        file.seek(0)
        return None if b"VP8L" in file.read() else "a lossy WebP"  # the name of the lossless chunk
    if image.format in ("JPEG", "MPO") or "jpeg" in str(image.info.get("compression")):
        return "a JPEG"
    return "an AVIF" if image.format == "AVIF" else None


def open_mask(source: ImageSource, name: str) -> np.ndarray:
    """The value of each pixel. That of a palette image is its index, not its colour."""
    with opened(source, name) as stored:
        if stored.width * stored.height > LARGE:
            raise InputError(f"{name} has more than {LARGE:,} pixels. Cut it and its image into tiles, or shrink them.")
        if lossy := _lossy_format(stored):
            raise InputError(f"{name} is {lossy}, whose compression changes class values. Save masks as PNG.")
        image = upright(stored, in_place=stored is not source)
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
    """`examples` give an image and a mask each, and perhaps the `place` to name in a message."""

    examples: Any
    image_column: str = "image"
    mask_column: str = "mask"

    def __len__(self) -> int:
        return len(self.examples)

    def subset(self, indices: np.ndarray) -> "Pairs":
        pairs = replace(self, examples=Subset(self.examples, indices.tolist()))
        if "facts" in vars(self):
            pairs.facts = [self.facts[index] for index in indices]
        return pairs

    def hashes(self) -> np.ndarray:
        return np.array([facts.hash for facts in self.facts])

    def open(self, index: int) -> tuple[Image.Image, np.ndarray, str]:
        example = self.examples[index]
        place = example.get("place") or f"Example {index + 1}"
        source, mask = (example.get(column) for column in (self.image_column, self.mask_column))
        values = open_mask(mask, name := name_of(mask, f"{place}: the mask"))
        image = open_image(source, name_of(source, f"{place}: the image"))
        width, height = full_size(image)
        if values.shape != (height, width):
            turned = " The image counts as its EXIF tag turns it." if values.shape == (width, height) else ""
            raise InputError(
                f"{name} is {values.shape[1]} × {values.shape[0]} pixels, and its image {width} × "
                f"{height}.{turned} Make them match."
            )
        return image, values, name

    def _facts(self, index: int) -> Facts:
        image, values, name = self.open(index)
        counts = torch.from_numpy(values.ravel()).bincount().numpy()  # NumPy's would first widen every value
        pixels = {int(value): int(counts[value]) for value in np.flatnonzero(counts)}
        return Facts(name, image.size, pixels, hash_bytes([image.tobytes(), values.tobytes()]))

    @cached_property
    def facts(self) -> list[Facts]:
        """Decodes every pair once, so this is the check."""
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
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
        raise InputError("Give a list or a data set of known length, with an image and a mask in each example.")
    image, mask = (find_column(dataset[0], names, "Example 1") for names in (IMAGE_COLUMNS, MASK_COLUMNS))
    if getattr(getattr(dataset, "features", {}).get(mask), "decode", False):
        # Only its bytes show that a WebP is lossy.
        dataset = dataset.cast_column(mask, replace(dataset.features[mask], decode=False))
    return Pairs(dataset, image, mask)

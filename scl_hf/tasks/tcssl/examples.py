"""A set of images with their labels, as the trainer reads it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from scl_hf.data.columns import find_column, value_in
from scl_hf.data.hashing import hash_bytes, hash_values
from scl_hf.data.image_tables import IMAGE_COLUMNS
from scl_hf.data.images import ImageSource, name_of
from scl_hf.data.spelling import plain_integer
from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.pixels import stored_pixels
from scl_hf.training.model import IGNORE

LABEL_COLUMNS = ("label", "labels", "fine_label", "class")
NO_LABEL = ("", "-1", "nan", "n/a", "?", "unlabelled", "unlabeled")


def declared_names(features: Mapping[str, Any]) -> list[str] | None:
    return getattr(value_in(features, LABEL_COLUMNS, "The data set"), "names", None)


def _label(value: Any) -> str | int | None:
    if isinstance(value, str):
        value = plain_integer(value.strip())
    elif value is not None and not math.isnan(value):
        value = int(value)
    return None if value is None or str(value).lower() in NO_LABEL else value


@lru_cache(16)
def _opened(path: Path) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r"))


@dataclass(frozen=True)
class StoredImage:
    file: Path  # of `stored_pixels`
    position: int
    label: str | int | None  # a class's name or number
    place: str = field(compare=False)
    hidden: bool = False  # the label is known, and only there to judge the pseudo labels


@dataclass
class ImageSet:
    items: list[StoredImage]
    class_names: list[str] | None = None  # where the data set gives their order

    @classmethod
    def of(
        cls,
        sources: Sequence[ImageSource],
        labels: Sequence[Any],
        places: Sequence[str],
        processor: Any,
        class_names: list[str] | None = None,
    ) -> "ImageSet":
        """With `class_names`, labels are their numbers."""
        file, names = stored_pixels(sources, places, processor), {str(n): x for n, x in enumerate(class_names or [])}
        given = (names.get(str(label), label) for label in map(_label, labels))
        return cls(
            [StoredImage(file, position, *each) for position, each in enumerate(zip(given, places, strict=True))],
            class_names,
        )

    @classmethod
    def of_examples(cls, examples: Any, processor: Any, *, labelled: bool = True) -> "ImageSet":
        """From a list or data set of images, or of dicts with an image and perhaps a label."""
        if (
            not (hasattr(examples, "__len__") and len(examples))
            or isinstance(examples, str | Mapping)
            or hasattr(examples, "iloc")
        ):
            raise InputError("Give a list or a datasets.Dataset, with an image in each example.")
        names = declared_names(getattr(examples, "features", {}))
        if hasattr(examples, "cast_column"):  # a `datasets.Dataset`, whose images would all be decoded at once
            from datasets import Image

            column = find_column(examples.column_names, IMAGE_COLUMNS, "The data set")
            examples = examples.cast_column(column, Image(decode=False))
        sources, labels = [], []
        for number, example in enumerate(examples, 1):
            values = example if isinstance(example, Mapping) else {"image": example}
            sources.append(values[find_column(values, IMAGE_COLUMNS, f"Example {number}")])
            labels.append(value_in(values, LABEL_COLUMNS, f"Example {number}") if labelled else None)
        places = [name_of(source, f"Example {number}") for number, source in enumerate(sources, 1)]
        return cls.of(sources, labels, places, processor, names)

    def __len__(self) -> int:
        return len(self.items)

    def subset(self, indices: np.ndarray) -> "ImageSet":
        return replace(self, items=[self.items[index] for index in indices])

    def hashes(self) -> np.ndarray:
        return np.array([hash_bytes([_opened(item.file)[item.position]]) for item in self.items])

    def where(self, *, labelled: bool) -> "ImageSet":
        return replace(
            self, items=[item for item in self.items if (item.label is not None and not item.hidden) == labelled]
        )

    def fingerprint(self) -> str:
        return hash_values(
            [(item.file.stem, item.position, None if item.hidden else item.label) for item in self.items]
        )


class Examples(Dataset[dict[str, Any]]):
    """The labelled images, then the others, whose label is -100. The sampler's indices come with a key."""

    features: np.ndarray | None = None  # once set, an example has these in place of its image

    def __init__(self, images: ImageSet, class_names: Sequence[str]) -> None:
        known, unknown = (images.where(labelled=labelled).items for labelled in (True, False))
        numbers: dict[Any, int] = {None: IGNORE} | {number: number for number in range(len(class_names))}
        numbers |= {name: number for number, name in enumerate(class_names)}
        if class_names[0] == "LABEL_0":  # a model whose classes have only numbers takes the data's order
            numbers |= {name: number for number, name in enumerate((images.class_names or [])[: len(class_names)])}
        if stray := next((item for item in known if item.label not in numbers), None):
            classes = ", ".join(class_names)
            raise InputError(f"{stray.place}: {stray.label!r} is not among the model's classes: {classes:.200}.")
        self.places = [(item.file, item.position) for item in known + unknown]
        self.labels = [numbers[item.label] for item in known] + [IGNORE] * len(unknown)
        self.labelled, self.unlabelled = len(known), len(unknown)
        self.hidden_labels = np.array([numbers.get(item.label, IGNORE) for item in unknown], dtype=np.int64)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int | tuple[int, int]) -> dict[str, Any]:
        index, *key = index if isinstance(index, tuple) else (index,)
        inputs = {"image": self.image(index)} if self.features is None else {"features": self.features[index]}
        return inputs | {"label": self.labels[index]} | ({"key": key[0]} if key else {})

    def image(self, index: int) -> np.ndarray:
        file, position = self.places[index]
        image: np.ndarray = _opened(file)[position]
        return image

    def images(self, count: int | None = None) -> list[np.ndarray]:
        """The first `count`, or all. They stay on disk until they are read."""
        return [self.image(index) for index in range(len(self))[:count]]

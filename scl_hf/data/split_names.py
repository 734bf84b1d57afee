"""What a split is for, going by its name. In every task, a test split never stands in for validation."""

import re
from collections.abc import Iterable
from pathlib import Path

SPLITS = ("train", "validation", "test")  # a place in this seeds generated data, so the order is part of its format
SPLIT_FOLDER = re.compile(
    r"(train(ing)?|val(id(ation)?)?|test(ing)?)([\W_]?(set|data|images|split|\d+))?", re.IGNORECASE
)
_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval", "evaluation"},
    "test": {"test", "testing"},
}


def split_of(relative: Path | str) -> str:
    """The innermost name that holds a split's word decides. A file with no such word is training data."""
    for part in reversed(Path(relative).parts):
        words = {word.removesuffix("set").removesuffix("data") for word in re.findall("[a-z]+", part.lower())}
        for split, names in _WORDS.items():
            if words & names:
                return split
    return "train"


def find_split(wanted: str, names: Iterable[str]) -> str | None:
    """The one of a data set's splits that is for `wanted`: so named, or else the first, such as `dev` or `test_sft`."""
    return min((name for name in names if split_of(name) == wanted), key=lambda name: name != wanted, default=None)

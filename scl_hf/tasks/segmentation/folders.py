"""Matching the images in a folder with their masks."""

import re
from collections import defaultdict
from pathlib import Path

from scl_hf.data.images import image_files
from scl_hf.data.split_names import SPLIT_FOLDER, split_of
from scl_hf.errors import InputError

_MASK_FOLDER = re.compile(
    r"(.*[\W_]|train|val|test)?(masks?|annot(ations?)?|ann_dir|labels?|gt)([\W_].*)?", re.IGNORECASE
)
_IMAGE_FOLDER = re.compile(r"(.*[\W_])?(images?|imgs?|photos?|img_dir)([\W_].*)?", re.IGNORECASE)
_MASK_ENDING = re.compile(r"[._-](mask|label|seg|gt)$", re.IGNORECASE)


def folder_pairs(root: Path) -> dict[str, list[dict[str, str]]]:
    """By split. The folders for kind and for split may nest in either order, and a pair shares the rest of its path."""
    found: dict[tuple[str, str], dict[str, Path]] = defaultdict(dict)
    for path in image_files([root]):
        folders = path.relative_to(root).parts[:-1]
        masked = any(map(_MASK_FOLDER.fullmatch, folders)) or bool(_MASK_ENDING.search(path.stem))
        patterns = (_MASK_FOLDER, _IMAGE_FOLDER, SPLIT_FOLDER)
        rest = [name for name in folders if not any(pattern.fullmatch(name) for pattern in patterns)]
        named = [name for name in folders if SPLIT_FOLDER.fullmatch(name)][:1]  # so not `train_station` below it
        split = split_of(Path(*(re.sub("(?i)annot", " ", name) for name in named or folders)))
        pair = found[split, "/".join([*rest, _MASK_ENDING.sub("", path.stem)]).casefold()]
        if (other := pair.setdefault("mask" if masked else "image", path)) != path:
            raise InputError(f"{other} and {path} both claim the same place in a pair. Remove or rename one.")
    splits = defaultdict(list)
    for (split, _), pair in sorted(found.items()):
        splits[split].append({kind: str(path) for kind, path in pair.items()})
    return dict(splits)


def complete(pairs: list[dict[str, str]]) -> list[dict[str, str]]:
    if lone := [pair for pair in pairs if len(pair) < 2]:
        ((kind, path),) = min(lone, key=lambda pair: "mask" in pair).items()
        missing = "mask" if kind == "image" else "image"
        raise InputError(
            f"{path} has no {missing} (files without a partner: {len(lone):,}). "
            "The file images/NAME.jpg needs masks/NAME.png."
        )
    return pairs

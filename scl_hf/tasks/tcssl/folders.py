"""Reading splits and classes off the names of folders."""

import re
from collections import defaultdict
from pathlib import Path

from scl_hf.data.images import image_files
from scl_hf.data.split_names import SPLIT_FOLDER, split_of
from scl_hf.errors import InputError

UNLABELLED = re.compile(r"(?<![a-z])(unlabell?ed|unsup(ervised)?)(?![a-z])", re.IGNORECASE)
_LABELLED = re.compile(r"labell?ed([\W_]?(set|data|images))?", re.IGNORECASE)


def folder_labels(root: Path) -> dict[str, dict[Path, str | None]]:
    """By split, each file and its class, which is its first folder below the split's."""
    paths = {
        path: [name for name in path.relative_to(root).parts[:-1] if not _LABELLED.fullmatch(name)]
        for path in image_files([root])
    }
    by_split = any(len(folders) > 1 and SPLIT_FOLDER.fullmatch(folders[0]) for folders in paths.values())
    splits: dict[str, dict[Path, str | None]] = defaultdict(dict)
    for path, folders in paths.items():
        split, unlabelled = "train", any(map(UNLABELLED.search, folders))
        if by_split and folders and SPLIT_FOLDER.fullmatch(folders[0]):
            split = split_of(folders.pop(0))
        elif folders and not unlabelled:
            # Where no folder is a split, `train` may be a vehicle.
            stray = by_split or any(SPLIT_FOLDER.fullmatch(name) and split_of(name) != "train" for name in folders)
            if stray:
                raise InputError(
                    f"{path.parent} could be a class or a split. Lay images out as CLASS/, or as train/CLASS/, "
                    "validation/CLASS/ and test/CLASS/, and put those without labels in unlabelled/."
                )
        splits[split][path] = folders[0] if folders and not unlabelled else None
    return splits

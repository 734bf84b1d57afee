"""Results kept on disk beside those of `datasets`, under a key made of all that they depend on."""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from scl_hf.data.hashing import hash_bytes, hash_values
from scl_hf.errors import InputError


@cache
def code_version(folder: Path) -> str:
    """A result is stale once the code that made it changes, which a release number would miss."""
    return hash_bytes(path.read_bytes() for path in sorted(folder.glob("*.py")))


def cached(key: Any, build: Callable[[Path], None]) -> Path:
    """As `kept`, for what is quick to make again from a user's files whenever the readers change."""
    return kept(hash_values(code_version(Path(__file__).parent), key), build)


def kept(name: str, build: Callable[[Path], None]) -> Path:
    """Return the folder `name`. One process fills it with `build`; it appears complete or not at all."""
    from datasets import config
    from filelock import FileLock

    root = Path(config.HF_DATASETS_CACHE).expanduser() / "scl_hf"
    folder = root / name
    if folder.exists():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=root) as scratch:
            if not folder.exists():
                draft = Path(scratch, "draft")
                draft.mkdir()
                build(draft)
                draft.rename(folder)
    except OSError as error:
        raise InputError(f"Cannot fill the cache {root}: {error}. Set HF_DATASETS_CACHE to another folder.") from error
    return folder

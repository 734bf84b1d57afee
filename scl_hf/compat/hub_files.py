"""Looking for a file in a model's folder or repository."""

from pathlib import Path
from typing import Any

from transformers.utils import cached_file


def find_file(name: str, filename: str, **hub: Any) -> Path | None:
    """None if it is not there. Without the private argument, that could not be told from a failed download."""
    path = cached_file(name, filename, _raise_exceptions_for_missing_entries=False, **hub)
    return None if path is None else Path(path)

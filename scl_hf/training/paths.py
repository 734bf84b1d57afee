"""Paths as people type them, and as they are stored."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

RECIPE_DIR = "{recipe_dir}"


def _each_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, list):
        return [_each_text(change, item) for item in value]
    if isinstance(value, dict):
        return {key: _each_text(change, item) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value


def expand(value: Any, recipe_dir: Path) -> Any:
    """Expand `~` and `{recipe_dir}` where they begin a text, at any depth."""

    def change(text: str) -> str:
        relative = text.removeprefix(RECIPE_DIR)
        return os.path.expanduser(text) if relative == text else f"{recipe_dir.resolve()}{relative}"

    return _each_text(change, value)


def without_home(value: Any) -> Any:
    """Write the home folder as `~`, at any depth, so that a shared file does not name its owner."""
    home = f"{Path.home()}{os.sep}"
    return _each_text(lambda text: f"~{os.sep}{text.removeprefix(home)}" if text.startswith(home) else text, value)

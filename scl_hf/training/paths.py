"""Paths as people type them, and as they are stored."""

import os
import re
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
    homes = {str(home) for home in (Path.home(), Path.home().resolve()) if home.name}
    pattern = re.compile(rf"^(file://)?({'|'.join(map(re.escape, homes))})(?={re.escape(os.sep)}|$)")
    return _each_text(lambda text: pattern.sub(r"\1~", text), value) if homes else value


def without_credentials(value: Any) -> Any:
    """Drop each web address's user and password, and a query that signs it, at any depth."""

    def change(text: str) -> str:
        if not re.fullmatch(r"(https?|s?ftp)://\S+", text):
            return text
        text = re.sub(r"://[^/]*@", "://", text, count=1)
        address, _, query = text.partition("?")
        return address if re.search("token|sig|key|secret|credential|auth|password", query, re.IGNORECASE) else text

    return _each_text(change, value)

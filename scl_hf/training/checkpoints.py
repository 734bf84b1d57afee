"""Telling whole checkpoints from those that an interruption cut short."""

import re
from pathlib import Path

MARKER = "complete"  # written after every rank has saved its part


def checkpoints(output_dir: str | Path) -> list[Path]:
    """All checkpoint folders, by step."""
    found = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def last_whole_checkpoint(output_dir: str | Path) -> Path | None:
    return next((path for path in reversed(checkpoints(output_dir)) if (path / MARKER).exists()), None)

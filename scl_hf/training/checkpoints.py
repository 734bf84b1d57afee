"""Finding saved models, and telling whole checkpoints from those that an interruption cut short."""

import os
import re
from pathlib import Path

from scl_hf.errors import InputError

MARKER = "complete"  # written after every rank has saved its part


def checkpoints(output_dir: str | Path) -> list[Path]:
    """All checkpoint folders, by step."""
    found = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def last_whole_checkpoint(output_dir: str | Path) -> Path | None:
    return next((path for path in reversed(checkpoints(output_dir)) if (path / MARKER).exists()), None)


def locate(name: str | os.PathLike[str]) -> str:
    """A folder's absolute path, which stays right when stored; or the hub id."""
    path = Path(name).expanduser()
    if path.is_dir() and not any(path.glob("*config.json")):
        checkpoint = last_whole_checkpoint(path)
        advice = f"Finish the run, or use {checkpoint}." if checkpoint else "Give the folder that has its config.json."
        raise InputError(f"{name} holds no model. {advice}")
    if path.is_dir():
        return str(path.resolve())
    if path.is_file() or str(name).startswith((".", "/", "~")) or str(name).count("/") > 1:
        raise InputError(f"{name} is not a folder. Give a model's folder or its id on the Hub.")
    return str(name)

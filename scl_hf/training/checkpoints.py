"""Finding saved models and checkpoints."""

import os
from pathlib import Path

from scl_hf.errors import InputError
from scl_hf.training.output_folder import OutputFolder


def last_whole_checkpoint(output_dir: str | Path) -> Path | None:
    return OutputFolder(Path(output_dir)).last_checkpoint()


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

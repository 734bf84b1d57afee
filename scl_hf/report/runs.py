"""Reading what `scl train` and `scl evaluate` left in a folder."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from scl_hf.errors import InputError
from scl_hf.report.held_out import HeldOut
from scl_hf.report.results import IN_MODEL, Result, results_in, weight_files_hash
from scl_hf.training.checkpoints import last_whole_checkpoint
from scl_hf.training.output_folder import RECIPE

STATE = "trainer_state.json"


@dataclass
class Run:
    label: str
    folder: Path
    recipe: dict[str, Any]
    history: list[dict[str, Any]]
    results: list[tuple[str, Result]]  # each with the name of its model
    notes: list[str] = field(default_factory=list)
    held_out: HeldOut | None = None

    def curve(self, key: str) -> dict[int, float]:
        """A logged value by step."""
        return {log["step"]: log[key] for log in self.history if isinstance(log.get(key), int | float)}


def read_runs(names: Sequence[str]) -> list[Run]:
    folders = list(dict.fromkeys(Path(os.path.abspath(os.path.expanduser(name))) for name in names))
    # The fewest trailing parts that tell the folders apart.
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [_read_run(folder, "/".join(folder.parts[-depth:])) for folder in folders]


def _read_run(folder: Path, label: str) -> Run:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the output folder of `scl train` or `scl evaluate`.")
    results = [(Path(result.provenance.model).name, result) for result in results_in(folder)]
    run = Run(label, folder, _recipe(folder / RECIPE), _history(folder), results)
    if own := results_in(folder / IN_MODEL):
        weights = weight_files_hash(folder)
        current = [result for result in own if weights in (None, result.provenance.weight_files_hash)]
        run.results += [(label, result) for result in current]
        if len(current) < len(own):
            run.notes.append("Benchmark results of other weights are left out. Run `scl evaluate` on it again.")
    if not (run.history or run.results or own):
        raise InputError(f"{folder} has no log and no results. Give a folder of `scl train` or `scl evaluate`.")
    return run


def _recipe(path: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(path.read_bytes())) if path.exists() else {}
    except (yaml.YAMLError, TypeError, ValueError):
        raise InputError(f"{path} is not a recipe. Restore or remove it.") from None


def _history(folder: Path) -> list[dict[str, Any]]:
    """An unfinished run has its log in its last checkpoint."""
    path = folder / STATE if (folder / STATE).exists() else (last_whole_checkpoint(folder) or folder) / STATE
    if not path.exists():
        return []
    try:
        return [{**log, "step": int(log["step"])} for log in json.loads(path.read_bytes())["log_history"]]
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{path} is damaged: it holds no log_history with steps. Restore or remove it.") from None

"""The folder of a run: its files, and which checkpoints make up its history."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from scl_hf.data.record import RUN_RECORD, FileRecord, stamp
from scl_hf.errors import InputError
from scl_hf.training.format1 import written_files

RECORD = RUN_RECORD
RECIPE = "recipe.yaml"
MODEL = "model"  # the group of whatever `save_model` writes
MARKER = "complete"  # the last file of a checkpoint to arrive


def checkpoint_step(name: str) -> int | None:
    found = re.fullmatch(r"checkpoint-(\d+)", name)
    return int(found[1]) if found else None


class OutputFolder(FileRecord):
    """Each checkpoint is a group of files. The record's facts are:

    identity: what the run depends on, if a recipe started it.
    finished: whether that recipe has run to its end.
    history: the checkpoints that led to the present state. Our others were abandoned by resuming from an earlier one.
    best_after: the step up to which evaluations cannot be compared with later ones.
    stages: subfolders that hold later stages of the run, each with a record of its own.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, RECORD)

    def migrate(self, stored: dict[str, Any]) -> dict[str, Any]:
        groups = written_files(self.path, by_recipe=bool(stored), finished=bool(stored) and stored["finished"])
        files = {
            path.relative_to(self.path).as_posix(): [group, stamp(path)] for group in groups for path in groups[group]
        }
        history = _by_step(groups)
        return stored | {"files": files} | ({"history": history} if history else {})

    @property
    def history(self) -> list[str]:
        return list(self.facts.get("history", []))

    def checkpoints(self) -> list[str]:
        """Ours, in the order in which to delete them."""
        ours = _by_step({entry.group for entry in self.files.values()})
        return sorted(ours, key=lambda name: name in self.history)

    def numbered_folders(self) -> list[str]:
        """Everything that is named like a checkpoint, whoever wrote it."""
        return _by_step([path.name for path in self.path.glob("checkpoint-*")])

    def last_checkpoint(self) -> Path | None:
        """The last whole one of the history. A folder with no history may hold checkpoints that were copied there."""
        names = self.history if "history" in self.facts else self.numbered_folders()
        return next((self.path / name for name in reversed(names) if (self.path / name / MARKER).exists()), None)

    def name_of(self, checkpoint: Path) -> str | None:
        """The name of `checkpoint`, if it is one of ours."""
        return next((name for name in self.checkpoints() if (self.path / name).resolve() == checkpoint.resolve()), None)

    def begin(self, checkpoint: Path | None, **facts: Any) -> None:
        """Let the history end at `checkpoint`, from where training is about to go on."""
        name = checkpoint and self.name_of(checkpoint)
        step = checkpoint_step(name or "") or 0
        if name in self.history:
            self.facts["history"] = self.history[: self.history.index(name) + 1]
            self.facts["best_after"] = min(step, self.facts.get("best_after", 0))
        else:
            self.facts["history"] = [name] if name else []
            if name or checkpoint is None:  # the best before an abandoned checkpoint may have been replaced since
                self.facts["best_after"] = step
        self.facts |= facts
        self.save()

    def rotate(self, limit: int, keep: Collection[str]) -> None:
        """Delete the oldest of our checkpoints beyond `limit`, except those in `keep` and those that a link names."""
        links = [path.resolve() for path in self.path.iterdir() if path.is_symlink() and not checkpoint_step(path.name)]
        names = self.checkpoints()
        spare = [name for name in names if name not in keep and (self.path / name).resolve() not in links]
        for name in spare[: max(0, len(names) - limit)]:
            self.remove_checkpoint(name)

    def remove_checkpoint(self, name: str) -> None:
        self.facts["history"] = [other for other in self.history if other != name]
        if any(map(self.obstacle, self.names(name))):
            self.forget(name)  # the user has edited or replaced it, and needs the rest of it too
            return
        if (self.path / name).is_symlink():
            (self.path / name).unlink()
        self.remove(name)

    def add_stage(self, name: str) -> None:
        """Count the run in the subfolder `name` as a part of this one, to be pushed and overwritten with it."""
        with self.locked():
            self.facts["stages"] = sorted({name, *self.facts.get("stages", [])})
            self.save()

    def stages(self) -> dict[str, "OutputFolder"]:
        names = set(self.facts.get("stages", [])) & set(os.listdir(self.path))
        return {name: OutputFolder(self.path / name) for name in sorted(names) if (self.path / name / RECORD).exists()}

    def clear(self) -> None:
        """Delete all our files."""
        stages = self.stages()
        self.facts = {"history": [], "stages": list(stages)}
        self.save()  # first, so that what an interruption leaves is never resumed
        for stage in stages.values():
            with stage.locked():
                stage.clear()
            (stage.path / RECORD).unlink()
            if not stage.path.is_symlink() and not any(stage.path.iterdir()):
                stage.path.rmdir()
        del self.facts["stages"]
        for name in self.checkpoints():
            self.remove_checkpoint(name)
        for group in {entry.group for entry in self.files.values()}:
            self.remove(group)

    def check_resumable(self, checkpoint: Path) -> None:
        """For a checkpoint that we chose, and not the user."""
        if not any(checkpoint.glob("rng_state*")):
            raise InputError(
                f"{checkpoint} cannot be resumed: save_only_model left out the optimiser. Choose another output_dir, "
                "or start again."
            )
        if changed := next((name for name in self.names(checkpoint.name) if not self.owns(name)), None):
            raise InputError(
                f"{self.path / changed} is missing, or has changed since it was saved. To resume from it all the same, "
                f"name {checkpoint} as resume_from_checkpoint. Otherwise move that folder."
            )


def _by_step(names: Collection[str]) -> list[str]:
    steps = {name: step for name in names if (step := checkpoint_step(name)) is not None}
    return sorted(steps, key=steps.__getitem__)

"""Filling folders, comparing them, and stopping a run halfway."""

import pytest

from scl_hf.training.base import TaskTrainer
from tests.small import scl


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def snapshot(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt(steps, *words):
    """Run a command, and press Ctrl-C once it has made `steps` steps."""
    original = TaskTrainer.training_step

    def step(self, *args):
        if self.state.global_step == steps:
            raise KeyboardInterrupt
        return original(self, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TaskTrainer, "training_step", step)
        with pytest.raises(SystemExit, match=r"^130$"):
            scl(*words)

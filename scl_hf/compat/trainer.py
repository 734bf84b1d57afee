"""The private methods of `Trainer` that we extend, as hooks with public names."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Sampler
from transformers import Trainer


class HookedTrainer(Trainer):
    """Subclasses override the public methods. Each says why no callback or argument can do its job."""

    checkpoints_folder: Path | None = None  # where Trainer looks for checkpoints, if not in `output_dir`

    def begin_epoch(self, epoch: int) -> None:
        """Unlike `on_epoch_begin`, this knows the epoch's number when a stream has ended the last one early."""

    def check_gradient_norm(self, norm: Tensor | float | None) -> None:
        """Runs before the optimiser's step. A callback sees the norm only when it is logged."""

    def train_sampler(self) -> Sampler[Any] | None:
        """A sampler in place of Trainer's, which takes none as an argument."""
        return None

    def state_restored(self) -> None:
        """`state` is new, or loaded from a checkpoint. Runs before any callback sees it."""

    def write_checkpoint(self, write: Callable[[Path], None]) -> None:
        """`write` saves `checkpoint-N` in the folder it is given, on every rank. It neither pushes nor deletes.

        Trainer's own rotation deletes every `checkpoint-*`, and its push uploads all of `output_dir`.
        """
        write(Path(self.args.output_dir))

    def save_method_state(self, folder: Path) -> None:
        """Save tensors beside the optimiser's state. A stateful callback holds JSON only."""

    def load_method_state(self, folder: Path) -> None:
        """Load what `save_method_state` saved."""

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments: dict[str, Any] = super()._build_accelerator_args(**kwargs)
        del arguments["dynamo_plugin"]  # it would compile the whole model, and ours know which parts compile well
        return arguments

    def _run_epoch(self, model: nn.Module, epoch: int, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # resumed from the last step, Trainer would make one more
            self.control.should_training_stop = True
            return
        self.begin_epoch(epoch)
        super()._run_epoch(model, epoch, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm = super()._get_grad_norm(*args, **kwargs)
        self.check_gradient_norm(norm)
        return norm

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        sampler = self.train_sampler()
        return super()._get_train_sampler(train_dataset) if sampler is None else sampler

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        progress = super()._init_training_state(*args, **kwargs)
        self.state_restored()
        return progress

    def _get_output_dir(self, trial: Any) -> str:
        return str(self.checkpoints_folder or super()._get_output_dir(trial))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        save = super()._save_checkpoint

        def write(folder: Path) -> None:
            with _checkpoints_in(self, folder):
                save(model, trial)

        self.write_checkpoint(write)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Left to `write_checkpoint`."""

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        # With a limit of 1, it would delete every `checkpoint-*` but the best.
        with _checkpoints_in(self, Path(os.devnull)):
            return super()._finalize_training(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        self.save_method_state(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.load_method_state(Path(checkpoint))


@contextmanager
def _checkpoints_in(trainer: HookedTrainer, folder: Path) -> Iterator[None]:
    trainer.checkpoints_folder = folder
    try:
        yield
    finally:
        trainer.checkpoints_folder = None

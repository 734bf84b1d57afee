"""The private methods of `Trainer` that we extend, as hooks with public names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Sampler
from transformers import Trainer


class HookedTrainer(Trainer):
    """Subclasses override the public methods. Each says why no callback or argument can do its job."""

    def begin_epoch(self, epoch: int) -> None:
        """Unlike `on_epoch_begin`, this knows the epoch's number when a stream has ended the last one early."""

    def check_gradient_norm(self, norm: Tensor | float) -> None:
        """Runs before the optimiser's step. A callback sees the norm only when it is logged."""

    def train_sampler(self) -> Sampler[int] | None:
        """A sampler in place of Trainer's, which takes none as an argument."""
        return None

    def write_checkpoint(self, folder: Path, write: Callable[[], None]) -> None:
        """`write` saves `folder`, on every rank. A callback runs only afterwards, when older ones are deleted."""
        write()

    def write_model(self, folder: Path, write: Callable[[], None]) -> None:
        """`write` saves the model, its processor and the arguments, on the ranks that save."""
        write()

    def push_checkpoint(self, folder: Path, push: Callable[[], None]) -> None:
        """`push` copies a fixed list of files from `folder` to `output_dir`, and uploads that."""
        push()

    def save_method_state(self, folder: Path) -> None:
        """Save tensors beside the optimiser's state. A stateful callback holds JSON only."""

    def load_method_state(self, folder: Path) -> None:
        """Load what `save_method_state` saved."""

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments: dict[str, Any] = super()._build_accelerator_args(**kwargs)
        del arguments["dynamo_plugin"]  # it would compile the whole model, and ours know which parts compile well
        return arguments

    def _run_epoch(self, model: nn.Module, epoch: int, **kwargs: Any) -> None:
        self.begin_epoch(epoch)
        super()._run_epoch(model, epoch, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm = super()._get_grad_norm(*args, **kwargs)
        if norm is not None:
            self.check_gradient_norm(norm)
        return norm

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        sampler = self.train_sampler()
        return super()._get_train_sampler(train_dataset) if sampler is None else sampler

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder, write = Path(self._get_output_dir(trial=trial)), super()._save_checkpoint
        self.write_checkpoint(folder / f"checkpoint-{self.state.global_step}", lambda: write(model, trial))

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        write = super()._save
        self.write_model(Path(output_dir or self.args.output_dir), lambda: write(output_dir, state_dict))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        push = super()._push_from_checkpoint
        self.push_checkpoint(Path(checkpoint_folder), lambda: push(checkpoint_folder))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        self.save_method_state(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.load_method_state(Path(checkpoint))

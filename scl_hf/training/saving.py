"""How a trainer saves, resumes and pushes."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers.trainer_utils import TrainOutput, rotate_checkpoints

from scl_hf.compat.trainer import HookedTrainer
from scl_hf.errors import InputError
from scl_hf.training.card import model_card
from scl_hf.training.checkpoints import MARKER, last_whole_checkpoint


class SavingTrainer(HookedTrainer):
    args: Any
    model: Any
    dataset_names: Sequence[str] = ()  # for the model card

    @property
    def scl_model(self) -> Any:
        """The model, without PEFT's wrapper."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> TrainOutput:
        """As in `Trainer`, but `resume_from_checkpoint=True` passes over a half-written checkpoint."""
        other_kind = "model*.safetensors" if isinstance(self.model, PeftModel) else "adapter_config.json"
        if found := next(Path(str(self.args.output_dir)).glob(other_kind), None):
            raise InputError(f"A folder cannot hold both a model and an adapter. Move {found}, or change output_dir.")
        if resume_from_checkpoint is True:
            whole = last_whole_checkpoint(str(self.args.output_dir))
            if whole is None:
                raise InputError(f"{self.args.output_dir} has no whole checkpoint to resume from.")
            resume_from_checkpoint = str(whole)
        return super().train(resume_from_checkpoint, **kwargs)

    def write_checkpoint(self, folder: Path, write: Callable[[], None]) -> None:
        """Mark the checkpoint as whole once every rank is done, and only then delete older ones."""
        if self.args.should_save and folder.exists() and not (folder / MARKER).exists():
            shutil.rmtree(folder)
        elif self.args.should_save:
            (folder / MARKER).unlink(missing_ok=True)
        self.accelerator.wait_for_everyone()
        limit: int | None = self.args.save_total_limit
        self.args.save_total_limit = None
        try:
            write()
        finally:
            self.args.save_total_limit = limit
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            (folder / MARKER).touch()
            best = self.state.best_model_checkpoint
            rotate_checkpoints(str(folder.parent), save_total_limit=limit, best_model_checkpoint=best, use_mtime=True)

    def write_model(self, folder: Path, write: Callable[[], None]) -> None:
        self.scl_model.config.__dict__.pop("use_cache", None)  # Trainer's setting, which is for training only
        write()

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        super().init_hf_repo(*args, **kwargs)
        if isinstance(self.model, PeftModel):
            self.model.hub_model_id = self.hub_model_id

    def push_checkpoint(self, folder: Path, push: Callable[[], None]) -> None:
        if self.is_world_process_zero():
            for stub in folder.glob("*.py"):
                shutil.copy(stub, str(self.args.output_dir))
        push()

    def create_model_card(self, model_name: str | None = None, dataset: Any = None, **metadata: Any) -> None:
        """Write README.md. `dataset` names the data, and other arguments go into the card's metadata."""
        if not self.is_world_process_zero():
            return
        if isinstance(metadata.get("tags"), str):
            metadata["tags"] = [metadata["tags"]]
        datasets = [dataset] if isinstance(dataset, str) else dataset or self.dataset_names
        folder = Path(str(self.args.output_dir))
        card = model_card(self, self.hub_model_id or folder.resolve().name, list(datasets), metadata)
        (folder / "README.md").write_text(card, encoding="utf-8")

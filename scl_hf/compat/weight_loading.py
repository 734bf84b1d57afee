"""The two private methods in which `Trainer` loads a checkpoint's weights."""

from pathlib import Path

from torch import nn
from transformers import Trainer


class WeightLoadingTrainer(Trainer):
    def load_weights(self, checkpoint: Path) -> bool:
        """Load them and return True, or leave it to `Trainer`, which reads only the top of the folder, name by name.

        DeepSpeed and FSDP restore every weight from files of their own, so this is not called under them.
        """
        return False

    def loaded_otherwise(self, checkpoint: str) -> bool:
        return not (self.is_deepspeed_enabled or self.is_fsdp_enabled) and self.load_weights(Path(checkpoint))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self.loaded_otherwise(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self.loaded_otherwise(self.state.best_model_checkpoint):
            super()._load_best_model()

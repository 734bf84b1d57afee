"""Letting a model read its own checkpoints."""

from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers.trainer_utils import TrainOutput

from scl_hf.compat.weight_loading import WeightLoadingTrainer
from scl_hf.training.config import settings_of


class ResumingTrainer(WeightLoadingTrainer):
    """Comes last among a trainer's bases, where the checkpoint to resume from has been chosen."""

    model: Any

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: Any) -> TrainOutput:
        if resume_from_checkpoint:
            fitted = self.scl_model.for_checkpoint(self.model, Path(resume_from_checkpoint))
            if fitted is not None:
                self.model = self.model_wrapped = fitted
                self.scl_model.config.update(settings_of(self.args))
                self.cast_trained_weights()
        with self.scl_model.while_training():
            return super().train(resume_from_checkpoint, **kwargs)

    def load_weights(self, checkpoint: Path) -> bool:
        return not isinstance(self.model, PeftModel) and bool(self.model.load_checkpoint(checkpoint))

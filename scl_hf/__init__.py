"""Supervised consistency learning for the Hugging Face Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scl_hf.lm.config import SCLConfig
from scl_hf.lm.model import SCLForCausalLM
from scl_hf.training.config import SCLModelConfig
from scl_hf.training.model import SCLModel

if TYPE_CHECKING:
    from scl_hf.training.arguments import SCLTrainingArguments
    from scl_hf.training.task import Task
    from scl_hf.training.trainer import SCLTrainer

__all__ = ["SCLConfig", "SCLForCausalLM", "SCLModel", "SCLModelConfig", "SCLTrainer", "SCLTrainingArguments", "Task"]

# The models load now, which registers them with the Auto classes. Serving one needs none of these.
_ON_FIRST_USE = {
    "SCLTrainer": "training.trainer",
    "SCLTrainingArguments": "training.arguments",
    "Task": "training.task",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"scl_hf.{_ON_FIRST_USE[name]}"), name)

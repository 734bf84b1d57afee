"""Supervised consistency learning for the Hugging Face Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scl_hf.drafter import Drafter
from scl_hf.lm import SCLConfig, SCLForCausalLM
from scl_hf.tasks.mis import IndependentSetConfig, SCLForIndependentSet
from scl_hf.tasks.nbody import NBodyConfig, SCLForNBody
from scl_hf.tasks.segmentation import SCLForSemanticSegmentation, SegmentationConfig
from scl_hf.tasks.tcssl import ConvNetConfig, ConvNetForImageClassification
from scl_hf.training.config import SCLModelConfig
from scl_hf.training.model import SCLModel

if TYPE_CHECKING:
    from scl_hf.lm.arguments import SCLTrainingArguments
    from scl_hf.lm.drafting.trainer import DrafterTrainer, DrafterTrainingArguments
    from scl_hf.lm.trainer import SCLTrainer
    from scl_hf.report.scoring import SplitScorer
    from scl_hf.tasks.tcssl.arguments import TCSSLTrainingArguments
    from scl_hf.tasks.tcssl.collator import TCSSLDataCollator
    from scl_hf.tasks.tcssl.sampler import TimeConsistencySampler
    from scl_hf.tasks.tcssl.tracker import TimeConsistencyTracker
    from scl_hf.tasks.tcssl.trainer import TCSSLTrainer
    from scl_hf.training.task import Predictor, Setup, Task

__all__ = [
    "ConvNetConfig",
    "ConvNetForImageClassification",
    "Drafter",
    "DrafterTrainer",
    "DrafterTrainingArguments",
    "IndependentSetConfig",
    "NBodyConfig",
    "Predictor",
    "SCLConfig",
    "SCLForCausalLM",
    "SCLForIndependentSet",
    "SCLForNBody",
    "SCLForSemanticSegmentation",
    "SCLModel",
    "SCLModelConfig",
    "SCLTrainer",
    "SCLTrainingArguments",
    "SegmentationConfig",
    "Setup",
    "SplitScorer",
    "TCSSLDataCollator",
    "TCSSLTrainer",
    "TCSSLTrainingArguments",
    "Task",
    "TimeConsistencySampler",
    "TimeConsistencyTracker",
]

# Importing a task's folder, above, registers the task and its models. Serving a model needs none of these.
_ON_FIRST_USE = {
    "DrafterTrainer": "lm.drafting.trainer",
    "DrafterTrainingArguments": "lm.drafting.trainer",
    "Predictor": "training.task",
    "Setup": "training.task",
    "SplitScorer": "report.scoring",
    "SCLTrainer": "lm.trainer",
    "SCLTrainingArguments": "lm.arguments",
    "TCSSLDataCollator": "tasks.tcssl.collator",
    "TCSSLTrainer": "tasks.tcssl.trainer",
    "TCSSLTrainingArguments": "tasks.tcssl.arguments",
    "Task": "training.task",
    "TimeConsistencySampler": "tasks.tcssl.sampler",
    "TimeConsistencyTracker": "tasks.tcssl.tracker",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"scl_hf.{_ON_FIRST_USE[name]}"), name)

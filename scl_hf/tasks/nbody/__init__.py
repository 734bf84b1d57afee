"""Predicting where interacting particles will be (section 5.2 of the paper)."""

from scl_hf.tasks.nbody.config import NBodyConfig
from scl_hf.tasks.nbody.model import SCLForNBody
from scl_hf.training.registry import register_task

__all__ = ["NBodyConfig", "SCLForNBody"]

register_task("nbody", "scl_hf.tasks.nbody.task:NBodyTask")

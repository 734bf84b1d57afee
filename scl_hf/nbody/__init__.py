"""Predicting where interacting particles will be (section 5.2 of the paper)."""

from scl_hf.nbody.config import NBodyConfig
from scl_hf.nbody.model import SCLForNBody
from scl_hf.training.registry import register_task

__all__ = ["NBodyConfig", "SCLForNBody"]

register_task("nbody", "scl_hf.nbody.task:NBodyTask")

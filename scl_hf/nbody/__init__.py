"""Predicting where interacting particles will be (section 5.2 of the paper)."""

from scl_hf.nbody.config import NBodyConfig
from scl_hf.nbody.model import SCLForNBody

__all__ = ["NBodyConfig", "SCLForNBody"]

"""A small drafter that makes a causal language model generate the same text in fewer passes."""

from scl_hf.drafter.config import DrafterConfig
from scl_hf.drafter.decoding import generate
from scl_hf.drafter.model import Drafter
from scl_hf.drafter.pacing import max_drafted_sequences

__all__ = ["Drafter", "DrafterConfig", "generate", "max_drafted_sequences"]

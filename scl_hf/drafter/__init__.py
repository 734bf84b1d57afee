"""A small drafter that makes a causal language model generate the same text in fewer passes."""

from scl_hf.drafter.config import DrafterConfig
from scl_hf.drafter.decoding import generate
from scl_hf.drafter.model import FOLDER, Drafter
from scl_hf.drafter.pacing import REPEATABLE_DRAFT_TOKENS, max_drafted_sequences

__all__ = ["FOLDER", "REPEATABLE_DRAFT_TOKENS", "Drafter", "DrafterConfig", "generate", "max_drafted_sequences"]

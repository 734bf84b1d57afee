"""From users' instruction data to tokens and labels."""

from scl_hf.lm.data.collator import Collator
from scl_hf.lm.data.formats import choose_format, encode_prompt
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.preparation import tokenize
from scl_hf.lm.data.previews import preview

__all__ = ["Collator", "TextOptions", "choose_format", "encode_prompt", "preview", "tokenize"]

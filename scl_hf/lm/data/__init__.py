"""From users' instruction data to tokens and labels."""

from scl_hf.lm.data.collator import Collator
from scl_hf.lm.data.formats import choose_format
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.preparation import tokenize
from scl_hf.lm.data.previews import preview
from scl_hf.lm.data.prompts import Prompt, PromptEncoder, encode_prompt
from scl_hf.lm.data.recognition import wanted_columns

__all__ = [
    "Collator",
    "Prompt",
    "PromptEncoder",
    "TextOptions",
    "choose_format",
    "encode_prompt",
    "preview",
    "tokenize",
    "wanted_columns",
]

"""Answering in the prompt format that a model was trained on."""

import sys
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from scl_hf.errors import InputError
from scl_hf.lm.data import encode_prompt


def answer(
    model: Any, tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, str]], max_new_tokens: int, **settings: Any
) -> str:
    """The next assistant turn. A model with no chat template continues the text. `settings` go to `generate`."""
    if tokenizer.chat_template:
        prompt = encode_prompt(tokenizer, messages)
    else:
        prompt = tokenizer("".join(message["content"] for message in messages))["input_ids"]
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if not 0 < len(prompt) < limit:
        raise InputError(f"The prompt has {len(prompt)} tokens, and this model takes from 1 to {limit - 1}.")
    inputs = torch.tensor([prompt], device=model.device)
    settings.setdefault("pad_token_id", tokenizer.eos_token_id)
    length = min(max_new_tokens, limit - len(prompt))
    tokens = model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=length, **settings)
    return str(tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True))

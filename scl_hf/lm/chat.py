"""Answering in the prompt format that a model was trained on."""

from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from scl_hf.errors import InputError
from scl_hf.lm.batch_generation import context_length
from scl_hf.lm.data import Prompt, PromptEncoder, encode_prompt
from scl_hf.lm.data.examples import Message
from scl_hf.lm.data.tools import Tool, as_json


def answer(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    messages: list[Message],
    max_new_tokens: int,
    tools: list[Tool] | None = None,
    **settings: Any,
) -> Message:
    """The next assistant turn. A model with no chat template continues the text. `settings` go to `generate`."""
    if tools and not tokenizer.chat_template:
        raise InputError("This model has no chat template, so it cannot be told of tools. Leave out --tools.")
    prompt, limit = encode_prompt(tokenizer, messages, tools), context_length(model)
    if not 0 < len(prompt) < limit:
        raise InputError(f"The prompt has {len(prompt)} tokens, and this model takes from 1 to {limit - 1}.")
    inputs = torch.tensor([prompt], device=model.device)
    settings.setdefault("pad_token_id", tokenizer.eos_token_id)
    length = min(max_new_tokens, limit - len(prompt))
    tokens = model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=length, **settings)
    if tools:
        return PromptEncoder(tokenizer).parse(Prompt(prompt, tools=tools), tokens[0, len(prompt) :].tolist())
    return {"role": "assistant", "content": tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)}


def as_text(message: Message, call_prefix: str = "") -> str:
    """A turn for people to read, with a line of JSON for each call. It is the same under every chat template."""
    thought = [f"<think>{message['reasoning_content']}</think>"] if message.get("reasoning_content") else []
    functions = (call["function"] for call in message.get("tool_calls") or [])
    calls = [
        call_prefix + as_json({"name": function["name"], "arguments": function["arguments"]}) for function in functions
    ]
    return "\n".join(filter(None, [*thought, message.get("content"), *calls]))

"""Which attention a model uses. Transformers has a public setter for it, but no getter."""

from typing import Any


def attention_implementation(config: Any) -> str:
    return str(config._attn_implementation)

"""Trainable tokens for an adapter that exists already. PEFT's public way is a config from which it builds a new one."""

from types import SimpleNamespace

from peft import PeftModel
from peft.utils.other import set_additional_trainable_modules


def add_trainable_tokens(adapted: PeftModel, indices: dict[str, list[int]]) -> None:
    """`indices` has the rows of each layer. A layer that is tied to one of them follows it."""
    model, only_tokens = (
        adapted.get_base_model(),
        SimpleNamespace(trainable_token_indices=indices, inference_mode=False),
    )
    set_additional_trainable_modules(model, only_tokens, model.config.to_dict(), adapted.active_adapter)
    adapted.active_peft_config.trainable_token_indices = indices

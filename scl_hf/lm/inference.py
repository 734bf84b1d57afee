"""The one way in which commands open a language model that they do not train."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from scl_hf.compat.hub_files import find_file
from scl_hf.errors import InputError
from scl_hf.lm.model import SCLForCausalLM
from scl_hf.training.checkpoints import locate
from scl_hf.training.hardware import default_device, has_fast_bf16


def load_for_inference(
    name: str, dtype: str | None = None, device: torch.device | None = None
) -> tuple[Any, PreTrainedTokenizerBase]:
    """A model or an adapter, with its head if it has one, by default on the best device and in bf16 where that is fast.

    With `dtype="auto"` the weights keep the type that they were saved or, under an adapter, trained in.
    """
    name, device = locate(name), device or default_device()
    dtype = dtype or ("bfloat16" if has_fast_bf16(device) else "float32")
    typed = {} if dtype == "auto" else {"dtype": getattr(torch, dtype)}
    try:
        model = SCLForCausalLM.from_pretrained(name, device_map={"": device}, **typed)
        tokenizer = load_tokenizer(name)
    except InputError:
        raise
    except ValueError as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} cannot be opened as a causal language model: {cause}") from error
    for module in model.modules() if typed else ():
        if hasattr(type(module), "merge") and hasattr(module, "trainable_tokens_delta"):
            module.merge()  # or PEFT would copy the embeddings for every new token
    return model.eval(), tokenizer


def load_tokenizer(name: str, trust_remote_code: bool = False, **hub: Any) -> PreTrainedTokenizerBase:
    """That of a model or an adapter. An adapter that has none uses its base model's."""
    name = locate(name)
    if (adapter := find_adapter_config_file(name, **hub)) and not find_file(name, "tokenizer_config.json", **hub):
        base = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"]
        return load_tokenizer(base, trust_remote_code)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **hub)
    if not tokenizer.encode("Answer", add_special_tokens=False):  # transformers makes an empty one from no files
        raise InputError(f"{name} has no tokenizer. Save the model's tokenizer into it.")
    return tokenizer


def denoising_steps(model: Any, asked: int | None) -> int:
    """The steps that were asked for, or else the model's own."""
    steps = asked or (model.config.denoising_steps if model.config.denoises else 1)
    if steps > 1 and not model.config.denoises:
        raise InputError("This model was not trained with hints, so it cannot denoise. Leave out --denoising_steps.")
    return int(steps)

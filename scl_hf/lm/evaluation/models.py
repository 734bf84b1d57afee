"""Opening the model to evaluate."""

from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file

from scl_hf.errors import InputError
from scl_hf.lm.config import ARCHITECTURES, SCLConfig
from scl_hf.lm.evaluation.harness import SharingLM
from scl_hf.lm.evaluation.options import EvaluationOptions
from scl_hf.lm.model import SCLForCausalLM
from scl_hf.training.hardware import has_fast_bf16


def open_model(name: str, options: EvaluationOptions, device: torch.device) -> Any:
    """lm-eval's view of a located SCL model, adapter or plain model. Other architectures get its stock class."""
    dtype = options.dtype or ("bfloat16" if device.type != "cpu" and has_fast_bf16(device) else "float32")
    try:
        model, tokenizer = _load(name, dtype=getattr(torch, dtype), device_map={"": device})
    except InputError:
        raise
    except ValueError as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} cannot be opened as a causal language model: {cause}") from error
    if not tokenizer.encode("Answer", add_special_tokens=False):  # transformers makes an empty one from no files
        raise InputError(f"{name} has no tokenizer. Save the model's tokenizer into it.")

    ours = isinstance(model.config, SCLConfig)
    denoises = ours and model.config.denoises
    steps = options.denoising_steps or (model.config.denoising_steps if denoises else 1)
    if steps > 1 and not denoises:
        raise InputError(f"{name} was not trained with hints, so it cannot denoise. Leave out --denoising_steps.")
    if ours:
        return SharingLM(model, tokenizer, options.batch_size, steps)
    return HFLM(model, backend="causal", tokenizer=tokenizer, batch_size=options.batch_size)


def _load(name: str, **placement: Any) -> tuple[Any, Any]:
    adapter = find_adapter_config_file(name)
    if adapter or AutoConfig.from_pretrained(name, trust_remote_code=False).model_type in ("scl", *ARCHITECTURES):
        model = SCLForCausalLM.from_pretrained(name, **placement)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, use_safetensors=True, **placement)
    if adapter and not cached_file(name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False):
        name = model.get_base_model().name_or_path
    return model.eval(), AutoTokenizer.from_pretrained(name, trust_remote_code=False)

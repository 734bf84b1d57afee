"""Opening the model to evaluate."""

from typing import Any

import torch
from transformers import GenerationConfig

from scl_hf.errors import InputError
from scl_hf.lm.evaluation.harness import SharingLM
from scl_hf.lm.evaluation.options import EvaluationOptions
from scl_hf.lm.inference import load_for_inference


def open_model(name: str, options: EvaluationOptions, device: torch.device) -> Any:
    """lm-eval's view of a model or an adapter. On a CPU it runs in float32 unless asked otherwise."""
    model, tokenizer = load_for_inference(name, options.dtype or ("float32" if device.type == "cpu" else None), device)
    # A task says how it decodes. A penalty or a sampler that the model brings along would change its answers unseen.
    kept = ("bos_token_id", "eos_token_id", "pad_token_id", "cache_implementation")
    model.generation_config = GenerationConfig(**{name: getattr(model.generation_config, name) for name in kept})
    denoises = model.config.denoises
    steps = options.denoising_steps or (model.config.denoising_steps if denoises else 1)
    if steps > 1 and not denoises:
        raise InputError(f"{name} was not trained with hints, so it cannot denoise. Leave out --denoising_steps.")
    return SharingLM(model, tokenizer, options.batch_size, steps)

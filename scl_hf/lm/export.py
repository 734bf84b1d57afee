"""Merging an adapter into its base, and casting the result."""

import logging
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from scl_hf.data.outputs import model_folder
from scl_hf.drafter import FOLDER
from scl_hf.lm import format1
from scl_hf.lm.adapters import attach_adapter
from scl_hf.lm.backbone import is_quantized
from scl_hf.lm.inference import load_for_inference

logger = logging.getLogger(__name__)


def export(name: str, destination: str | Path, dtype: str | None = None) -> None:
    """Save a whole stock model with its tokenizer. `dtype` defaults to the model's, and to float32 after a merge."""
    with model_folder(Path(destination).expanduser()) as draft:
        model, tokenizer = load_for_inference(name, "auto", torch.device("cpu"))
        config, drafter = model.config, model.drafter
        if config.format_version == 1:
            format1.check_foldable(config, name)
        if config.denoises and (config.denoising_steps > 1 or config.start_from_noise):
            logger.warning("Stock loaders and servers decode in one step from no hint, unlike %s.", name)
        model = _merge(model) if isinstance(model, PeftModel) else model
        model = format1.fold_head(model) if config.format_version == 1 else model
        (model.to(getattr(torch, dtype)) if dtype else model).save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        if drafter is not None:
            drafter.save_pretrained(draft / FOLDER)


def _merge(adapted: PeftModel) -> Any:
    """Merge in float32, where a small update is not rounded away."""
    model = adapted.get_base_model()
    if is_quantized(model):
        # The adapter was trained against the quantised values, so those are what it is merged into.
        adapter = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
        config = adapted.active_peft_config
        model = adapted.unload()
        model.dequantize(dtype=torch.float32)
        vars(model.backbone.config).pop("quantization_config", None)
        adapted = attach_adapter(model, config)
        adapted.load_state_dict(adapter, strict=False)
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    if any(isinstance(x, BaseTunerLayer) for x in (inputs, outputs)) and not isinstance(outputs, ModulesToSaveWrapper):
        # Untie first, or the update of either would reach both.
        outputs = outputs.get_base_layer() if isinstance(outputs, BaseTunerLayer) else outputs
        outputs.weight = nn.Parameter(outputs.weight.clone())
    merged = adapted.float().merge_and_unload()
    if merged.get_output_embeddings().weight is not merged.get_input_embeddings().weight:
        merged.backbone.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    return merged

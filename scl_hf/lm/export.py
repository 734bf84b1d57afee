"""Writing an SCL model as a stock one."""

import copy
import logging
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from scl_hf.errors import InputError
from scl_hf.lm.config import SCLConfig
from scl_hf.lm.model import SCLForCausalLM
from scl_hf.training.adapters import attach_adapter
from scl_hf.training.checkpoints import locate

logger = logging.getLogger(__name__)

# Their decoder layer is x + attention(norm(x)), then x + mlp(norm(x)), with no other norm or factor.
FOLDABLE = ("llama", "mistral", "qwen2", "qwen3")


def export_obstacle(config: SCLConfig) -> str | None:
    """Why no stock model equals this one, if so."""
    backbone = config.text_config
    if config.has_head and backbone.model_type not in FOLDABLE:
        return f"the head folds exactly into a layer of {', '.join(FOLDABLE)}, but not of {backbone.model_type}"
    if config.has_head and backbone.intermediate_size < backbone.hidden_size:
        return f"the MLP of this {backbone.model_type} is narrower than the head"
    if config.denoises and config.start_from_noise:
        return "it has start_from_noise, and a stock model draws no noise (set it to false to decode from no hint)"
    return None


@torch.no_grad()
def to_stock_model(model: SCLForCausalLM) -> PreTrainedModel:
    """A stock model with the hint-free logits of `model`, whose weights it shares."""
    config, weights = model.config.stock_config(), model.state_dict()
    weights = {name: weight for name, weight in weights.items() if not name.startswith("scl_head.")}
    if model.scl_head is not None:
        # Without a hint, the head is a decoder layer whose attention outputs zero.
        layer = copy.deepcopy(model.model.layers[-1])
        for name, weight in layer.named_parameters():
            nn.init.constant_(weight, 1 if "norm" in name else 0)
        width, (gate, up) = config.hidden_size, model.scl_head.state.chunk(2)
        layer.mlp.gate_proj.weight[:width] = gate
        layer.mlp.up_proj.weight[:width] = up
        layer.mlp.down_proj.weight[:, :width] = model.scl_head.down
        weights |= layer.state_dict(prefix=f"model.layers.{config.num_hidden_layers}.")
        config.num_hidden_layers += 1
        if getattr(config, "layer_types", None):
            config.layer_types = [*config.layer_types, config.layer_types[-1]]
    with torch.device("meta"):
        architecture = type(AutoModelForCausalLM.from_config(config))
    stock = architecture.from_pretrained(None, config=config, state_dict=weights, dtype=model.dtype)
    stock.generation_config = model.generation_config
    return stock


def export(name: str, destination: str | Path, dtype: str | None = None) -> None:
    """Merge any adapter, fold the head, and save the result with its tokenizer. `dtype` defaults to the model's."""
    destination = Path(destination).expanduser().resolve()
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder. Choose another, or remove it.")
    tokenizer = AutoTokenizer.from_pretrained(locate(name), trust_remote_code=False)
    model = SCLForCausalLM.from_pretrained(name, device_map={"": "cpu"})
    if obstacle := export_obstacle(model.config):
        raise InputError(f"{name} cannot be exported: {obstacle}. Serve it with scl_hf installed.")
    if model.config.denoising_steps > 1:
        logger.warning("The exported model decodes in one step, not in %d.", model.config.denoising_steps)
    if isinstance(model, PeftModel):
        model = _merge(model)
    stock = to_stock_model(model)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:  # an interrupted export leaves no half model
        folder = Path(scratch, "model")
        (stock.to(getattr(torch, dtype)) if dtype else stock).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        folder.replace(destination)


def _merge(adapted: PeftModel) -> SCLForCausalLM:
    """Merge in float32, where a small update is not rounded away."""
    model = adapted.get_base_model()
    if getattr(model, "is_quantized", False):
        # The adapter was trained against the quantised values, so those are what it is merged into.
        adapter = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
        config = adapted.active_peft_config
        model = adapted.unload()
        model.dequantize(dtype=torch.float32)
        for holder in (model.config, model.config.text_config):
            holder.__dict__.pop("quantization_config", None)
        adapted = attach_adapter(model, config)
        adapted.load_state_dict(adapter, strict=False)
    if isinstance(model.get_input_embeddings(), BaseTunerLayer):
        # Untie first, or the update of the embeddings would reach `lm_head` too.
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    merged: SCLForCausalLM = adapted.float().merge_and_unload()
    tied = merged.lm_head.weight is merged.get_input_embeddings().weight
    merged.config.text_config.tie_word_embeddings = tied
    return merged

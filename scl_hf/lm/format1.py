"""All that models of format 1 need. Their head acts before the final norm, and changes the logits even with no hint."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from scl_hf.compat.hub_files import find_file
from scl_hf.compat.loading_report import without_loading_report
from scl_hf.core import Hint
from scl_hf.errors import InputError
from scl_hf.lm.config import SCLConfig
from scl_hf.lm.head import TIME_WIDTH, timed

FINAL_NORM = "model.norm"
# Their decoder layer is x + attention(norm(x)), then x + mlp(norm(x)), with no other norm or factor.
FOLDABLE = ("llama", "mistral", "qwen2", "qwen3")


class Format1Head(nn.Module):
    """r + down(act(gate(u)) * up(u)), where u = concat(rms_norm(r), hint + time(t) - time(T))."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.epsilon = getattr(config, "rms_norm_eps", None) or config.layer_norm_eps
        self.activation = ACT2FN[getattr(config, "hidden_activation", None) or config.hidden_act]
        self.state = nn.Parameter(torch.zeros(2 * width, width))  # gate above up, for the first half of u
        self.hint = nn.Parameter(torch.zeros(2 * width, width))  # the same for the second half
        self.time = nn.Parameter(torch.zeros(width, TIME_WIDTH))
        self.down = nn.Parameter(torch.zeros(width, width))

    def forward(self, state: Tensor, hint: Hint | None = None) -> Tensor:
        gate_and_up = linear(rms_norm(state.to(self.down.dtype), state.shape[-1:], eps=self.epsilon), self.state)
        if hint is not None:
            gate_and_up = gate_and_up + linear(timed(hint, self.time), self.hint)
        gate, up = gate_and_up.chunk(2, dim=-1)
        return state + linear(self.activation(gate) * up, self.down)


def stored_config(name: str, **hub: Any) -> SCLConfig | None:
    """The config of a model, an adapter or a checkpoint, if it is of format 1."""
    path = find_file(name, CONFIG_NAME, **hub)
    if path is None or json.loads(path.read_bytes()).get("model_type") != SCLConfig.model_type:
        return None
    config: SCLConfig = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
    return config


def use_head(model: Any, weights: dict[str, Tensor] | None = None) -> None:
    """Make an `SCLForCausalLM` one of format 1. Without `weights`, a checkpoint or an adapter must fill the head."""
    head = Format1Head(model.backbone.config)
    if weights is not None:
        head.load_state_dict(weights)
    model.set_head(head)
    model.config.format_version = 1
    model.runner.replacements = {FINAL_NORM: nn.Identity()}  # `denoise` applies it, after the head


def load_backbone(load: Callable[..., Any]) -> PreTrainedModel:
    """Transformers would warn of the head's weights, which lie among the backbone's."""
    with without_loading_report():
        backbone, report = load(output_loading_info=True)
    if report["missing_keys"]:
        raise InputError(f"The model's files lack {min(report['missing_keys'])}. Copy or download them again.")
    return backbone


def head_weights(name: str, **hub: Any) -> dict[str, Tensor]:
    index = find_file(name, SAFE_WEIGHTS_INDEX_NAME, **hub)
    files = json.loads(index.read_bytes())["weight_map"] if index else {}
    weights = {}
    for key in ("state", "hint", "time", "down"):
        with safe_open(str(find_file(name, files.get(f"scl_head.{key}", SAFE_WEIGHTS_NAME), **hub)), "pt") as file:
            weights[key] = file.get_tensor(f"scl_head.{key}")
    return weights


def save(model: Any, folder: Path, state_dict: dict[str, Tensor], is_main_process: bool, **kwargs: Any) -> None:
    model.backbone.save_pretrained(folder, is_main_process, state_dict, **kwargs)
    if is_main_process:
        model.config.update({"architectures": ["SCLForCausalLM"], "dtype": model.backbone.dtype})
        model.config.save_pretrained(folder)


def check_foldable(config: SCLConfig, name: str) -> None:
    backbone, obstacle = config.text_config, None
    if backbone.model_type not in FOLDABLE:
        obstacle = f"its head folds exactly into a layer of {', '.join(FOLDABLE)}, but not of {backbone.model_type}"
    elif backbone.intermediate_size < backbone.hidden_size:
        obstacle = f"the MLP of this {backbone.model_type} is narrower than the head"
    elif config.denoises and config.start_from_noise:
        obstacle = "it has start_from_noise, and a stock model draws no noise (set it to false to decode from no hint)"
    if obstacle:
        raise InputError(f"{name} is of format 1 and cannot be exported: {obstacle}. Serve it with scl_hf installed.")


@torch.no_grad()
def fold_head(model: Any) -> PreTrainedModel:
    """A stock model with the hint-free logits of `model`. With no hint, the head is a layer whose attention is zero."""
    config, weights = copy.deepcopy(model.backbone.config), model.backbone.state_dict()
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
    stock = type(model.backbone).from_pretrained(None, config=config, state_dict=weights, dtype=model.dtype)
    stock.generation_config = model.generation_config
    return stock

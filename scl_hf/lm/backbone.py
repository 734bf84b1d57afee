"""What every causal language model has: a text side, and an `lm_head` whose input is its last hidden state."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from scl_hf.compat.modules import view
from scl_hf.errors import InputError


class _StandIn(nn.Module):
    def __init__(self, lm_head: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.lm_head, self.function = lm_head, function

    @property
    def weight(self) -> Any:
        """Some models cast the hidden state to its type."""
        return original(self.lm_head).weight

    def forward(self, hidden: Tensor) -> Tensor:
        return self.function(hidden)


class Backbone:
    """Runs a stock model's own `forward` with another function in place of its `lm_head`, and leaves it unchanged."""

    def __init__(self, model: PreTrainedModel) -> None:
        lm_head = model.get_output_embeddings()
        if not hasattr(original(lm_head), "out_features"):
            raise InputError(f"{type(model).__name__} has no lm_head. Load the model with AutoModelForCausalLM.")
        self.model, self.lm_head_name = model, name_of(lm_head, model)
        self.replacements: Mapping[str, nn.Module] = {}  # more modules to stand in for

    @property
    def lm_head(self) -> Any:
        return self.model.get_submodule(self.lm_head_name)

    def with_lm_head(self, function: Callable[[Tensor], Tensor]) -> Any:
        return view(self.model, {**self.replacements, self.lm_head_name: _StandIn(self.lm_head, function)})

    def hidden_states(self, project: Callable[[Tensor], Tensor] | None = None, /, **inputs: Any) -> tuple[Tensor, Any]:
        """The input of `lm_head` [batch, length, d], and the model's outputs. Only with `project` are there logits."""
        states = []

        def keep(hidden: Tensor) -> Tensor:
            states.append(hidden)
            return hidden.new_zeros(1, 1, original(self.lm_head).out_features) if project is None else project(hidden)

        outputs = self.with_lm_head(keep)(**inputs, return_dict=True)
        return states[0], outputs

    def finish_logits(self, raw: Tensor) -> Tensor:
        """What the model does to the output of `lm_head` [tokens, vocabulary], at the price of a pass of one token."""
        token = raw.new_ones(1, 1).long().to(self.model.device)
        logits: Tensor = self.with_lm_head(lambda _: raw[None])(
            input_ids=token, use_cache=False, return_dict=True
        ).logits
        return logits[0]


def is_multimodal(config: PreTrainedConfig) -> bool:
    return config.get_text_config() is not config


def is_quantized(model: nn.Module) -> bool:
    return bool(getattr(model, "is_quantized", False))


def embedding_layers(model: PreTrainedModel) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def original(layer: Any) -> Any:
    """A layer without what PEFT has put around it."""
    layer = getattr(layer, "original_module", layer)
    return getattr(layer, "base_layer", layer)


def name_of(module: nn.Module, model: nn.Module) -> str:
    return next(name for name, other in model.named_modules() if other is module)


def text_side(model: PreTrainedModel) -> list[nn.Module]:
    """The modules that text passes through: all of them, unless the model also has an encoder of images or sound."""
    if not is_multimodal(model.config):
        return [model]
    return [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()]


def stop_tokens(config: Any) -> list[int]:
    """The `eos_token_id` of a config or a generation config, which may be none, one or several."""
    ids = getattr(config, "eos_token_id", None)
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

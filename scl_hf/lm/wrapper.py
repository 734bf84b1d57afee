"""A model around a stock causal language model, whose weights keep their names."""

from typing import Any

from torch import nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from scl_hf.compat.modules import share_contents
from scl_hf.lm.config import SCLConfig
from scl_hf.lm.kernels import set_mode
from scl_hf.lm.running import Runner
from scl_hf.training.model import SCLPreTrainedModel


def _delegated(name: str) -> Any:
    def method(self: "BackboneWrapper", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.backbone, name)(*args, **kwargs)

    return method


def _changing(name: str) -> Any:
    def method(self: "BackboneWrapper", *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.backbone, name)(*args, **kwargs)
        self.follow_backbone()
        return self if result is self.backbone else result

    return method


class BackboneWrapper(SCLPreTrainedModel, GenerationMixin):
    """The backbone's submodules are its own, so checkpoints, adapters and sharding see the stock names.

    The backbone itself is no submodule, and stays the stock model that it was.
    """

    config: SCLConfig

    def __init__(self, config: SCLConfig, backbone: PreTrainedModel) -> None:
        super().__init__(SCLConfig(attn_implementation="eager"))
        config.text_config = backbone.config
        self.config, self.name_or_path, self.training = config, backbone.name_or_path, backbone.training
        self.runner = Runner(backbone)
        share_contents(self, backbone)

    @property
    def backbone(self) -> Any:
        return self.runner.model

    @property
    def generation_config(self) -> GenerationConfig:
        return self.backbone.generation_config

    @generation_config.setter
    def generation_config(self, value: GenerationConfig) -> None:
        if "runner" in vars(self):  # the base class sets one before there is a backbone
            self.backbone.generation_config = value

    def follow_backbone(self) -> None:
        """Call this when a submodule of the backbone, such as `lm_head`, has been replaced."""
        share_contents(self, self.backbone)
        self.runner.forget()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module) and "runner" in vars(self) and name in dict(self.backbone.named_children()):
            setattr(self.backbone, name, value)

    def train(self, mode: bool = True) -> Any:
        set_mode(self.backbone, mode)
        return nn.Module.train(self, mode)

    get_decoder = _delegated("get_decoder")
    get_input_embeddings = _delegated("get_input_embeddings")
    get_output_embeddings = _delegated("get_output_embeddings")
    tie_weights = _delegated("tie_weights")
    activation_checkpointing_enable = _delegated("activation_checkpointing_enable")
    activation_checkpointing_disable = _delegated("activation_checkpointing_disable")
    gradient_checkpointing_enable = _delegated("gradient_checkpointing_enable")
    gradient_checkpointing_disable = _delegated("gradient_checkpointing_disable")
    set_input_embeddings = _changing("set_input_embeddings")
    set_output_embeddings = _changing("set_output_embeddings")
    resize_token_embeddings = _changing("resize_token_embeddings")
    set_attn_implementation = _changing("set_attn_implementation")
    set_experts_implementation = _changing("set_experts_implementation")
    dequantize = _changing("dequantize")

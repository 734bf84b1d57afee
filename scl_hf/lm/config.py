"""The config of `SCLForCausalLM`."""

import os
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from scl_hf.errors import InputError
from scl_hf.training.config import SCLModelConfig


class SCLConfig(SCLModelConfig):
    """A backbone's config, as `text_config`, with the settings of the head and of the objective."""

    model_type = "scl"
    sub_configs_defaults: ClassVar = {"text_config": SubConfigSpec(config_class=AutoConfig, model_type="llama")}
    remote_classes: ClassVar = {"AutoConfig": "SCLConfig", "AutoModelForCausalLM": "SCLForCausalLM"}
    newest_format: ClassVar = 2

    format_version: int = 2
    text_config: Any = None
    has_head: bool = True
    consistency_weight: float = 1.0  # chosen on the validation split of benchmarks/study.py
    hint_norm: float = 24.0  # the length of a label's embedding, which sets how much a hint reveals
    router_aux_loss_coef: float | None = None  # unset: the backbone's own
    # The model that training started from. An adapter loads its frozen weights from there.
    backbone_name: str | None = None
    backbone_revision: str | None = None
    backbone_checksum: str | None = None

    @property
    def denoises(self) -> bool:
        return self.has_head and self.objective == "scl"

    @property
    def vocab_size(self) -> int:
        return int(self.get_text_config().vocab_size)

    @property
    def max_position_embeddings(self) -> int:
        """A recurrent model may have none, and then this attribute is missing too."""
        return int(self.get_text_config().max_position_embeddings)

    @property
    def router_weight(self) -> float:
        """The weight of a mixture of experts' load-balancing loss. Zero for any other model."""
        text, asked = self.get_text_config(), self.router_aux_loss_coef
        own = getattr(text, "router_aux_loss_coef", 0.0)
        return float(own if asked is None else asked) if hasattr(text, "output_router_logits") else 0.0

    def set_router_weight(self, weight: float) -> None:
        if weight < 0:
            raise InputError(f"router_aux_loss_coef must be 0 or more, not {weight}.")
        self.router_aux_loss_coef = weight

    def get_text_config(self, *args: Any, **kwargs: Any) -> PreTrainedConfig:
        """Of a multimodal backbone, the config of its text side."""
        return self.text_config.get_text_config(*args, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Since format 2, `config.json` is the backbone's own."""
        if self.format_version == 1:
            self.text_config.name_or_path = ""  # transformers leaves it out only at the top level
            super().save_pretrained(save_directory, **kwargs)
        else:
            self.text_config.save_pretrained(save_directory, **kwargs)


AutoConfig.register(SCLConfig.model_type, SCLConfig)

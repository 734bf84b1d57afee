"""The config of `SCLForCausalLM`, and the architectures that it wraps."""

import copy
import os
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from scl_hf.errors import InputError
from scl_hf.training.config import SCLModelConfig

# Each is tested against its own logits. An unknown one might scale logits or mix documents in a way that we miss.
ARCHITECTURES = (
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "llama",
    "mistral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
)


def check_architecture(config: PreTrainedConfig) -> None:
    if config.model_type not in ARCHITECTURES:
        raise InputError(
            f"The architecture {config.model_type!r} is not supported. Use one of: {', '.join(ARCHITECTURES)}."
        )


class SCLConfig(SCLModelConfig):
    """A backbone's config, as `text_config`, with the settings of the head and of the objective."""

    model_type = "scl"
    sub_configs_defaults: ClassVar = {"text_config": SubConfigSpec(config_class=AutoConfig, model_type="llama")}
    remote_classes: ClassVar = {"AutoConfig": "SCLConfig", "AutoModelForCausalLM": "SCLForCausalLM"}

    text_config: Any = None
    has_head: bool = True
    consistency_weight: float = 32.0  # chosen on the validation split of benchmarks/study.py
    hint_norm: float = 24.0  # the length of a label's embedding, which sets how much a hint reveals
    tie_word_embeddings: bool = False
    # The model that training started from. An adapter loads its frozen weights from there.
    backbone_name: str | None = None
    backbone_revision: str | None = None
    backbone_checksum: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        check_architecture(self.text_config)
        self.tie_word_embeddings = self.text_config.tie_word_embeddings

    @property
    def denoises(self) -> bool:
        return self.has_head and self.objective == "scl"

    @property
    def vocab_size(self) -> int:
        return int(self.text_config.vocab_size)

    @property
    def hidden_size(self) -> int:
        return int(self.text_config.hidden_size)

    @property
    def max_position_embeddings(self) -> int:
        return int(self.text_config.max_position_embeddings)

    @property
    def activation(self) -> str:
        return str(getattr(self.text_config, "hidden_activation", None) or self.text_config.hidden_act)

    @property
    def norm_epsilon(self) -> float:
        return float(getattr(self.text_config, "rms_norm_eps", None) or self.text_config.layer_norm_eps)

    @property
    def logit_scale(self) -> float:
        """Cohere multiplies its logits, and Granite divides them."""
        return getattr(self.text_config, "logit_scale", 1.0) / getattr(self.text_config, "logits_scaling", 1.0)

    @property
    def logit_cap(self) -> float | None:
        return getattr(self.text_config, "final_logit_softcapping", None)

    def stock_config(self) -> PreTrainedConfig:
        """The config of the backbone as a causal language model of its own."""
        config = copy.deepcopy(self.text_config)
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
        config.dtype = self.dtype
        return config

    def save_pretrained(self, save_directory: str | os.PathLike[str], *, adapter: bool = False, **kwargs: Any) -> None:
        """A whole model with no head is the backbone, so it is stored as the backbone."""
        self.text_config.name_or_path = ""  # transformers leaves it out only at the top level
        if self.has_head or adapter:
            super().save_pretrained(save_directory, **kwargs)
        else:
            self.stock_config().save_pretrained(save_directory, **kwargs)


AutoConfig.register(SCLConfig.model_type, SCLConfig)

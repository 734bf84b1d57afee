"""The config of `SCLForIndependentSet`."""

from typing import Any, ClassVar

from transformers import AutoConfig

from scl_hf.errors import InputError
from scl_hf.training.config import SCLModelConfig


class IndependentSetConfig(SCLModelConfig):
    """`IndependentSetOptions` explains the settings."""

    model_type = "scl_mis"
    remote_classes: ClassVar = {"AutoConfig": "IndependentSetConfig", "AutoModel": "SCLForIndependentSet"}

    network: str = "light"
    hidden_size: int = 32
    num_layers: int = 12
    layer_repeats: int = 1
    size_weight: float = 0.0
    temperature: float = 1.0
    denoising_steps: int = 5

    def __post_init__(self, **kwargs: Any) -> None:
        if self.network not in ("light", "gated"):
            raise InputError(f"network must be light or gated, not {self.network!r}.")
        if self.hidden_size < 2 or self.hidden_size % 2:
            raise InputError(f"hidden_size must be an even number from 2 up, not {self.hidden_size}.")
        if self.num_layers < 1 or self.layer_repeats < 1:
            raise InputError("num_layers and layer_repeats must be 1 or more.")
        if self.network == "gated" and self.layer_repeats > 1:
            raise InputError("layer_repeats is for the light network. Remove it.")
        if self.size_weight < 0 or self.temperature <= 0:
            raise InputError("size_weight must be 0 or more, and temperature above 0.")
        super().__post_init__(**kwargs)


AutoConfig.register(IndependentSetConfig.model_type, IndependentSetConfig)

"""The config of `SCLForIndependentSet`."""

from dataclasses import field
from typing import Any, ClassVar

from transformers import AutoConfig

from scl_hf.core import ALL_TIMES, T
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
    guess_hints: bool = False
    hint_span: list[int] = field(default_factory=lambda: list(ALL_TIMES))
    denoising_steps: int = 32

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
        check_hint_span(self.hint_span)
        super().__post_init__(**kwargs)


def check_hint_span(span: list[int] | None) -> None:
    """None stands for a span that is not set."""
    if span is not None and not (len(span) == 2 and T >= span[0] > span[1] >= 0):
        raise InputError(f"hint_span must be two falling times from {T} to 0, such as 600 400, not {span}.")


AutoConfig.register(IndependentSetConfig.model_type, IndependentSetConfig)

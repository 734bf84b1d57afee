"""The config of `SCLForNBody`."""

from typing import Any, ClassVar

from transformers import AutoConfig

from scl_hf.errors import InputError
from scl_hf.training.config import SCLModelConfig

NETWORKS = ("equivariant", "gcn", "gat", "ggnn")


class NBodyConfig(SCLModelConfig):
    """`NBodyOptions` explains the settings."""

    model_type = "scl_nbody"
    remote_classes: ClassVar = {"AutoConfig": "NBodyConfig", "AutoModel": "SCLForNBody"}

    network: str = "equivariant"
    hidden_size: int = 64
    num_layers: int = 4
    augment: bool = False
    huber_delta: float | None = None
    units: dict[str, Any] | None = None  # the fields of `Units`; if unset, `SCLTrainer` fits them to its data

    def __post_init__(self, **kwargs: Any) -> None:
        if self.network not in NETWORKS:
            raise InputError(f"network must be one of {', '.join(NETWORKS)}, not {self.network!r}.")
        if self.hidden_size < 8 or self.hidden_size % 8:
            raise InputError(f"hidden_size must be a multiple of 8, not {self.hidden_size}.")
        if self.num_layers < 1:
            raise InputError(f"num_layers must be 1 or more, not {self.num_layers}.")
        if self.huber_delta is not None and self.huber_delta <= 0:
            raise InputError(f"huber_delta must be above 0, not {self.huber_delta}.")
        super().__post_init__(**kwargs)


AutoConfig.register(NBodyConfig.model_type, NBodyConfig)

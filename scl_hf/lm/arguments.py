"""The training arguments of a language model."""

from dataclasses import dataclass
from typing import Any

from scl_hf.data.options import option
from scl_hf.lm.data.options import TextOptions
from scl_hf.training.arguments import ObjectiveArguments


@dataclass
class SCLTrainingArguments(TextOptions, ObjectiveArguments):
    """`TrainingArguments` with the settings of SCL, and those that turn text into tokens. Other tasks take it too."""

    model_init_kwargs: dict[str, Any] | str | None = option(None, "For `from_pretrained`, when the model is a name.")
    router_aux_loss_coef: float | None = option(
        None, "The weight of a mixture of experts' load-balancing loss. Unset: the one in the model's config."
    )

    @property
    def keeps_dtype(self) -> bool:
        return "dtype" in (self.model_init_kwargs or {})

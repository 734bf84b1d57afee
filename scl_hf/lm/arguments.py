"""The training arguments of a language model."""

import inspect
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, ClassVar

from transformers.integrations import is_deepspeed_zero3_enabled

from scl_hf.data.options import option
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.trl_keys import translate_arguments
from scl_hf.training.arguments import ObjectiveArguments
from scl_hf.training.keys import convert_keys, given_at

# Keys of a recipe that go to `from_pretrained`.
LOADING_KEYS = ("attn_implementation", "dtype", "trust_remote_code")


def _taking_trl_keywords(kind: Any) -> Any:
    """Let the dataclass `kind` take the older and TRL's names that a recipe may have."""
    initialise, known = kind.__init__, inspect.signature(kind).parameters

    @wraps(initialise)
    def translating(self: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("overwrite_output_dir", None)  # once a key of TrainingArguments, which Trainer never read
        given, problems = translate_arguments(given_at(kwargs, kind.__name__))
        loading = {key: given.pop(key)[0] for key in LOADING_KEYS if key in given}
        unknown = {key: given[key] for key in given if key not in known}
        if unknown or problems:
            advice = "Data, model and LoRA settings go to SCLTrainer."
            convert_keys(unknown, [kind], Path(), "an argument", advice, problems)
        initialise(self, *args, **{key: value for key, (value, _) in given.items()})
        self.model_init_kwargs = loading | (self.model_init_kwargs or {}) if loading else self.model_init_kwargs

    kind.__init__ = translating
    return kind


@_taking_trl_keywords
@dataclass
class SCLTrainingArguments(TextOptions, ObjectiveArguments):
    """`TrainingArguments` with the settings of SCL, and those that turn text into tokens. Other tasks take it too."""

    supported_by_task: ClassVar = ("neftune_noise_alpha",)

    model_init_kwargs: dict[str, Any] | str | None = option(None, "For `from_pretrained`, when the model is a name.")
    router_aux_loss_coef: float | None = option(
        None, "The weight of a mixture of experts' load-balancing loss. Unset: the one in the model's config."
    )

    @property
    def keeps_dtype(self) -> bool:
        return "dtype" in (self.model_init_kwargs or {})

    def placement(self) -> dict[str, Any]:
        """Where quantised weights load, since they cannot be moved afterwards. ZeRO-3 places them itself."""
        return {} if is_deepspeed_zero3_enabled() else {"device_map": {"": str(self.device)}}

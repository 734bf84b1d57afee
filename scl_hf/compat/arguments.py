"""The private parts of `TrainingArguments` that we extend."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from transformers import TrainingArguments


@dataclass
class ExtendedArguments(TrainingArguments):
    # The keys that `HfArgumentParser` reads as JSON.
    _VALID_DICT_FIELDS: ClassVar = [*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs"]

    def _validate_args(self) -> None:
        # Transformers accepts bf16 on a CPU only with `use_cpu`, which would switch DeepSpeed and FSDP off.
        asked: bool = self.use_cpu
        self.use_cpu: bool = asked or not torch.accelerator.is_available()
        super()._validate_args()
        self.use_cpu = asked

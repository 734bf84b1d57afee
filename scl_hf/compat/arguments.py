"""The private parts of `TrainingArguments` that we extend."""

from dataclasses import dataclass, fields
from typing import get_args, get_origin

import torch
from transformers import TrainingArguments


@dataclass
class ExtendedArguments(TrainingArguments):
    @property
    def _VALID_DICT_FIELDS(self) -> list[str]:
        """The keys whose text is read as JSON: Trainer's, and those of a subclass that take a dictionary."""
        own = [field for field in fields(self) if field.name not in TrainingArguments.__dataclass_fields__]
        mappings = [field.name for field in own if any(get_origin(x) is dict for x in get_args(field.type))]
        return [*TrainingArguments._VALID_DICT_FIELDS, *mappings]

    def _validate_args(self) -> None:
        # Transformers accepts bf16 on a CPU only with `use_cpu`, which would switch DeepSpeed and FSDP off.
        asked: bool = self.use_cpu
        self.use_cpu: bool = asked or not torch.accelerator.is_available()
        super()._validate_args()
        self.use_cpu = asked

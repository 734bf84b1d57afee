"""The recipe keys that choose and load a language model."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from transformers import BitsAndBytesConfig

from scl_hf.data import DataOptions
from scl_hf.errors import require
from scl_hf.training.arguments import BaseTrainingArguments
from scl_hf.training.hardware import FloatType


@dataclass(kw_only=True)
class LoadingOptions(DataOptions):
    model_name_or_path: str
    model_revision: str | None = None
    trust_remote_code: bool = False
    dtype: FloatType | Literal["auto"] | None = None
    attn_implementation: str | None = None
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "nf4"
    bnb_4bit_quant_storage: FloatType | Literal["uint8"] | None = None
    use_bnb_nested_quant: bool = False

    def hub_arguments(self) -> dict[str, Any]:
        revision = {"revision": self.model_revision} if self.model_revision else {}
        return {"trust_remote_code": self.trust_remote_code, **revision}

    def loading_arguments(self, args: BaseTrainingArguments) -> dict[str, Any]:
        """The arguments of `from_backbone`."""
        chosen = {name: getattr(self, name, None) for name in ("dtype", "attn_implementation", "hint_norm")}
        arguments = self.hub_arguments() | {name: value for name, value in chosen.items() if value is not None}
        if self.load_in_4bit or self.load_in_8bit:
            require("bitsandbytes", "quantize")
            arguments |= args.placement()
            arguments["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=self.load_in_4bit,
                load_in_8bit=self.load_in_8bit,
                bnb_4bit_quant_type=self.bnb_4bit_quant_type,
                bnb_4bit_quant_storage=self.bnb_4bit_quant_storage,
                bnb_4bit_use_double_quant=self.use_bnb_nested_quant,
                bnb_4bit_compute_dtype=torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32,
            )
        return arguments


@dataclass(kw_only=True)
class CausalLMOptions(LoadingOptions):
    hint_norm: float | None = None
    sample_prompts: list[str] = field(default_factory=list)
    train_drafter: bool = False
    drafter_kwargs: dict[str, Any] | None = None  # keys of the recipe `drafter`, for that stage

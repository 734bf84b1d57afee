"""The keys of `scl predict` and `scl evaluate` for a language model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from scl_hf.core import check_denoising_steps
from scl_hf.data.options import option
from scl_hf.errors import InputError
from scl_hf.training.hardware import FloatType

BENCHMARKS = ("mmlu", "bbh", "crass")
COLUMN_KEYS = ("dataset_columns", "dataset_text_field")
MAX_NEW_TOKENS = 512

_LEAST = {"max_new_tokens": 1, "limit": 1, "batch_size": 1, "bbh_shots": 0, "num_fewshot": 0}
_OF_TEST_SETS = ("max_new_tokens", "dataset_config", "split", *COLUMN_KEYS, "chat_template_kwargs")
_OF_BENCHMARKS = ("data_dir", "bbh_shots", "crass_seed", "num_fewshot", "include_path", "apply_chat_template")


@dataclass(kw_only=True)
class AnswerOptions:
    max_new_tokens: int | None = option(None, f"The longest answer. Unset: {MAX_NEW_TOKENS}.")
    batch_size: int | None = option(None, "At most so many sequences at a time. Unset: 256, or 16 for benchmarks.")
    dtype: FloatType | None = option(
        None, "Unset: bfloat16 where it is fast. A CPU scores in float32, but for benchmarks of a bfloat16 checkpoint."
    )
    denoising_steps: int | None = option(None, "For generated answers. Unset: the model's.")
    dataset_columns: dict[str, str | None] | None = option(None, "As in a recipe. Unset: as the model trained.")
    dataset_text_field: str | None = option(None, "As in a recipe. Unset: as the model trained.")
    chat_template_kwargs: dict[str, Any] | None = option(None, "Such as {enable_thinking: false}.")

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if (value := getattr(self, name, None)) is not None and value < least:
                raise InputError(f"--{name} must be {least} or more, not {value}.")
        check_denoising_steps(self.denoising_steps)

    @property
    def new_tokens(self) -> int:
        return self.max_new_tokens or MAX_NEW_TOKENS


@dataclass(kw_only=True)
class DatasetOptions(AnswerOptions):
    dataset_name: str | None = option(None, "Your own test set, in any training format: a file, folder or hub id.")
    dataset_config: str | None = option(None, "The configuration of a hub data set.")
    split: str | None = option(None, "Of dataset_name. Unset: its only split, or test.")
    limit: int | None = option(None, "Only the first so many examples, or questions of each subject or task.")

    def dtype_on(self, device: torch.device) -> FloatType | None:
        return self.dtype or ("float32" if device.type == "cpu" else None)


@dataclass(kw_only=True)
class EvaluationOptions(DatasetOptions):
    tasks: list[str] = field(
        default_factory=list,
        metadata={"help": f"Our benchmarks, or any task of lm-eval. Without dataset_name: {','.join(BENCHMARKS)}."},
    )
    data_dir: str | None = option(None, "A folder that holds mmlu/, bbh/ and crass/. Unset: the public sources.")
    output_dir: str | None = option(None, "Unset: MODEL/_evaluation, or runs/evaluations/MODEL for a hub id.")
    apply_chat_template: bool = option(False, "Ask the tasks in the model's chat template, with shots as turns.")
    bbh_shots: int = option(0, "The paper has 0, and INSTRUCTEVAL 3.")
    crass_seed: int = option(0, "Shuffles CRASS's options.")
    num_fewshot: int | None = option(None, "Shots for lm-eval's own tasks. Unset: each task's.")
    include_path: str | None = option(None, "A folder of your own lm-eval task files.")
    confirm_run_unsafe_code: bool = option(False, "Let tasks run the code that the model writes.")

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [name for names in self.tasks for name in names.replace(",", " ").split()]
        if self.tasks and not names:
            raise InputError(f"--tasks names no task. Give a list such as {','.join(BENCHMARKS)}.")
        self.tasks = names or ([] if self.dataset_name else list(BENCHMARKS))
        for needed, keys in {"dataset_name": _OF_TEST_SETS, "tasks": _OF_BENCHMARKS}.items():
            if not getattr(self, needed) and (idle := [key for key in keys if getattr(self, key)]):
                raise InputError(f"--{idle[0]} applies only with --{needed}. Add that, or leave it out.")
        for name in ("data_dir", "include_path"):
            if (folder := getattr(self, name)) is not None and not Path(folder).expanduser().is_dir():
                raise InputError(f"--{name}: {folder} is not a folder.")

"""What to evaluate, and how."""

from dataclasses import dataclass, field
from pathlib import Path

from scl_hf.core import check_denoising_steps
from scl_hf.data.options import option
from scl_hf.errors import InputError
from scl_hf.training.hardware import FloatType

BENCHMARKS = ("mmlu", "bbh", "crass")


@dataclass(kw_only=True)
class EvaluationOptions:
    """The keys of `scl evaluate` for a language model."""

    tasks: list[str] = field(
        default_factory=lambda: list(BENCHMARKS),
        metadata={"help": f"Our benchmarks, or any task of lm-eval. Default: {','.join(BENCHMARKS)}."},
    )
    data_dir: str | None = option(None, "A folder that holds mmlu/, bbh/ and crass/. Unset: the public sources.")
    output_dir: str | None = option(None, "Unset: MODEL/_evaluation, or runs/evaluations/MODEL for a hub id.")
    limit: int | None = option(None, "Only the first so many questions of each subject or task.")
    denoising_steps: int | None = option(None, "For generated answers. Unset: the model's.")
    dtype: FloatType | None = option(None, "Unset: bfloat16 on a GPU that has it, else float32.")
    batch_size: int = option(16, "At most so many sequences at a time.")
    bbh_shots: int = option(0, "The paper has 0, and INSTRUCTEVAL 3.")
    crass_seed: int = option(0, "Shuffles CRASS's options.")
    num_fewshot: int | None = option(None, "Shots for lm-eval's own tasks. Unset: each task's.")
    include_path: str | None = option(None, "A folder of your own lm-eval task files.")
    confirm_run_unsafe_code: bool = option(False, "Let tasks run the code that the model writes.")

    def __post_init__(self) -> None:
        self.tasks = [name for names in self.tasks for name in names.replace(",", " ").split()]
        if not self.tasks:
            raise InputError(f"--tasks names no task. Give a list such as {','.join(BENCHMARKS)}.")
        for name, least in {"limit": 1, "batch_size": 1, "bbh_shots": 0, "num_fewshot": 0}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"--{name} must be {least} or more, not {value}.")
        check_denoising_steps(self.denoising_steps)
        for name in ("data_dir", "include_path"):
            if (folder := getattr(self, name)) is not None and not Path(folder).expanduser().is_dir():
                raise InputError(f"--{name}: {folder} is not a folder.")

"""What to evaluate, and how."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scl_hf.core import T
from scl_hf.errors import InputError

BENCHMARKS = ("mmlu", "bbh", "crass")


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """The options of `scl evaluate`, whose help explains them."""

    tasks: Sequence[str] = BENCHMARKS
    data_dir: str | None = None
    output_dir: str | None = None
    limit: int | None = None
    denoising_steps: int | None = None
    dtype: str | None = None
    batch_size: int = 16
    bbh_shots: int = 0
    crass_seed: int = 0
    num_fewshot: int | None = None
    include_path: str | None = None
    confirm_run_unsafe_code: bool = False

    def __post_init__(self) -> None:
        if not self.tasks:
            raise InputError(f"--tasks names no task. Give a list such as {','.join(BENCHMARKS)}.")
        for name, least in {"limit": 1, "batch_size": 1, "bbh_shots": 0, "num_fewshot": 0}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"--{name} must be {least} or more, not {value}.")
        if self.denoising_steps is not None and not 1 <= self.denoising_steps <= T:
            raise InputError(f"--denoising_steps must be from 1 to {T}, not {self.denoising_steps}.")
        for name in ("data_dir", "include_path"):
            if (folder := getattr(self, name)) is not None and not Path(folder).expanduser().is_dir():
                raise InputError(f"--{name}: {folder} is not a folder.")

"""The training arguments that all tasks share."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar

from accelerate.utils import parse_flag_from_env

from scl_hf.compat.arguments import ExtendedArguments
from scl_hf.data.options import option
from scl_hf.errors import InputError
from scl_hf.training.config import settings_of
from scl_hf.training.hardware import has_fast_bf16
from scl_hf.training.launch import launch_device, refuse_model_parallelism
from scl_hf.training.paths import without_home

_SHARDING_FLAGS = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP")


def without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    """Training arguments as they may be stored."""
    loading = {name: value for name, value in values.items() if name.endswith("_kwargs") and isinstance(value, dict)}
    public = {
        name: {key: each[key] for key in each if key not in ("token", "proxies")} for name, each in loading.items()
    }
    return values | public | {"hub_token": None}


@dataclass
class BaseTrainingArguments(ExtendedArguments):
    """`TrainingArguments` with our defaults, which refuses what our trainers cannot do."""

    supported_by_task: ClassVar[tuple[str, ...]] = ()

    output_dir: str | None = option(None, "Where the model, checkpoints and results go.")
    bf16: bool | None = option(None, "Mixed precision in bf16. By default on where the hardware has it.")
    use_cpu: bool = option(False, "Train on the CPU. Switched on for one process on a machine with no GPU.")
    learning_rate: float = option(2e-5, "The peak learning rate.")
    logging_steps: float = option(10, "Log every so many steps, or this share of all steps.")
    logging_nan_inf_filter: bool = option(False, "Has no effect: a loss that is not finite stops the run.")
    remove_unused_columns: bool = option(False, "Off, since the task's collator decides what it needs.")

    def __post_init__(self) -> None:
        self._refuse_what_cannot_work()
        sharded = self.deepspeed or self.fsdp or any(map(parse_flag_from_env, _SHARDING_FLAGS))
        device = launch_device(self.use_cpu)
        if device.type == "cpu":
            self.dataloader_pin_memory = False
            self.use_cpu = self.use_cpu or not sharded  # without it, accelerate would see each rank as a run of its own
        if self.bf16 is None:
            fp16 = self.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"
            self.bf16 = not fp16 and has_fast_bf16(device)
        self.logging_nan_inf_filter = False  # it would wait for the device in every micro-batch
        super().__post_init__()
        if device.type == "cuda" and self.dataloader_pin_memory:
            self.accelerator_config.non_blocking = True
        if self.accelerator_config.dispatch_batches is None:
            self.accelerator_config.dispatch_batches = False  # it would stack a stream's batches of unequal lengths

    def _refuse_what_cannot_work(self) -> None:
        reasons = {
            "label_smoothing_factor": "it takes the labels from the model, which needs them for its hints",
            "use_liger_kernel": "it is for language models",
            "neftune_noise_alpha": "it is for language models",
            "remove_unused_columns": "it would drop columns that the task's collator reads",
        }
        for name, reason in reasons.items():
            if getattr(self, name) and name not in self.supported_by_task:
                raise InputError(f"{name} cannot be used here: {reason}. Remove it.")
        if not self.average_tokens_across_devices:
            raise InputError("average_tokens_across_devices=False makes the loss depend on the ranks. Remove it.")
        refuse_model_parallelism(self.parallelism_config, self.deepspeed)

    @property
    def keeps_dtype(self) -> bool:
        """Whether the user chose the type of the weights that train. Otherwise it is float32."""
        return False

    @property
    def seed_for_data(self) -> int:
        return int(self.seed if self.data_seed is None else self.data_seed)

    @property
    def n_gpu(self) -> int:
        """One device a process: `nn.DataParallel` would cut batches apart. More GPUs take `accelerate launch`."""
        return min(1, int(super().n_gpu))

    def to_dict(self) -> dict[str, Any]:
        return without_secrets(super().to_dict())  # loggers send this

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, output_dir=os.path.expanduser(state["output_dir"]))

    def __getstate__(self) -> dict[str, Any]:
        # Trainer pickles its arguments into the folder that it uploads.
        return without_secrets(self.__dict__) | {"output_dir": without_home(self.output_dir)}


@dataclass
class ObjectiveArguments(BaseTrainingArguments):
    """The settings of SCL. One that is left at None keeps the model's value."""

    objective: str | None = option(None, "scl, or supervised for plain training with the same data and budget.")
    label_weight: float | None = option(
        None, "Lambda 1, the weight of each of the two label losses. A new model has 1."
    )
    consistency_weight: float | None = option(None, "Lambda 2, the weight of the consistency loss.")
    hint_dropout: float | None = option(None, "The chance that a hint is withheld. A new model has 0.5.")
    label_passes: int | None = option(None, "1 scores one prediction and doubles it; 2 scores both, as in the paper.")
    noise_schedule: str | None = option(None, "linear or cosine.")
    denoising_steps: int | None = option(None, "How many steps the trained model predicts in by default.")
    start_from_noise: bool | None = option(None, "Start prediction from noise, as in the paper, not from no hint.")
    head_learning_rate: float | None = option(None, "The new head's learning rate. The default falls with its width.")

    def __post_init__(self) -> None:
        settings_of(self)
        super().__post_init__()

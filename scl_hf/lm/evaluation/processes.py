"""The processes that share an evaluation's questions."""

from datetime import timedelta
from typing import Any

from accelerate import PartialState
from accelerate.utils import parse_flag_from_env

from scl_hf.errors import InputError
from scl_hf.training.launch import launch_device


def join_processes() -> Any:
    """The state of `accelerate launch`, or of this process alone."""
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED") or parse_flag_from_env("ACCELERATE_USE_FSDP"):
        raise InputError("Evaluation keeps a whole model on each device. Launch it with accelerate_configs/ddp.yaml.")
    # A process whose answers are all cached may wait for hours.
    return PartialState(cpu=launch_device().type == "cpu", timeout=timedelta(days=7))

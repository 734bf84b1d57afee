"""Refusing a launch that would train wrongly, or on the CPU by accident."""

import os
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from accelerate.utils.deepspeed import HfDeepSpeedConfig

from scl_hf.errors import InputError
from scl_hf.training.hardware import default_device

_DEEPSPEED_SIZES = ("tensor_parallel.autotp_size", "sequence_parallel_size", "expert_parallel.autoep_size")


def launch_device(use_cpu: bool = False) -> torch.device:
    """The kind of device to run on. It is the CPU only if that was asked for, or if nothing points to a GPU."""
    if use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return torch.device("cpu")
    device = default_device()
    # GPUs are counted through the driver, even one that is too old for this build of PyTorch.
    if device.type == "cpu" and ("LOCAL_RANK" in os.environ or torch.cuda.device_count()):
        _start_cuda()
    return device


def _start_cuda() -> None:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0].split(". ")[0].rstrip(".")
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        raise InputError(
            f"This run is meant for a GPU, but CUDA does not start: {cause}. torch {torch.__version__} is built "
            f"{build}; check that nvidia-smi shows the GPU, and install a build that its driver supports. "
            "To use the CPU, set use_cpu: true in the recipe or ACCELERATE_USE_CPU=true in the environment."
        ) from error


def refuse_model_parallelism(parallelism_config: Any, deepspeed: dict[str, Any] | str | None) -> None:
    """The loss needs whole sequences and a whole `lm_head`. An accelerate YAML speaks through the environment."""
    sizes = {}
    for name in ("tp_size", "cp_size", "sp_size"):
        sizes[name] = getattr(parallelism_config, name, None)
        sizes[f"parallelism_config_{name}"] = os.environ.get(f"PARALLELISM_CONFIG_{name.upper()}")
    deepspeed = deepspeed or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if deepspeed != "none":
        config = HfDeepSpeedConfig(deepspeed)
        sizes |= {f"DeepSpeed's {name}": config.get_value(name) for name in _DEEPSPEED_SIZES}
    for name, size in sizes.items():
        if int(size or 1) > 1:
            raise InputError(
                f"Tensor, context and expert parallelism are not supported, but {name} is {size}. "
                "Remove it, and use DDP, ZeRO or FSDP2."
            )

"""What this machine computes well."""

from typing import Literal

import torch

FloatType = Literal["float32", "bfloat16", "float16"]


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def has_fast_bf16(device: torch.device) -> bool:
    """Whether `device` multiplies bf16 matrices in hardware. Emulation is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def is_half_on_ampere(tensor: torch.Tensor) -> bool:
    """Whether it is in half precision on an NVIDIA card from Ampere on, as PyTorch's newer kernels ask."""
    return (
        tensor.is_cuda
        and torch.version.hip is None
        and tensor.dtype in (torch.bfloat16, torch.float16)
        and torch.cuda.get_device_capability(tensor.device)[0] >= 8
    )

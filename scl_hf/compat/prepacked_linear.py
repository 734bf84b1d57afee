"""Linear layers on a CPU, from copies of their weights in oneDNN's blocked layout.

`nn.Linear` rearranges its whole weight in every call, which takes as long as multiplying 16 tokens by it. PyTorch
keeps the result only under `torch.compile` with frozen weights, through the two private operators used here. A CPU
that would emulate half precision gets float32 copies, whose products are rounded as the emulation would round them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import psutil
import torch
from torch import Tensor, nn

from scl_hf.compat.modules import replaced_forward

MIN_WEIGHTS = 2**16
MEMORY_SHARE = 0.25  # of what is free, for the copies


class _Copy(NamedTuple):
    weight: Tensor
    checksums: Tensor


_COPIES: WeakKeyDictionary[nn.Linear, _Copy] = WeakKeyDictionary()


@contextmanager
def prepacked_linear(model: nn.Module) -> Iterator[None]:
    """For passes without gradients, while no weight changes. The copies are kept for the next use."""
    layers: list[Any] = [module for module in model.modules() if _can_prepack(module)]
    needed = sum(layer.weight.numel() * _copy_dtype(layer.weight).itemsize for layer in layers if layer not in _COPIES)
    if needed > MEMORY_SHARE * psutil.virtual_memory().available:
        layers = []
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(replaced_forward(layer, partial(_forward, layer, _prepacked(layer))))
        yield


def _can_prepack(module: Any) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module) or not torch.backends.mkldnn.enabled:
        return False
    weight = module.weight
    return bool(
        type(weight) is nn.Parameter
        and weight.is_cpu
        and weight.numel() >= MIN_WEIGHTS
        and weight.is_contiguous()
        and not (weight.shape[1] % 4 or weight.storage_offset() % 4)
        and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and torch.cpu.get_capabilities().get("avx2")
        and torch.backends.mkldnn.is_available()
    )


def _copy_dtype(weight: Tensor) -> torch.dtype:
    native = weight.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if native else torch.float32


def _prepacked(layer: nn.Linear) -> Tensor:
    """A change through `weight.data`, as in merging an adapter, leaves no trace but in the values."""
    weight, kept = layer.weight.detach(), _COPIES.get(layer)
    checksums = weight.view(torch.int64).sum(1)
    if kept is None or not torch.equal(kept.checksums, checksums):
        copy = torch.ops.mkldnn._reorder_linear_weight(weight.to(_copy_dtype(weight)), 16)
        kept = _COPIES[layer] = _Copy(copy, checksums)
    return kept.weight


def _forward(layer: nn.Linear, weight: Tensor, input: Tensor) -> Tensor:
    dtype = layer.weight.dtype
    few = input.numel() <= (0 if dtype == weight.dtype else layer.in_features)  # one token is bound by bytes read
    if few or input.dtype != dtype or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return nn.Linear.forward(layer, input)
    bias = None if layer.bias is None else layer.bias.to(weight.dtype)
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(input.to(weight.dtype), weight, bias, "none", [], "")
    return output.to(dtype)

"""Linear layers on a CPU, from copies of their weights in a blocked layout.

`nn.Linear` rearranges its whole weight in every call, which takes as long as multiplying 16 tokens by it. PyTorch
keeps the result only under `torch.compile` with frozen weights, or in its quantised modules, through the private
operators used here. Where a CPU would emulate half precision, FBGEMM reads the weights as float16 and multiplies in
float32. Everything else goes to oneDNN.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import psutil
import torch
from torch import Tensor, nn

from scl_hf.compat.modules import is_plain_linear, replaced_forward

MIN_WEIGHTS = 2**16
MEMORY_SHARE = 0.25  # of what is free, for the copies

Product = Callable[[Tensor], Tensor]
"""Takes and gives tensors of `product_dtype`."""
Group = tuple[nn.Module, ...]


class _Copy(NamedTuple):
    product: Product
    checksums: Tensor


_COPIES: WeakKeyDictionary[nn.Module, _Copy] = WeakKeyDictionary()  # a group's is kept under its first layer


def product_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which this CPU best multiplies by weights of `dtype`."""
    native = dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
    return dtype if native else torch.promote_types(dtype, torch.float32)


@contextmanager
def prepacked_linear(model: nn.Module, groups: Sequence[Group] = ()) -> Iterator[dict[Group, Product]]:
    """For passes without gradients, while no weight changes. The copies are kept for the next use.

    Args:
        groups: layers that read the same input, and that the caller runs itself. Each group that can be copied gets
            one product, with its layers' outputs side by side. The model's other layers use their copies when called.
    """
    joined = [group for group in groups if all(map(is_plain_linear, group)) and _can_prepack(group)]
    taken = {layer for group in joined for layer in group}
    single: list[Any] = [(module,) for module in model.modules() if module not in taken and _can_prepack((module,))]
    new: list[Any] = [layer for group in joined + single if group[0] not in _COPIES for layer in group]
    too_large = sum(layer.weight.nbytes for layer in new) > MEMORY_SHARE * psutil.virtual_memory().available
    if too_large or _will_unmerge(model):
        joined, single, new = [], [], []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # packing one weight takes one thread
        products = dict(zip(joined + single, (pool.map if new else map)(_prepacked, joined + single), strict=True))
    with ExitStack() as stack:
        for (layer,) in single:
            stack.enter_context(replaced_forward(layer, partial(_forward, layer, products[layer,])))
        yield {group: products[group] for group in joined}


def _will_unmerge(model: nn.Module) -> bool:
    """PEFT takes a merged adapter out of the weights during the first pass for which it is disabled."""
    adapters: list[Any] = [module for module in model.modules() if hasattr(type(module), "unmerge")]
    return any(adapter.merged and adapter.disable_adapters for adapter in adapters)


def _can_prepack(group: Any) -> bool:
    return bool(
        all(type(layer) is nn.Linear and "forward" not in vars(layer) for layer in group)
        and all(_is_plain_weight(layer.weight) and layer.weight.dtype == group[0].weight.dtype for layer in group)
        and len({layer.bias is None for layer in group}) == 1
        and sum(layer.weight.numel() for layer in group) >= MIN_WEIGHTS
        and torch.backends.mkldnn.enabled
        and torch.backends.mkldnn.is_available()
        and torch.cpu.get_capabilities().get("avx2")
    )


def _is_plain_weight(weight: Tensor) -> bool:
    return (
        type(weight) is nn.Parameter
        and weight.is_cpu
        and weight.is_contiguous()
        and not (weight.shape[1] % 4 or weight.storage_offset() % 4)
        and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
    )


def _prepacked(group: Any) -> Product:
    """A change through `weight.data`, as in merging an adapter, leaves no trace but in the values."""
    weights, kept = [layer.weight.detach() for layer in group], _COPIES.get(group[0])
    bias = None if group[0].bias is None else torch.cat([layer.bias.detach() for layer in group]).float()
    sums = [weight.view(torch.int64).sum(1) for weight in weights]
    checksums = torch.cat(sums if bias is None else [*sums, bias.view(torch.int32)])
    if kept is None or not torch.equal(kept.checksums, checksums):
        for layer in group:
            _COPIES.pop(layer, None)
        kept = _COPIES[group[0]] = _Copy(_pack(torch.cat(weights), bias), checksums)
    return kept.product


def _pack(weight: Tensor, bias: Tensor | None) -> Product:
    dtype = product_dtype(weight.dtype)
    copy, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if dtype != weight.dtype and torch.backends.quantized.engine in ("x86", "fbgemm"):
        return _pack_as_float16(copy, bias)
    packed, multiply = torch.ops.mkldnn._reorder_linear_weight(copy, 16), torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


def _pack_as_float16(weight: Tensor, bias: Tensor | None) -> Product:
    """float16 has more digits than bf16 but less range. With a largest entry from 1 to 2^15, it loses only what is
    below float32's precision of that entry. A power of two takes any other weight there.
    """
    low, high = weight.aminmax()
    exponent = math.frexp(max(-low.item(), high.item()))[1]
    scale = 1.0 if 1 <= exponent <= 15 else 2.0 ** (exponent - 15)
    packed = torch.ops.quantized.linear_prepack_fp16(weight.div_(scale), None if bias is None else bias / scale)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default._op  # its wrapper would search the arguments for fakes
    return (lambda x: multiply(x, packed)) if scale == 1 else lambda x: multiply(x, packed).mul_(scale)


def _forward(layer: nn.Linear, product: Product, input: Tensor) -> Tensor:
    dtype = layer.weight.dtype
    unusual = input.ndim < 2 or not input.numel() or input.dtype != dtype
    if unusual or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return nn.Linear.forward(layer, input)
    return product(input.to(product_dtype(dtype))).to(dtype)

"""Keeping a decoder's activations in bf16 while it trains in mixed precision, but for the residual stream.

Under autocast, stock layers take every norm and rotation through float32, and each linear layer then makes and keeps
its own bf16 copy of the same input. In float32 only the norms change, which then keep less and make fewer passes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers import GradientCheckpointingLayer

from scl_hf.compat.modules import replaced_forward

_LIKE_LLAMA = "DeepseekV3 Glm4 Granite Llama Ministral Ministral3 Mistral Mixtral Phi3 Qwen2 Qwen3 Qwen3Moe SmolLM3"
LLAMA_NORMS = {f"{name}RMSNorm" for name in _LIKE_LLAMA.split()}


class _RMSNorm(torch.autograd.Function):
    """The norm is measured in float32. Only the normalised input is kept, in `dtype`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        wide = x.to(torch.promote_types(dtype, torch.float32))
        scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + epsilon).rsqrt()
        unit, weight = (wide * scale).to(dtype), weight.to(dtype)
        ctx.save_for_backward(unit, weight, scale.to(dtype))
        return unit * weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit, weight, scale = ctx.saved_tensors
        product = grad * unit
        along = (product @ weight)[..., None] / len(weight)
        grad_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return (grad * weight).addcmul_(unit, along, value=-1).mul_(scale), grad_weight, None, None


def _in_bf16_training(module: nn.Module, x: Tensor) -> bool:
    device = x.device.type
    return module.training and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16


def _norm(module: Any, x: Tensor) -> Any:
    if _in_bf16_training(module, x):
        return _RMSNorm.apply(x, module.weight, module.variance_epsilon, torch.bfloat16)
    if module.training and x.dtype == module.weight.dtype and x.element_size() >= 4:
        return _RMSNorm.apply(x, module.weight, module.variance_epsilon, x.dtype)
    return type(module).forward(module, x)


def _rotation(module: nn.Module, _: Any, angles: Any) -> Any:
    if isinstance(angles, tuple) and all(x.is_floating_point() and _in_bf16_training(module, x) for x in angles):
        return tuple(x.bfloat16() for x in angles)
    return angles


def _adapter_input(adapter: Any, inputs: tuple[Tensor, ...]) -> None:
    """PEFT casts an adapter's input to float32, which autocast would undo at once."""
    adapter.cast_input_dtype_enabled = not (inputs and _in_bf16_training(adapter, inputs[0]))


@contextmanager
def lean_layers(decoder: nn.Module) -> Iterator[None]:
    """Evaluation is unchanged, and so is a norm of another kind than Llama's, or one with a kernel of its own."""
    layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    with ExitStack() as stack:
        for module in {module for layer in layers for module in layer.modules()}:
            if type(module).__name__ in LLAMA_NORMS and "forward" not in vars(module):
                stack.enter_context(replaced_forward(module, partial(_norm, module)))
            elif hasattr(type(module), "adapter_layer_names"):
                stack.callback(setattr, module, "cast_input_dtype_enabled", True)
                stack.enter_context(module.register_forward_pre_hook(_adapter_input))
        if isinstance(rotation := getattr(decoder, "rotary_emb", None), nn.Module):
            stack.enter_context(rotation.register_forward_hook(_rotation))
        yield

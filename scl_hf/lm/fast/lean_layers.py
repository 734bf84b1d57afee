"""Keeping a decoder's activations in bf16 while it trains in mixed precision, but for the residual stream.

Under autocast, stock layers take every norm and rotation through float32, and each linear layer then makes and keeps
its own bf16 copy of the same input.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers import PreTrainedModel

LLAMA_NORMS = {f"{name}RMSNorm" for name in ("Granite", "Llama", "Mistral", "Phi3", "Qwen2", "Qwen3", "SmolLM3")}


class _RMSNorm(torch.autograd.Function):
    """The norm is measured in float32. Only the normalised input is kept, in bf16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + epsilon).rsqrt()
        unit, weight = (wide * scale).bfloat16(), weight.bfloat16()
        ctx.save_for_backward(unit, weight, scale.bfloat16())
        return unit * weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit, weight, scale = ctx.saved_tensors
        product = grad * unit
        along = (product @ weight)[..., None] / len(weight)
        grad_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return (grad * weight).addcmul_(unit, along, value=-1).mul_(scale), grad_weight, None


def _norm(module: Any, x: Tensor) -> Any:
    return _RMSNorm.apply(x, module.weight, module.variance_epsilon)


class _Switch:
    """A hook on the rotary embedding, which runs before the layers. A copy of the model gets a switch of its own.

    Its setting holds until the next pass begins, so activation checkpointing finds it as it was.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self.adapters = [module for module in modules if isinstance(module, BaseTunerLayer)]
        self.norms = [(module, partial(_norm, module)) for module in modules if type(module).__name__ in LLAMA_NORMS]

    def set(self, lean: bool) -> None:
        for adapter in self.adapters:
            adapter.cast_input_dtype_enabled = not lean  # to float32, which autocast would undo at once
        for norm, forward in self.norms:
            if vars(norm).setdefault("forward", forward) is forward and not lean:
                del norm.forward

    def __call__(self, rotation: nn.Module, inputs: Any, angles: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        device = angles[0].device.type
        in_bf16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
        self.set(lean := in_bf16 and rotation.training)
        return tuple(x.bfloat16() for x in angles) if lean else angles


@contextmanager
def lean_layers(decoder: PreTrainedModel) -> Iterator[None]:
    """Evaluation is unchanged, and so is a norm of another kind than Llama's, or one with a kernel of its own."""
    switch = _Switch(list(decoder.layers.modules()))
    try:
        with decoder.rotary_emb.register_forward_hook(switch):
            yield
    finally:
        switch.set(False)

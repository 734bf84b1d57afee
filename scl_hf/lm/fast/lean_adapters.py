"""LoRA in fewer passes over the activations.

PEFT makes an adapter's output, scales it and adds it, which are three tensors as large as the layer's output. Here one
multiplication adds it in place. Layers that read the same input project it down in one multiplication, and sum its
gradient in place.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from scl_hf.compat.modules import is_plain_linear, replaced_forward

SAME_INPUT = ({"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"})


def _plain_adapter(layer: Any) -> str | None:
    """The name of the layer's adapter, if that is ordinary LoRA whose weights can be read without calling them."""
    if type(layer) is not LoraLinear or layer.disable_adapters or layer.merged or len(layer.active_adapters) != 1:
        return None
    name: str = layer.active_adapters[0]
    if name not in layer.lora_A or name in layer.lora_variant or layer.lora_B[name].bias is not None:
        return None
    plain = all(map(is_plain_linear, (layer.base_layer, layer.lora_A[name], layer.lora_B[name])))
    return name if plain and not any(weight.requires_grad for weight in layer.base_layer.parameters()) else None


class _Projections(torch.autograd.Function):
    """x W^T + b + x A^T B^T for each of several layers. `down` is their A, stacked, and `ups` holds each scaled B."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, bases: list[nn.Linear], *ups: Tensor) -> tuple[Tensor, ...]:
        low, weights, outputs = x @ down.T, [base.weight.to(x.dtype) for base in bases], []
        for base, weight, up, part in zip(bases, weights, ups, low.split([up.shape[1] for up in ups], 1), strict=True):
            bias = None if base.bias is None else base.bias.to(x.dtype)
            outputs.append(nn.functional.linear(x, weight, bias).addmm_(part, up.T))
        ctx.save_for_backward(x, down, low, *weights, *ups)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, down, low, *rest = ctx.saved_tensors
        weights, ups, grad_x = rest[: len(grads)], rest[len(grads) :], None
        grad_low = torch.cat([grad @ up for grad, up in zip(grads, ups, strict=True)], dim=1)
        parts = low.split([up.shape[1] for up in ups], dim=1)
        grad_ups = [(part.T @ grad).T for part, grad in zip(parts, grads, strict=True)]
        if ctx.needs_input_grad[0]:
            grad_x = grads[0] @ weights[0]
            for grad, weight in zip((*grads[1:], grad_low), (*weights[1:], down), strict=True):
                grad_x.addmm_(grad, weight)
        return grad_x, grad_low.T @ x, None, *grad_ups


class _Group:
    """Adapted layers that read one input. The first to be called works out the outputs of all."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # each one's input and output

    def forward(self, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses these operations itself.
        if args or kwargs or not layer.training or torch.compiler.is_compiling() or not (name := _plain_adapter(layer)):
            return type(layer).forward(layer, x, *args, **kwargs)
        seen, output = self.waiting.pop(layer, (None, x))
        if seen is x:
            return output
        down, up, device = layer.lora_A[name].weight, layer.lora_B[name].weight, x.device.type
        autocast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
        if not autocast and up.dtype != dtype:
            return type(layer).forward(layer, x)
        if not _keeps_input(layer, name):  # under dropout, each adapter has an input of its own
            low = nn.functional.linear(layer.lora_dropout[name](x).flatten(0, -2), down)
            output = layer.base_layer(x.flatten(0, -2)).addmm_(low, up.to(dtype).T, alpha=layer.scaling[name])
            return output.unflatten(0, x.shape[:-1])
        layers = [other for other in self.layers if _plain_adapter(other) == name and _keeps_input(other, name)]
        down = torch.cat([other.lora_A[name].weight for other in layers]).to(dtype)
        ups = [(other.lora_B[name].weight * other.scaling[name]).to(dtype) for other in layers]
        outputs = _Projections.apply(x.flatten(0, -2).to(dtype), down, [other.base_layer for other in layers], *ups)
        self.waiting = {other: (x, y.unflatten(0, x.shape[:-1])) for other, y in zip(layers, outputs, strict=True)}
        return self.waiting.pop(layer)[1]


def _keeps_input(layer: Any, name: str) -> bool:
    return isinstance(layer.lora_dropout[name], nn.Identity)


@contextmanager
def lean_adapters(decoder: nn.Module) -> Iterator[None]:
    """Evaluation is unchanged, and so are DoRA, quantised layers and those that ZeRO-3 or FSDP fetch one by one."""
    with ExitStack() as stack:
        for parent in decoder.modules():
            adapted = {name: child for name, child in parent.named_children() if type(child) is LoraLinear}
            groups = [[adapted.pop(name) for name in sorted(names & adapted.keys())] for names in SAME_INPUT]
            for group in map(_Group, [*groups, *([layer] for layer in adapted.values())]):
                for layer in group.layers:
                    if "forward" not in vars(layer):
                        stack.enter_context(replaced_forward(layer, partial(group.forward, layer)))
        yield

"""LoRA in fewer passes over the activations.

PEFT makes an adapter's output, scales it and adds it, which are three tensors as large as the layer's output. Here one
multiplication adds it in place. Adapters that read the same input also project it down in one multiplication.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from scl_hf.compat.modules import is_plain_linear, replaced_forward

SAME_INPUT = ({"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"})


def _plain_adapter(layer: Any) -> str | None:
    """The name of the layer's adapter, if that is ordinary LoRA whose weights can be read without calling them."""
    if type(layer) is not LoraLinear or layer.disable_adapters or layer.merged or len(layer.active_adapters) != 1:
        return None
    name: str = layer.active_adapters[0]
    if name not in layer.lora_A or name in layer.lora_variant or layer.lora_B[name].bias is not None:
        return None
    return name if all(map(is_plain_linear, (layer.base_layer, layer.lora_A[name], layer.lora_B[name]))) else None


class _Group:
    """Adapted layers that read one input. The first to be called projects it down for all."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # each one's input and projection

    def forward(self, layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses these operations itself.
        if args or kwargs or not layer.training or torch.compiler.is_compiling() or not (name := _plain_adapter(layer)):
            return type(layer).forward(layer, x, *args, **kwargs)
        up = layer.lora_B[name].weight
        if up.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type):
            return type(layer).forward(layer, x)
        low, output = self._projected(layer, name, x), layer.base_layer(x.flatten(0, -2))
        return output.addmm_(low, up.to(output.dtype).T, alpha=layer.scaling[name]).unflatten(0, x.shape[:-1])

    def _projected(self, layer: Any, name: str, x: Tensor) -> Tensor:
        seen, low = self.waiting.pop(layer, (None, x))
        if seen is x:
            return low
        # Under dropout, each adapter has an input of its own.
        together = all(
            _plain_adapter(other) == name and isinstance(other.lora_dropout[name], nn.Identity) for other in self.layers
        )
        if not together or len(self.layers) == 1:
            return nn.functional.linear(layer.lora_dropout[name](x).flatten(0, -2), layer.lora_A[name].weight)
        weights = [other.lora_A[name].weight for other in self.layers]
        lows = nn.functional.linear(x.flatten(0, -2), torch.cat(weights)).split(list(map(len, weights)), dim=1)
        self.waiting = {other: (x, low) for other, low in zip(self.layers, lows, strict=True)}
        return self.waiting.pop(layer)[1]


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

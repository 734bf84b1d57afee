"""Compiling the parts of a decoder that gain from it."""

from typing import Any

from torch import nn
from transformers import GradientCheckpointingLayer


def is_dense_mlp(module: nn.Module | None) -> bool:
    return type(module).__name__.endswith("MLP") and not hasattr(module, "experts")


def compile_layers(decoder: nn.Module, **options: Any) -> None:
    """Compile each layer's norms and dense MLP in place.

    All layers share the code, and it holds for any number of tokens. Attention and the choice of experts depend on the
    data, so compiling the whole model would start again at every step.
    """
    for layer in decoder.modules():
        for part in layer.children() if isinstance(layer, GradientCheckpointingLayer) else ():
            if type(part).__name__.endswith("Norm") or is_dense_mlp(part):
                part.compile(dynamic=True, **options)

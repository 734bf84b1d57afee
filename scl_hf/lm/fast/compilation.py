"""Compiling the parts of a decoder that gain from it."""

from typing import Any

from transformers import PreTrainedModel


def compile_layers(decoder: PreTrainedModel, **options: Any) -> None:
    """Compile each layer's norms and MLP in place.

    All layers share the code, and it holds for any number of tokens. Attention depends on the documents' lengths, so
    compiling the whole model would start again at every step.
    """
    for layer in decoder.layers:
        for name, part in layer.named_children():
            if name != "self_attn":
                part.compile(dynamic=True, **options)

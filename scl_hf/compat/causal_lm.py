"""The private names of transformers and PyTorch that the language model reads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedConfig, PreTrainedModel


def attention_name(config: PreTrainedConfig) -> str:
    """There is a public way to set it, but none to read it."""
    return str(config._attn_implementation)


def set_attention_name(config: PreTrainedConfig, name: str) -> None:
    """`set_attn_implementation` walks all modules and may ask the Hub for a kernel, too much for every pass."""
    config._attn_implementation = name


def has_attention_interface(model: PreTrainedModel) -> bool:
    """Whether its layers look their attention up by name. `is_backend_compatible` also asks for more."""
    return bool(model._can_set_attn_implementation())


def wrap_logits_processors(
    model: PreTrainedModel, wrap: Callable[[LogitsProcessorList, GenerationConfig], LogitsProcessorList]
) -> None:
    """Hand all that `generate` prepares to `wrap`. A processor of one's own would run in the middle of them."""
    prepare = model._get_logits_processor

    def wrapped(generation_config: GenerationConfig, **kwargs: Any) -> LogitsProcessorList:
        return wrap(prepare(generation_config, **kwargs), generation_config)

    model._get_logits_processor = wrapped


def report_finishing(model: PreTrainedModel, report: Callable[[bool], None]) -> None:
    """Say before each pass of `generate` whether this rank has finished, and makes it only for the others' sake."""
    ask = model._has_unfinished_sequences

    def asking(this_peer_finished: bool, *args: Any, **kwargs: Any) -> bool:
        report(this_peer_finished)
        return bool(ask(this_peer_finished, *args, **kwargs))

    model._has_unfinished_sequences = asking


def version(weight: Tensor) -> int:
    """Rises whenever the tensor is changed in place."""
    return weight._version


def softmax_backward(grad: Tensor, probabilities: Tensor) -> Tensor:
    """Over the last axis, in one pass and with float32 sums."""
    return torch._softmax_backward_data(grad, probabilities, -1, probabilities.dtype)

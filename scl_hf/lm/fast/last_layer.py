"""Sparing the last layer the tokens whose states no loss reads. Of those, only the keys and values are needed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from scl_hf.lm.fast.attention import PackedMask
from scl_hf.lm.fast.compilation import is_dense_mlp
from scl_hf.lm.fast.prefixes import gather


def last_layer(decoder: nn.Module) -> Any:
    layers = getattr(decoder, "layers", None)
    return layers[-1] if isinstance(layers, nn.ModuleList) and len(layers) else None


class _Selection:
    """The tokens come with the attention's mask, so activation checkpointing finds them again in the backward pass."""

    tokens: Tensor | None = None
    length = 0

    @torch.compiler.disable
    def forget(self, *_: Any) -> None:
        """An MLP that runs before the attention must not take the last batch's tokens."""
        self.tokens = None

    @torch.compiler.disable
    def start(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        mask = kwargs.get("attention_mask")
        self.tokens = mask.batch.read if isinstance(mask, PackedMask) else None

    @torch.compiler.disable
    def select(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        self.length = inputs[0].shape[1] if self.tokens is not None and len(inputs) == 1 and inputs[0].ndim == 3 else 0
        return gather(inputs[0].squeeze(0), self.tokens)[None] if self.length and self.tokens is not None else None

    @torch.compiler.disable
    def put_back(self, _: nn.Module, __: Any, output: Tensor) -> Tensor | None:
        if not self.length or self.tokens is None:
            return None
        return output.new_zeros(1, self.length, output.shape[2]).index_copy_(1, self.tokens.to(output.device), output)


@contextmanager
def selective_last_layer(decoder: nn.Module) -> Iterator[None]:
    """Its attention's output projection and its dense MLP run on a batch's `read` tokens, and give zero elsewhere."""
    layer, selection = last_layer(decoder), _Selection()
    attention, mlp = getattr(layer, "self_attn", None), getattr(layer, "mlp", None)
    with ExitStack() as stack:
        if attention is not None:
            stack.enter_context(layer.register_forward_pre_hook(selection.forget))
            stack.enter_context(attention.register_forward_pre_hook(selection.start, with_kwargs=True))
            for part in (getattr(attention, "o_proj", None), mlp if is_dense_mlp(mlp) else None):
                if part is not None:
                    stack.enter_context(part.register_forward_pre_hook(selection.select))
                    stack.enter_context(part.register_forward_hook(selection.put_back))
        yield

"""Passes through a backbone's own `forward`, over the cache that `generate` made."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_tensor
from transformers import DynamicLayer

from scl_hf.drafter.backbone import run_tapped
from scl_hf.drafter.cache import BufferedLayer, move_to_front


class StockPasses:
    """
    Args:
        layers: those whose outputs each pass returns.
        inputs: what `generate` prepared for the first pass, an empty cache included.
        own_cache: nobody else will get the cache.
    """

    def __init__(self, backbone: Any, layers: Sequence[int], inputs: dict[str, Any], own_cache: bool) -> None:
        self.backbone, self.layers, self.inputs, self.own_cache = backbone, layers, inputs, own_cache
        self.cache, self.dtype = inputs["cache"], backbone.get_input_embeddings().weight.dtype

    def read_prompts(self, input_ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the last position [batch, 1, vocabulary], and the states of all. Padding's position is -1."""
        for index, layer in enumerate(self.cache.layers):
            # A sliding layer forgets by counting columns, which holes would make it do too early.
            if self.own_cache and (type(layer) is DynamicLayer or len(input_ids) > 1):
                self.cache.layers[index] = BufferedLayer()
        inputs = {key: x.to(input_ids.device) if is_tensor(x) else x for key, x in self.inputs.items()}
        logits, states = run_tapped(self.backbone, self.layers, input_ids=input_ids, **inputs)
        self.cache.activate_past_recording()  # only now: a sliding layer would have kept all of a long prompt
        return logits[:, -1:], states

    def verify(self, input_ids: Tensor, positions: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
        """The logits and states of new tokens, which join the cache."""
        inputs = {"input_ids": input_ids, "cache": self.cache, "use_cache": True}
        inputs |= {"position_ids": positions} if "position_ids" in self.inputs else {}
        inputs |= {} if mask is None else {"attention_mask": mask}
        return run_tapped(self.backbone, self.layers, **inputs)

    def keep(self, width: int, kept: int, columns: Tensor | None) -> None:
        """Of the cache's last `width` columns keep `columns` [batch, kept], or else the first `kept`."""
        if columns is not None:
            for layer in self.cache.layers:
                for past in (layer.keys, layer.values) if layer.is_initialized else ():
                    move_to_front(past, width, columns)
        self.cache.crop(kept - width)

    def select(self, rows: Tensor) -> None:
        self.cache.batch_select_indices(rows)

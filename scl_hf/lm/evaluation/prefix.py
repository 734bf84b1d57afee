"""Running the tokens that many prompts begin with only once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from scl_hf.lm.fast.prefixes import shared_start


class SharedPrefix:
    """The keys and values of the longest start that all `sequences` share, up to `longest` tokens."""

    @torch.no_grad()
    def __init__(self, model: Any, sequences: Sequence[Sequence[int]], longest: int) -> None:
        self.tokens = shared_start(sequences)[:longest]
        # Built without the config, a cache keeps every position, even those outside a sliding window.
        self.cache = DynamicCache()
        if self.tokens:
            inputs = torch.tensor([self.tokens], device=model.device)
            model(input_ids=inputs, cache=self.cache, use_cache=True, logits_to_keep=1)

    def cache_for(self, input_ids: Tensor, attention_mask: Tensor, fresh: int) -> DynamicCache:
        """A cache for as many leading columns of a left-padded batch as it can cover, but not the last `fresh`.

        The prefix is shifted right by each sequence's padding. Padding between prefix and question would be simpler,
        but would use up a part of a sliding window.
        """
        padding = (attention_mask == 0).sum(1)
        sequences = zip(input_ids.tolist(), padding.tolist(), strict=True)
        known = min(start + len(shared_start([sequence[start:], self.tokens])) for sequence, start in sequences)
        columns = torch.arange(min(known, input_ids.shape[1] - fresh), device=padding.device)
        positions = (columns - padding[:, None]).clamp(min=0)  # [sequences, columns]; the mask hides what padding gets
        cache = DynamicCache()
        for index, layer in enumerate(self.cache.layers if len(columns) else []):
            keys, values = (states[0][:, positions].transpose(0, 1) for states in (layer.keys, layer.values))
            cache.update(keys, values, index)
        return cache

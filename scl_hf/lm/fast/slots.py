"""A key-value cache with one slot a sequence, and the forward pass that runs on it without padding.

A pass holds the new prompts' tokens, end to end, and then the last token of every slot. Attention itself keeps the keys
and values, so the model runs as it does on a packed batch in training.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from scl_hf.compat.causal_lm import attention_name, set_attention_name
from scl_hf.lm.fast.attention import QUERY_BLOCK, restoring_attention, stock_attention

ATTENTION = "scl_slots"
GROWTH = 64  # tokens that a full slot grows by, at least
CPU_GROUP = 8  # slots that attend in one call, and so are padded to one length

_RUNNING: ContextVar["SlotCache"] = ContextVar("slot cache")


class Prefill(NamedTuple):
    """A slot's tokens up to `start` are copied from the slot `source`, and those from there to `end` are run."""

    slot: int
    source: int
    start: int
    end: int


class SlotCache:
    def __init__(self, model: Any) -> None:
        """`model` is a stock causal language model on the fast path, with SDPA or eager attention."""
        self.model, self.config = model, model.config.get_text_config()
        self.implementation = attention_name(self.config).removeprefix("scl_")
        self.layers: list[list[Tensor]] = []  # keys and values [slots, heads, capacity, d], in the order of their use
        self.tokens = np.full((0, 0), -1)  # [slots, capacity]: whose keys and values are stored, or soon will be
        self._prefills: list[Prefill] = []

    @property
    def bytes_per_token(self) -> int:
        """Zero before the first pass."""
        return sum(states[0, :, 0].nbytes for layer in self.layers for states in layer)

    def reserve(self, slots: int, length: int, most_slots: int, most_length: int) -> None:
        """Make room for `slots` sequences of `length` tokens. If that takes a copy, leave more, up to the limits."""
        before = self.tokens
        if slots <= len(before) and length <= before.shape[1]:
            return
        self.tokens = np.full((most_slots, min(most_length, length + max(GROWTH, length // 4))), -1)
        kept, width = map(min, before.shape, self.tokens.shape)
        self.tokens[:kept, :width] = before[:kept, :width]
        for layer in self.layers:
            for part, states in enumerate(layer):
                layer[part] = self._allocate(states)
                layer[part][:kept, :, :width] = states[:kept, :, :width]

    def _allocate(self, like: Tensor) -> Tensor:
        """Zeros, since a mask does not hide NaN."""
        return like.new_zeros(len(self.tokens), like.shape[1], self.tokens.shape[1], like.shape[3])

    def admit(self, slot: int, prompt: Sequence[int]) -> int:
        """Start `prompt` in the next pass, from the longest beginning that any slot holds. Count the tokens to run."""
        end = len(prompt) - 1
        shared = np.logical_and.accumulate(self.tokens[:, :end] == prompt[:end], axis=1).sum(1)
        source = slot if shared[slot] == shared.max() else int(shared.argmax())
        self._prefills.append(Prefill(slot, source, int(shared[source]), end))
        self.tokens[slot, :end], self.tokens[slot, end:] = prompt[:end], -1
        return end - int(shared[source])

    def move(self, source: int, slot: int) -> None:
        length = int((self.tokens[source] >= 0).sum())
        self.tokens[slot] = self.tokens[source]
        for states in (states for layer in self.layers for states in layer):
            states[slot, :, :length] = states[source, :, :length]

    def next_logits(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """[slots, vocabulary] for the sequences in the first slots, of which only the last tokens are not yet known."""
        last, self._ends = [tokens[-1] for tokens in sequences], [len(tokens) - 1 for tokens in sequences]
        tokens = np.concatenate([*(self.tokens[p.slot, p.start : p.end] for p in self._prefills), last])
        positions = np.concatenate([*(np.arange(p.start, p.end) for p in self._prefills), self._ends])
        input_ids, position_ids = (torch.tensor(x[None], device=self.model.device) for x in (tokens, positions))
        self._positions, self._slots = position_ids[0, -len(last) :], torch.arange(len(last), device=input_ids.device)
        self._depth, self._masks = 0, dict[tuple[int | None, torch.dtype, torch.device], Tensor]()
        running = _RUNNING.set(self)
        try:
            with restoring_attention(self.config):
                set_attention_name(self.config, ATTENTION)  # it has no mask function, so the model builds no mask
                output = self.model(input_ids, position_ids=position_ids, use_cache=False, logits_to_keep=len(last))
        finally:
            _RUNNING.reset(running)
        self.tokens[range(len(last)), self._ends], self._prefills = last, []
        logits: Tensor = output.logits[0, -len(last) :]
        return logits

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any) -> Tensor:
        """[1, heads, tokens, d] -> [1, tokens, heads, d]"""
        if self._depth == len(self.layers):
            self.layers.append([self._allocate(key), self._allocate(value)])
        layer, stock = self.layers[self._depth], stock_attention(self.implementation, module)
        self._depth += 1
        window, outputs, at = kwargs.get("sliding_window"), [], 0

        def attend(queries: Tensor, slots: slice, first: int, last: int, mask: Tensor) -> None:
            """The queries lie between the positions `first` and `last`."""
            seen = slice(max(0, first + 1 - window) if window else 0, last + 1)
            output = stock(module, queries, *(states[slots, :, seen] for states in layer), mask[..., seen], **kwargs)[0]
            outputs.append(output.flatten(0, 1))

        for slot, source, start, end in self._prefills:
            for states, new in zip(layer, (key, value), strict=True):
                if source != slot:
                    states[slot, :, :start] = states[source, :, :start]
                states[slot, :, start:end] = new[0, :, at : at + end - start]
            for first in range(start, end, QUERY_BLOCK):
                positions = torch.arange(first, min(end, first + QUERY_BLOCK), device=query.device)
                mask = _mask(positions, first + len(positions), window, query.dtype)[None, None]
                queries, at = query[:, :, at : at + len(positions)], at + len(positions)
                attend(queries, slice(slot, slot + 1), first, first + len(positions) - 1, mask)

        slots, positions = self._slots.to(key.device), self._positions.to(key.device)  # `device_map` spreads layers
        for states, new in zip(layer, (key, value), strict=True):
            states[slots, :, positions] = new[0, :, at:].transpose(0, 1)
        if (kind := (window, query.dtype, key.device)) not in self._masks:
            self._masks[kind] = _mask(positions, max(self._ends) + 1, window, query.dtype)[:, None, None]
        queries, size = query[:, :, at:].transpose(0, 2), CPU_GROUP if query.is_cpu else len(self._ends)
        for first in range(0, len(self._ends), size):
            group = slice(first, min(first + size, len(self._ends)))
            ends, mask = self._ends[group], self._masks[kind][group]
            attend(queries[group], group, min(ends), max(ends), mask)
        return torch.cat(outputs)[None]


def _mask(positions: Tensor, length: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """[queries, length], to add to the scores."""
    distance = positions[:, None] - torch.arange(length, device=positions.device)
    hidden = (distance < 0) | (distance >= (window or length))
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, None]:
    return _RUNNING.get().attend(module, query, key, value, **kwargs), None


AttentionInterface.register(ATTENTION, _attention)

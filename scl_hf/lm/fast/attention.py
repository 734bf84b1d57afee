"""Attention over a packed sequence, in which each document attends to itself alone."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from scl_hf.compat.causal_lm import attention_name, set_attention_name
from scl_hf.lm.fast.cpu_attention import cpu_attention
from scl_hf.lm.fast.packing import PackedBatch
from scl_hf.training.hardware import is_half_on_ampere

QUERY_BLOCK = 512  # queries at a time, where attention needs an explicit mask
LONG_DOCUMENT = 2048  # tokens
# Of PyTorch's padding-free kernel. Some cards have no backward pass for those from 200 to 224.
VARLEN_HEAD_SIZES = {*range(8, 193, 8), *range(232, 257, 8)}
# The implementations that we apply to each document, and our names for them. On padded batches they are the stock ones.
PER_DOCUMENT = {"sdpa": "scl_sdpa", "eager": "scl_eager"}
_running = threading.local()  # models pass nothing of ours to the mask function


def runs_per_document(config: PreTrainedConfig) -> bool:
    """Only then can documents share their beginnings."""
    return attention_name(config) in (*PER_DOCUMENT, *PER_DOCUMENT.values())


def knows_documents(config: PreTrainedConfig) -> bool:
    return runs_per_document(config) or "flash" in attention_name(config) or attention_name(config) == "flex_attention"


@contextmanager
def restoring_attention(config: PreTrainedConfig) -> Iterator[None]:
    before = attention_name(config)
    try:
        yield
    finally:
        set_attention_name(config, before)


@contextmanager
def packed_arguments(
    batch: PackedBatch, config: PreTrainedConfig, notes: set[str], routed: bool = False
) -> Iterator[dict[str, Any]]:
    """The arguments of `forward` that keep the documents apart. Attention adds to `notes` what it could not honour."""
    name, positions = attention_name(config), batch.distinct(batch.position_ids[None])
    arguments: dict[str, Any] = {"position_ids": positions, "use_cache": False}
    if runs_per_document(config):
        # Without a mask, transformers would search the positions for the documents, and wait for the device.
        arguments["attention_mask"] = torch.ones_like(positions)
        if batch.prefixes and routed:  # the router loss weighs each token by its mask: here, by the documents with it
            source = batch.prefixes.source
            arguments["attention_mask"] = torch.zeros_like(positions).index_add_(
                1, source, torch.ones_like(source)[None]
            )
        _running.packed = batch, notes
        set_attention_name(config, PER_DOCUMENT.get(name, name))
    elif "flash" in name:
        arguments |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), batch.offsets)
        arguments |= dict.fromkeys(("max_length_q", "max_length_k"), max(batch.lengths))
    try:
        yield arguments  # flex attention reads the documents from the positions
    finally:
        _running.packed = None
        if not torch.is_grad_enabled():  # activation checkpointing reads the name again in the backward pass
            set_attention_name(config, name)


class PackedMask:
    """What layers get in place of a [tokens, tokens] mask."""

    def __init__(self, batch: PackedBatch, notes: set[str], window: int | None) -> None:
        self.batch, self.notes, self.window = batch, notes, window


def _mask(name: str, **kwargs: Any) -> Any:
    if (packed := getattr(_running, "packed", None)) is None:
        return _STOCK_MASKS[name](**kwargs)
    batch, notes = packed
    return PackedMask(batch, notes, kwargs.get("local_size"))


def stock_attention(name: str, module: nn.Module) -> Any:
    """Each architecture has an eager attention of its own."""
    return sys.modules[type(module).__module__].eager_attention_forward if name == "eager" else _STOCK[name]


def _attention(
    name: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """The stock implementation `name`, applied to each document. [1, heads, tokens, d] -> [1, tokens, heads, d]"""
    stock = stock_attention(name, module)
    if not isinstance(attention_mask, PackedMask):
        result: tuple[Tensor, Tensor | None] = stock(module, query, key, value, attention_mask, **kwargs)
        return result
    # No short test would show a long chunk, or a choice among many keys.
    tensors = {argument for argument, given in kwargs.items() if isinstance(given, Tensor)}
    if attention_mask.window != kwargs.get("sliding_window") or tensors - {"position_ids", "s_aux"}:
        attention_mask.notes.add("its attention is limited in a way that only a mask can say")
    return _per_document(stock, name == "sdpa", module, query, key, value, attention_mask.batch, **kwargs), None


@torch.compiler.disable  # each batch has other lengths, and would be compiled anew
def _per_document(
    stock: Callable[..., Any],
    fused: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: PackedBatch,
    **kwargs: Any,
) -> Tensor:
    prefixes, window, scale = batch.prefixes, kwargs.get("sliding_window"), kwargs.get("scaling")
    plain = (
        fused and not kwargs.get("dropout") and kwargs.get("softcap") is None and kwargs.get("position_bias") is None
    )

    def spread(heads: Tensor) -> Tensor:
        return heads if prefixes is None else prefixes.spread(heads.transpose(1, 2)).transpose(1, 2)

    own_lengths = batch.lengths if prefixes is None else prefixes.own_lengths
    # In float32, the fused kernel is as fast without a backward pass, and on long documents that need no mask.
    trains = torch.is_grad_enabled() and value.dtype != torch.float16
    is_long = max(own_lengths) > LONG_DOCUMENT and max(batch.lengths) <= (window or len(batch.index))
    if plain and value.is_cpu and (value.dtype == torch.bfloat16 or (trains and not is_long)):
        spans = prefixes.spans if prefixes else [[range(*ends)] for ends in pairwise([0, *accumulate(own_lengths)])]
        return cpu_attention(query, key, value, spans, own_lengths, scale, window)
    key, value = spread(key), spread(value)
    if plain and key.shape[-1] == value.shape[-1] in VARLEN_HEAD_SIZES and is_half_on_ampere(value):
        return _varlen(query, key, value, batch, scale, window)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        output: Tensor = stock(module, q, k, v, mask, **kwargs)[0]
        return output

    outputs = []
    for q, k, v in zip(query.split(own_lengths, 2), *(x.split(batch.lengths, 2) for x in (key, value)), strict=True):
        shared, reach = k.shape[2] - q.shape[2], window or k.shape[2]
        if fused and k.shape[2] <= reach and shared <= q.shape[2]:  # idle queries cost less than a mask
            outputs.append(attend(nn.functional.pad(q, (0, 0, shared, 0)) if shared else q, k, v, None)[:, shared:])
        elif q.shape[2]:
            outputs += _in_blocks(attend, q, k, v, reach)
    return torch.cat(outputs, dim=1)


def _in_blocks(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, window: int) -> list[Tensor]:
    """Masked attention of the last tokens. To keep memory linear, blocks are recomputed in the backward pass."""

    def block(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = torch.arange(k.shape[2], device=q.device)
        distance = keys[-q.shape[2] :, None] - keys
        mask = q.new_zeros(distance.shape).masked_fill((distance < 0) | (distance >= window), -torch.inf)
        return attend(q, k, v, mask[None, None])

    if q.shape[2] <= QUERY_BLOCK:
        return [block(q, k, v)]
    outputs, shared = [], k.shape[2] - q.shape[2]
    for start in range(shared, k.shape[2], QUERY_BLOCK):
        queries = slice(start - shared, start - shared + QUERY_BLOCK)
        keys = slice(max(0, start - window + 1), start + QUERY_BLOCK)
        outputs.append(checkpoint(block, q[:, :, queries], k[:, :, keys], v[:, :, keys], use_reentrant=False))
    return outputs


def _varlen(
    query: Tensor, key: Tensor, value: Tensor, batch: PackedBatch, scale: float | None, window: int | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": scale, "window_size": (-1 if window is None else window - 1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = True
    else:  # torch 2.11
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    # Under autocast the rotary embedding leaves queries and keys in float32.
    q, k, v = (x.squeeze(0).transpose(0, 1).to(value.dtype).contiguous() for x in (query, key, value))
    # Where a document has fewer queries than keys, the kernel takes them for its last tokens.
    shared = batch.prefixes
    own_offsets, own_lengths = (shared.own_offsets, shared.own_lengths) if shared else (batch.offsets, batch.lengths)
    output = varlen_attn(q, k, v, own_offsets, batch.offsets, max(own_lengths), max(batch.lengths), **options)
    assert isinstance(output, Tensor)
    return output[None]


_STOCK, _STOCK_MASKS = AttentionInterface(), AttentionMaskInterface()
for _name, _alias in PER_DOCUMENT.items():
    AttentionInterface.register(_alias, partial(_attention, _name))
    AttentionMaskInterface.register(_alias, partial(_mask, _name))

"""Running a backbone over the real tokens of a batch only, each document attending to itself alone."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from scl_hf.errors import InputError
from scl_hf.lm.fast.cpu_attention import cpu_attention
from scl_hf.lm.fast.prefixes import Prefixes, shared_prefixes
from scl_hf.training.model import IGNORE

QUERY_BLOCK = 512  # queries at a time, where attention needs an explicit mask
PER_DOCUMENT = {"sdpa": "scl_sdpa", "eager": "scl_eager"}


def continuations(real: Tensor, position_ids: Tensor | None) -> Tensor:
    """[rows, length]: which tokens continue the document of the token before them. A position that falls starts one."""
    continues = torch.zeros_like(real)
    continues[:, 1:] = real[:, 1:] & real[:, :-1]
    if position_ids is not None:
        continues[:, 1:] &= position_ids[:, 1:] > position_ids[:, :-1]
    return continues


def learned_tokens(labels: Tensor, real: Tensor, position_ids: Tensor | None) -> Tensor:
    """[rows, length]: which tokens have a label, and a token before them to be predicted from."""
    return continuations(real, position_ids) & (labels != IGNORE)


@dataclass
class Documents:
    """Where the documents of a [rows, length] batch lie once its padding is gone."""

    shape: torch.Size
    index: Tensor  # [tokens]: each real token's place in the flattened batch
    offsets: Tensor  # [documents + 1], int32
    lengths: list[int]
    prefixes: Prefixes | None = None  # with them, the packed row holds each shared beginning once

    @classmethod
    def of(cls, real: Tensor, position_ids: Tensor | None) -> "Documents":
        index = real.flatten().nonzero()[:, 0]
        starts = (~continuations(real, position_ids)).flatten()[index].nonzero()[:, 0]
        offsets = nn.functional.pad(starts, (0, 1), value=len(index)).int()
        return cls(real.shape, index, offsets, offsets.diff().tolist())

    def share_prefixes(self, input_ids: Tensor, config: PreTrainedConfig) -> None:
        if config._attn_implementation in (*PER_DOCUMENT, *PER_DOCUMENT.values()):
            self.prefixes = shared_prefixes(input_ids.flatten()[self.index], self.lengths)

    def pack(self, padded: Tensor) -> Tensor:
        """[rows, length, ...] -> [1, tokens, ...]"""
        return self.distinct(padded.flatten(0, 1)[self.index][None])

    def distinct(self, row: Tensor) -> Tensor:
        return row if self.prefixes is None else row.index_select(1, self.prefixes.distinct)

    def unpack(self, packed: Tensor) -> Tensor:
        """[1, tokens, d] -> [rows, length, d], zero at the padding."""
        packed = packed if self.prefixes is None else self.prefixes.spread(packed)
        padded = packed.new_zeros(self.shape.numel(), packed.shape[-1])
        return padded.index_copy(0, self.index, packed[0]).unflatten(0, self.shape)

    def backbone_arguments(self, config: PreTrainedConfig) -> dict[str, Any]:
        """What keeps the documents of the packed row apart under the backbone's attention implementation."""
        starts = self.offsets[:-1].repeat_interleave(self.offsets.diff(), output_size=len(self.index))
        positions = torch.arange(len(self.index), device=starts.device) - starts
        arguments: dict[str, Any] = {"position_ids": self.distinct(positions[None]), "use_cache": False}
        name = config._attn_implementation
        if name in PER_DOCUMENT or name in PER_DOCUMENT.values():
            # Not switched back: activation checkpointing reads it again in the backward pass.
            config._attn_implementation = PER_DOCUMENT.get(name, name)
            # Transformers passes a 4-D mask through as it is, instead of building a [tokens, tokens] one.
            return arguments | {"documents": self, "attention_mask": starts.new_zeros(1, 1, 1, 1)}
        if "flash" in name:
            offsets, longest = self.offsets, max(self.lengths)
            return arguments | {
                "cu_seq_lens_q": offsets,
                "cu_seq_lens_k": offsets,
                "max_length_q": longest,
                "max_length_k": longest,
            }
        if name == "flex_attention":  # reads the documents from the positions
            return arguments
        raise InputError(
            f"attn_implementation {name!r} is not known to keep documents apart. "
            "Use sdpa, eager, flex_attention or a flash attention."
        )


def _attention(
    name: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    documents: Documents | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The stock implementation `name`, applied to each document. [1, heads, tokens, d] -> [1, tokens, heads, d]"""
    stock = sys.modules[type(module).__module__].eager_attention_forward if name == "eager" else _STOCK[name]
    if documents is None:
        result: tuple[Tensor, Tensor | None] = stock(module, query, key, value, attention_mask, **kwargs)
        return result
    return _per_document(stock, name == "sdpa", module, query, key, value, documents, **kwargs), None


@torch.compiler.disable  # each batch has other lengths, and would be compiled anew
def _per_document(
    stock: Callable[..., Any],
    fused: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents,
    **kwargs: Any,
) -> Tensor:
    prefixes, window, scale = documents.prefixes, kwargs.get("sliding_window"), kwargs.get("scaling")
    plain = fused and not kwargs.get("dropout") and kwargs.get("softcap") is None

    def spread(heads: Tensor) -> Tensor:
        return heads if prefixes is None else prefixes.spread(heads.transpose(1, 2)).transpose(1, 2)

    key, value, longest = spread(key), spread(value), max(documents.lengths)
    if plain and value.is_cpu and value.dtype == torch.bfloat16 and longest <= (window or longest):
        own = documents.lengths if prefixes is None else prefixes.own_lengths
        return cpu_attention(query, key, value, own, documents.lengths, scale)
    if plain and _has_varlen_kernel(value):
        return documents.distinct(_varlen(spread(query), key, value, documents, scale, window))

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        output: Tensor = stock(module, q, k, v, mask, **kwargs)[0]
        return output

    outputs = []
    for q, k, v in zip(*(x.split(documents.lengths, dim=2) for x in (spread(query), key, value)), strict=True):
        reach = window or q.shape[2]
        outputs += [attend(q, k, v, None)] if fused and q.shape[2] <= reach else _in_blocks(attend, q, k, v, reach)
    return documents.distinct(torch.cat(outputs, dim=1))


def _in_blocks(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, window: int) -> list[Tensor]:
    """Masked attention in linear memory: a long document's blocks are recomputed in the backward pass."""

    def block(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys = torch.arange(k.shape[2], device=q.device)
        distance = keys[-q.shape[2] :, None] - keys
        mask = q.new_zeros(distance.shape).masked_fill((distance < 0) | (distance >= window), -torch.inf)
        return attend(q, k, v, mask[None, None])

    if q.shape[2] <= QUERY_BLOCK:
        return [block(q, k, v)]
    outputs = []
    for start in range(0, q.shape[2], QUERY_BLOCK):
        queries, seen = slice(start, start + QUERY_BLOCK), slice(max(0, start - window + 1), start + QUERY_BLOCK)
        outputs.append(checkpoint(block, q[:, :, queries], k[:, :, seen], v[:, :, seen], use_reentrant=False))
    return outputs


def _has_varlen_kernel(value: Tensor) -> bool:
    """PyTorch's padding-free kernel needs half precision, an NVIDIA card from Ampere on, and a head that fits."""
    return (
        value.is_cuda
        and torch.version.cuda is not None
        and value.dtype in (torch.bfloat16, torch.float16)
        and value.shape[-1] in range(8, 129, 8)
        and torch.cuda.get_device_capability(value.device)[0] >= 8
    )


def _varlen(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None, window: int | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # Under autocast the rotary embedding leaves queries and keys in float32.
    q, k, v = (x[0].transpose(0, 1).to(value.dtype).contiguous() for x in (query, key, value))
    offsets, longest = documents.offsets, max(documents.lengths)
    reach = (-1 if window is None else window - 1, 0)
    output = varlen_attn(q, k, v, offsets, offsets, longest, longest, scale=scale, window_size=reach, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output[None]


_STOCK = AttentionInterface()
for _name, _alias in PER_DOCUMENT.items():
    AttentionInterface.register(_alias, partial(_attention, _name))
    # Without a mask function, ordinary padded batches would get no mask under this name.
    AttentionMaskInterface.register(_alias, AttentionMaskInterface()[_name])

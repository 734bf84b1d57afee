"""Causal attention over documents by matrix multiplications, for bf16 on a CPU, where the fused kernel is slow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scl_hf.compat.causal_lm import softmax_backward

BLOCK = 224  # at most so many queries at a time, which skips most of a long document's masked half
KEPT_KEYS = 2048  # a block that sees more makes its weights again in the backward pass, so memory stays linear


def _blocks(query_lengths: Sequence[int], key_lengths: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Each block's queries, and the keys that the last of them sees."""
    first_query = first_key = 0
    for queries, keys in zip(query_lengths, key_lengths, strict=True):
        count = -(-queries // BLOCK)
        for number in range(count):
            start, stop = queries * number // count, queries * (number + 1) // count
            yield slice(first_query + start, first_query + stop), slice(first_key, first_key + keys - queries + stop)
        first_query, first_key = first_query + queries, first_key + keys


@contextmanager
def _wide_results() -> Iterator[None]:
    """Products of float32 tensors may round their factors to bf16, which is faster, but not their result."""
    setting: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        with torch.autocast("cpu", enabled=False):
            yield
    finally:
        setting.fp32_precision = before


def _weights(q: Tensor, k: Tensor, future: Tensor, scale: float) -> Tensor:
    """Scores are float32: large ones, as Qwen has, do not survive rounding to bf16."""
    groups, count, heads, _ = q.shape
    scores = future.new_empty(groups, count * heads, k.shape[1])
    scores.baddbmm_(q.float().flatten(1, 2), k.float().mT, beta=0, alpha=scale)
    scores.view(groups, count, heads, -1)[..., -count:].add_(future[:count, None, :count])
    return torch.softmax(scores, -1, out=scores).to(q.dtype)


class _Attention(torch.autograd.Function):
    """Queries are [key heads, tokens, heads, d], so that the heads which share a key are one multiplication."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[tuple[slice, slice]], scale: float) -> Tensor:
        (groups, tokens, heads, _), width = q.shape, v.shape[-1]
        output = v.new_empty(tokens, groups, heads, width).transpose(0, 1)
        future, kept = q.new_full((BLOCK, BLOCK), -torch.inf, dtype=torch.float32).triu_(1), []
        with _wide_results():
            for queries, keys in blocks:
                weights = _weights(q[:, queries], k[:, keys], future, scale)
                output[:, queries] = (weights @ v[:, keys]).view(groups, -1, heads, width)
                kept.append(weights if weights.shape[-1] <= KEPT_KEYS and any(ctx.needs_input_grad) else None)
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(q, k, v, future, *kept)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, future, *kept = ctx.saved_tensors
        grad_q, (grad_k, grad_v) = torch.empty_like(q), future.new_zeros(2, *k.shape)
        with _wide_results():
            for (queries, keys), weights in zip(ctx.blocks, kept, strict=True):
                q_block, k_block, grad_block = q[:, queries], k[:, keys], grad[:, queries].flatten(1, 2)
                weights = _weights(q_block, k_block, future, ctx.scale) if weights is None else weights
                scores = softmax_backward(grad_block @ v[:, keys].mT, weights)
                # A shift of all keys leaves the gradient as it is, and keeps what they share out of its rounding error.
                grad_q[:, queries] = (scores @ (k_block - k_block[:, :1])).view_as(q_block)
                grad_k[:, keys].add_(scores.mT @ q_block.flatten(1, 2), alpha=ctx.scale)
                grad_v[:, keys].add_(weights.mT @ grad_block)
        return grad_q.mul_(ctx.scale), grad_k, grad_v, None, None


def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, query_lengths: list[int], key_lengths: list[int], scale: float | None
) -> Tensor:
    """[1, heads, tokens, d] -> [1, tokens, heads, d]. A document's queries are the last of its tokens."""
    q = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2).to(value.dtype)
    blocks = list(_blocks(query_lengths, key_lengths))
    output: Tensor = _Attention.apply(q, key[0].to(value.dtype), value[0], blocks, scale or query.shape[-1] ** -0.5)
    return output.transpose(0, 1).flatten(1, 2)[None]

"""Causal attention over documents by matrix multiplications, for a CPU, where the fused kernel is slow to train."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scl_hf.compat.causal_lm import softmax_backward

# At most so many queries at a time, which skips most of a long document's masked half.
BLOCK, BF16_BLOCK = 64, 224
KEPT_BYTES = 4096  # of a query's weights. A block with more makes them again in the backward pass: memory stays linear.


class _Block(NamedTuple):
    queries: slice
    keys: list[slice]  # those that some query sees, in their order in the document. The queries' own come last.


def _blocks(spans: Sequence[Sequence[range]], own_lengths: Sequence[int], size: int, window: int) -> Iterator[_Block]:
    first_query = 0
    for parts, own in zip(spans, own_lengths, strict=True):
        count, shared = -(-own // size), sum(map(len, parts)) - own
        for number in range(count):
            start, stop, keys, at = own * number // count, own * (number + 1) // count, [], 0
            for part in parts:
                if seen := part[max(0, shared + start + 1 - window - at) : max(0, shared + stop - at)]:
                    keys.append(slice(seen.start, seen.stop))
                at += len(part)
            yield _Block(slice(first_query + start, first_query + stop), keys)
        first_query += own


def _joined(states: Tensor, parts: list[slice]) -> Tensor:
    return states[:, parts[0]] if len(parts) == 1 else torch.cat([states[:, part] for part in parts], dim=1)


def _add(total: Tensor, parts: list[slice], joined: Tensor, scale: float) -> None:
    for part, values in zip(parts, joined.split([part.stop - part.start for part in parts], dim=1), strict=True):
        total[:, part].add_(values, alpha=scale)


@contextmanager
def _wide_results(dtype: torch.dtype) -> Iterator[None]:
    """For bf16, products of float32 tensors may round their factors, which is faster, but not their result."""
    setting: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = setting.fp32_precision
    setting.fp32_precision = "bf16" if dtype == torch.bfloat16 else before
    try:
        with torch.autocast("cpu", enabled=False):
            yield
    finally:
        setting.fp32_precision = before


def _weights(q: Tensor, k: Tensor, future: Tensor, scale: float, window: int) -> Tensor:
    """Scores are float32 at least: large ones, as Qwen has, do not survive rounding to bf16."""
    (groups, count, heads, _), keys = q.shape, k.shape[1]
    scores = future.new_empty(groups, count * heads, keys)
    scores.baddbmm_(q.to(future.dtype).flatten(1, 2), k.to(future.dtype).mT, beta=0, alpha=scale)
    by_query = scores.view(groups, count, heads, keys)
    by_query[..., -count:].add_(future[:count, None, :count])
    if (passed := keys - window) > 0:  # keys that have left the last query's window
        by_query[..., :passed].add_(future.T[:count, None, count - 1 - passed : count - 1])
    return torch.softmax(scores, -1, out=scores).to(q.dtype)


class _Attention(torch.autograd.Function):
    """Queries are [key heads, tokens, heads, d], so that the heads which share a key are one multiplication."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[_Block], size: int, scale: float, window: int
    ) -> Tensor:
        (groups, tokens, heads, _), width = q.shape, v.shape[-1]
        output, kept = v.new_empty(tokens, groups, heads, width).transpose(0, 1), []
        future = q.new_full((size, size), -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32)).triu_(1)
        with _wide_results(q.dtype):
            for queries, keys in blocks:
                weights = _weights(q[:, queries], _joined(k, keys), future, scale, window)
                output[:, queries] = torch.bmm(weights, _joined(v, keys)).view(groups, -1, heads, width)
                small = weights.shape[-1] * weights.element_size() <= KEPT_BYTES
                kept.append(weights if small and any(ctx.needs_input_grad) else None)
        ctx.blocks, ctx.scale, ctx.window = blocks, scale, window
        ctx.save_for_backward(q, k, v, future, *kept)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, future, *kept = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.empty_like(q), future.new_zeros(k.shape), future.new_zeros(v.shape)
        with _wide_results(q.dtype):
            for (queries, keys), weights in zip(ctx.blocks, kept, strict=True):
                q_block, k_block, grad_block = q[:, queries], _joined(k, keys), grad[:, queries].flatten(1, 2)
                weights = _weights(q_block, k_block, future, ctx.scale, ctx.window) if weights is None else weights
                scores = softmax_backward(torch.bmm(grad_block, _joined(v, keys).mT), weights)
                if q.dtype == torch.bfloat16:
                    # A shift of all keys changes no gradient, and keeps what they share out of its rounding error.
                    k_block = k_block - k_block[:, :1]
                grad_q[:, queries] = torch.bmm(scores, k_block).view_as(q_block)
                _add(grad_k, keys, torch.bmm(scores.mT, q_block.flatten(1, 2)), ctx.scale)
                _add(grad_v, keys, torch.bmm(weights.mT, grad_block), 1)
        return grad_q.mul_(ctx.scale), grad_k, grad_v, None, None, None, None


def cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Sequence[Sequence[range]],
    own_lengths: Sequence[int],
    scale: float | None,
    window: int | None,
) -> Tensor:
    """[1, heads, tokens, d] -> [1, tokens, heads, d], for documents that are laid out as in `Prefixes`."""
    q = query.squeeze(0).unflatten(0, (key.shape[1], -1)).transpose(1, 2).to(value.dtype).contiguous()
    size, window = BF16_BLOCK if value.dtype == torch.bfloat16 else BLOCK, window or key.shape[2]
    rest = list(_blocks(spans, own_lengths, size, window)), size, scale or query.shape[-1] ** -0.5, window
    output: Tensor = _Attention.apply(q, key.squeeze(0).to(value.dtype), value.squeeze(0), *rest)
    return output.transpose(0, 1).flatten(1, 2)[None]

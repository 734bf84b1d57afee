"""Causal attention over one short document, for bf16 on a CPU, where PyTorch's fused kernel is slow."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class _ShortAttention(torch.autograd.Function):
    """Only the scores are made in float32: large ones, as Qwen has, do not survive rounding to bf16."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        groups, length, width = key.shape
        q, k = (query.float() * scale).reshape(groups, -1, width), key.float()  # heads that share a key are stacked
        with torch.autocast("cpu", enabled=False):
            scores = (q @ k.mT).view(-1, length, length).add_(q.new_full((length, length), -torch.inf).triu_(1))
            weights = torch.softmax(scores, -1, out=scores).to(value.dtype).view(groups, -1, length)
        value = value.contiguous()
        # A shift of all keys leaves the gradient as it is, and keeps what they share out of its rounding error.
        ctx.save_for_backward(q.to(value.dtype), ((k - k[:, :1]) * scale).to(value.dtype), value, weights)
        return (weights @ value).view(len(query), length, -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, value, weights = ctx.saved_tensors
        heads, length, _ = grad.shape
        grad = grad.reshape(len(value), -1, value.shape[-1])
        grad_scores = torch._softmax_backward_data(grad @ value.mT, weights, -1, weights.dtype)
        return (grad_scores @ k).view(heads, length, -1), grad_scores.mT @ q, weights.mT @ grad, None


def short_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """[1, heads, length, d] -> [1, length, heads, d]. It keeps [heads, length, length] for the backward pass."""
    output: Tensor = _ShortAttention.apply(query[0], key[0], value[0], scale or query.shape[-1] ** -0.5)
    return output.transpose(0, 1)[None]

"""Both loss terms, computed without ever holding a [tokens, vocabulary] tensor."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

# Logits held at a time, and how many of them in float32. A CPU wants those in its cache, and a GPU wants few launches.
CPU_CHUNK_ELEMENTS, CPU_TILE_ELEMENTS = 3 * 2**24, 2**20
ACCELERATOR_CHUNK_ELEMENTS = 2**27
SUM_SLICES = 16


class TokenScores(NamedTuple):
    total: Tensor  # the summed NLL, which carries the gradient
    nll: Tensor  # [tokens]
    correct: Tensor  # [tokens]: whether the label has the largest logit


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _chunks(tokens: int, weight: Tensor, cpu_elements: int) -> list[slice]:
    """Split the tokens evenly. No tokens still give one chunk, so that every rank builds the same graph."""
    elements = cpu_elements if weight.is_cpu else ACCELERATOR_CHUNK_ELEMENTS
    count = max(1, min(tokens, -(-tokens * len(weight) // elements)))
    return [slice(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]


def _dtypes(weight: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """The type for large products, and the type for sums."""
    device = weight.device.type
    autocast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    product = torch.get_autocast_dtype(device) if autocast else weight.dtype
    return product, torch.promote_types(product, torch.float32)


def _score_tile(
    tile: Tensor, label: Tensor, vocabulary: int, cap: float | None, with_grad: bool
) -> tuple[Tensor, Tensor]:
    """The NLL and correctness of each row of logits, which are overwritten: `with_grad`, by the NLL's gradient."""
    logits = soft_cap(tile.to(torch.promote_types(tile.dtype, torch.float32)), cap)
    slope = None if cap is None else 1 - (logits / cap) ** 2
    logits[:, vocabulary:] = -torch.inf
    (top, best), picked = logits.max(1, keepdim=True), logits.gather(1, label)
    probabilities = torch.softmax(logits, 1, out=logits)
    # The largest probability cannot underflow, so the normaliser is read from there.
    nll = top - picked - probabilities.gather(1, best).log()
    if with_grad:
        grad = probabilities.scatter_add_(1, label, torch.full_like(picked, -1))
        tile.copy_(grad if slope is None else grad.mul_(slope))
    return nll[:, 0], (best == label)[:, 0]


class _CrossEntropy(torch.autograd.Function):
    """Makes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, cap: float | None, with_grad: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        product, wide = _dtypes(weight)
        z, w = hidden.to(product), weight.to(product)
        grad_hidden = torch.empty_like(z) if with_grad else None
        grad_weight = torch.zeros_like(w, dtype=wide) if with_grad and ctx.needs_input_grad[1] else None
        chunks, scores = _chunks(len(z), w, CPU_CHUNK_ELEMENTS), []
        # Rows are padded to an odd multiple of 64. With the round sizes of real vocabularies they collide in the cache.
        vocabulary = len(w)
        buffer = z.new_empty(max(rows.stop - rows.start for rows in chunks), 64 * (-(-vocabulary // 64) | 1))

        with torch.autocast(z.device.type, enabled=False):
            for rows in chunks:
                label = labels[rows, None]
                grad = torch.mm(z[rows], w.T, out=buffer[: len(label), :vocabulary])
                tiles = _chunks(len(label), w, CPU_TILE_ELEMENTS)
                scores += [_score_tile(buffer[tile], label[tile], vocabulary, cap, with_grad) for tile in tiles]
                if grad_hidden is not None:
                    torch.mm(grad, w, out=grad_hidden[rows])
                if grad_weight is not None and product == wide:
                    grad_weight.addmm_(grad.T, z[rows])
                elif grad_weight is not None:
                    # In slices, since adding across types makes a wide copy of the addend.
                    for total, part in zip(grad_weight.chunk(SUM_SLICES), grad.T.chunk(SUM_SLICES), strict=True):
                        total += part @ z[rows]

        nll, correct = map(torch.cat, zip(*scores, strict=True))
        ctx.save_for_backward(grad_hidden, grad_weight)
        ctx.mark_non_differentiable(nll, correct)
        return nll.sum(), nll, correct

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        # Scaling in place saves a copy of the vocabulary matrix. Autograd refuses a second backward pass after it.
        grad_weight = None if grad_weight is None else grad_weight.mul_(scale)
        return grad_hidden.to(scale.dtype) * scale, grad_weight, None, None, None


class _GramForm(torch.autograd.Function):
    """The sum of |W d|^2 over the rows d of `difference`, as d (W^T W) d^T. The small products have `gram`'s type."""

    @staticmethod
    def forward(ctx: Any, difference: Tensor, weight: Tensor, gram: Tensor) -> Tensor:
        rounded = difference.to(gram.dtype)
        with torch.autocast(weight.device.type, enabled=False):
            projected = (rounded @ gram).to(difference.dtype)
        ctx.save_for_backward(rounded, weight, projected)
        return (projected * difference).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        rounded, weight, projected = ctx.saved_tensors
        grad_weight = weight @ (2 * scale * (rounded.T @ rounded)).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return 2 * scale * projected, grad_weight, None


class VocabularyProjection(nn.Linear):
    """The backbone's `lm_head`, able to compute a loss in place of logits.

    ZeRO-3 and FSDP make a weight whole only inside its module's `forward`, so each loss is passed in as `use`.
    """

    _frozen_gram: tuple[object, Tensor] | None = None

    def forward(self, input: Tensor, use: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
        return super().forward(input.to(self.weight.dtype)) if use is None else use(self, input, **kwargs)

    def cross_entropy(self, hidden: Tensor, *, labels: Tensor, cap: float | None) -> tuple[Tensor, ...]:
        """The fields of `TokenScores` for `hidden` [tokens, d], in one pass over the vocabulary."""
        return tuple(_CrossEntropy.apply(hidden, self.weight, labels, cap, torch.is_grad_enabled()))

    def logit_mse(self, hidden: Tensor, *, other: Tensor, cap: float | None) -> Tensor:
        """The mean squared difference between the logits of `hidden` and of `other`, summed over tokens."""
        weight, (product, wide) = self.weight, _dtypes(self.weight)
        vocabulary, width = weight.shape

        def squared_error(first: Tensor, second: Tensor) -> Tensor:
            logits = [soft_cap((z.to(product) @ weight.to(product).T).to(wide), cap) for z in (first, second)]
            return (logits[0] - logits[1]).square().sum()

        if cap is not None:  # not linear in the hidden state, so the logits are needed
            pairs = [(hidden[rows], other[rows]) for rows in _chunks(len(hidden), weight, CPU_CHUNK_ELEMENTS // 3)]
            errors = [checkpoint(squared_error, *pair, use_reentrant=False) for pair in pairs]
            return torch.stack(errors).sum() / vocabulary
        difference = hidden.to(wide) - other.to(wide)
        if weight.requires_grad and len(hidden) < 2 * width / 3:  # three products of tokens*V*d against two of V*d*d
            logits = difference.to(product) @ weight.to(product).T
            return torch.linalg.vector_norm(logits, dtype=wide).square() / vocabulary
        factor = weight.to(product) if weight.requires_grad else weight
        return _GramForm.apply(difference, factor, self._gram(factor)) / vocabulary

    @torch.no_grad()
    def _gram(self, factor: Tensor) -> Tensor:
        """W^T W, kept for as long as W is frozen and unchanged."""
        weight, (product, wide) = self.weight, _dtypes(self.weight)
        state = (id(weight), weight._version, weight.device, product)
        if not weight.requires_grad and self._frozen_gram is not None and self._frozen_gram[0] == state:
            return self._frozen_gram[1]
        w = factor.to(product)
        gram = (w.T @ w).to(wide if product == torch.float16 else product)  # products with it would overflow fp16
        self._frozen_gram = None if weight.requires_grad else (state, gram)
        return gram

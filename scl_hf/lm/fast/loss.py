"""Both loss terms, computed without ever holding a [tokens, vocabulary] tensor."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from scl_hf.compat.causal_lm import version
from scl_hf.training.hardware import is_half_on_ampere

# Logits held at a time, and how many of them in float32. A CPU wants those in its cache, and a GPU wants few launches.
CPU_CHUNK_ELEMENTS, CPU_TILE_ELEMENTS = 3 * 2**24, 2**20
ACCELERATOR_CHUNK_ELEMENTS = 2**27
SUM_SLICES = 16
GRAM_BANDS = 4


class TokenScores(NamedTuple):
    total: Tensor  # the summed NLL, which carries the gradient
    nll: Tensor  # [tokens]
    correct: Tensor  # [tokens]: whether the label has the largest logit


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


class LogitTransform(NamedTuple):
    """What a model does to the output of its `lm_head`: Cohere and Granite scale it, and Gemma caps it."""

    scale: float = 1.0
    cap: float | None = None

    def scaled(self, values: Tensor) -> Tensor:
        return values if self.scale == 1 else values * self.scale

    def __call__(self, raw: Tensor) -> Tensor:
        return soft_cap(self.scaled(raw), self.cap)


def _chunks(tokens: int, weight: Tensor, cpu_elements: int) -> list[slice]:
    """Split the tokens evenly. No tokens still give one chunk, so that every rank builds the same graph."""
    elements = cpu_elements if weight.is_cpu else ACCELERATOR_CHUNK_ELEMENTS
    count = max(1, min(tokens, -(-tokens * len(weight) // elements)))
    return [slice(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]


def _wide(product: torch.dtype) -> torch.dtype:
    """The type for sums."""
    return torch.promote_types(product, torch.float32)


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
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        lm_head: "Projection",
        labels: Tensor,
        cap: float | None,
        with_grad: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        product, wide = lm_head.product, _wide(lm_head.product)
        z, w = hidden.to(product), lm_head.merged()
        grad_hidden = torch.empty_like(z) if with_grad else None
        grad_weight = torch.zeros_like(w, dtype=wide) if with_grad and ctx.needs_input_grad[1] else None
        grad_bias = w.new_zeros(len(w), dtype=wide) if with_grad and ctx.needs_input_grad[2] else None
        grad_rows = torch.zeros_like(rows, dtype=wide) if with_grad and rows is not None else None
        chunks, scores = _chunks(len(z), w, CPU_CHUNK_ELEMENTS), []
        # Rows are padded to an odd multiple of 64. With the round sizes of real vocabularies they collide in the cache.
        vocabulary = len(w)
        buffer = z.new_empty(max(chunk.stop - chunk.start for chunk in chunks), 64 * (-(-vocabulary // 64) | 1))

        for chunk in chunks:
            label = labels[chunk, None]
            grad = torch.mm(z[chunk], w.T, out=buffer[: len(label), :vocabulary])
            if bias is not None:
                grad += bias
            tiles = _chunks(len(label), w, CPU_TILE_ELEMENTS)
            scores += [_score_tile(buffer[tile], label[tile], vocabulary, cap, with_grad) for tile in tiles]
            if grad_hidden is not None:
                torch.mm(grad, w, out=grad_hidden[chunk])
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=wide)
            if grad_rows is not None:
                grad_rows += grad[:, lm_head.tokens].T @ z[chunk]
            if grad_weight is not None and product == wide:
                grad_weight.addmm_(grad.T, z[chunk])
            elif grad_weight is not None and is_half_on_ampere(grad):
                torch.addmm(grad_weight, grad.T, z[chunk], out_dtype=wide, out=grad_weight)
            elif grad_weight is not None:
                # In slices, since adding across types makes a wide copy of the addend.
                for total, part in zip(grad_weight.chunk(SUM_SLICES), grad.T.chunk(SUM_SLICES), strict=True):
                    total += part @ z[chunk]

        nll, correct = map(torch.cat, zip(*scores, strict=True))
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias, grad_rows)
        ctx.mark_non_differentiable(nll, correct)
        return nll.sum(), nll, correct

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, *others = ctx.saved_tensors
        # Scaling in place saves a copy of the vocabulary matrix. Autograd refuses a second backward pass after it.
        others = [None if grad is None else grad.mul_(scale) for grad in others]
        return grad_hidden.to(scale.dtype) * scale, *others, None, None, None, None


class _GramForm(torch.autograd.Function):
    """The sum of |W d|^2 over the rows d of `difference`, as d (W^T W) d^T. It multiplies in `gram`'s type."""

    @staticmethod
    def forward(ctx: Any, difference: Tensor, weight: Tensor, gram: Tensor) -> Tensor:
        rounded = difference.to(gram.dtype)
        projected = (rounded @ gram).to(difference.dtype)
        ctx.save_for_backward(rounded, weight, projected)
        return (projected * difference).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        rounded, weight, projected = ctx.saved_tensors
        grad_weight = weight @ (2 * scale * (rounded.T @ rounded)).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return 2 * scale * projected, grad_weight, None


def _symmetric_product(weight: Tensor) -> Tensor:
    """W^T W, of which only the bands on and above the diagonal are multiplied."""
    width = weight.shape[1]
    gram = weight.new_empty(width, width)
    for start, stop in pairwise(width * band // GRAM_BANDS for band in range(GRAM_BANDS + 1)):
        part = weight[:, start:stop].T @ weight[:, start:]
        gram[start:stop, start:], gram[stop:, start:stop] = part, part[:, stop - start :].T
    return gram


class Projection(NamedTuple):
    """The weights of `lm_head`, while they are whole."""

    weight: Tensor
    bias: Tensor | None
    product: torch.dtype  # the type of the multiplications
    tokens: Tensor | None = None  # the rows that PEFT's trainable tokens replace
    rows: Tensor | None = None

    def merged(self) -> Tensor:
        weight = self.weight.to(self.product)
        return (
            weight
            if self.tokens is None or self.rows is None
            else weight.index_copy(0, self.tokens, self.rows.to(weight))
        )


def working_layer(lm_head: Any) -> Any:
    """The linear layer or the trainable tokens within `lm_head`. None if it is adapted, quantised or offloaded."""
    layer = linear = lm_head
    if hasattr(lm_head, "token_adapter"):
        layer, linear = lm_head.token_adapter, lm_head.original_module
        if layer.disable_adapters or layer.merged or len(layer.active_adapters) != 1:
            return None
    elif hasattr(lm_head, "modules_to_save"):  # PEFT trains a copy
        trained = [name for name in lm_head.active_adapters if name in lm_head.modules_to_save]
        in_use = trained and not lm_head.disable_adapters
        layer = linear = lm_head.modules_to_save[trained[0]] if in_use else lm_head.original_module
    plain = type(linear).forward is nn.Linear.forward and not any(weight.is_meta for weight in linear.parameters())
    return layer if plain else None


class LogitLoss:
    """The loss terms of logits that only the model itself can make. It still projects labelled positions alone."""

    def __init__(self, project: Callable[[Tensor], Tensor]) -> None:
        self.project = project

    def predict(self, hidden: Tensor) -> Tensor:
        logits = self.project(hidden)
        return logits.to(_wide(logits.dtype))

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> TokenScores:
        labels = labels.to(logits.device)
        nll = nn.functional.cross_entropy(logits, labels, reduction="none")
        return TokenScores(nll.sum(), nll.detach(), logits.argmax(-1) == labels)

    def logit_mse(self, first: Tensor, second: Tensor) -> Tensor:
        # A model may ban a token with a logit of minus infinity.
        return (first - second).nan_to_num(0, 0, 0).square().mean(-1).sum()


class FusedLoss:
    """The loss terms of the logits `transform(lm_head(hidden))`, for an `lm_head` with a `working_layer`."""

    def __init__(self, lm_head: nn.Module, transform: LogitTransform) -> None:
        self.lm_head, self.transform = lm_head, transform
        self._frozen_gram: tuple[object, Tensor] | None = None

    def predict(self, hidden: Tensor) -> Tensor:
        """What the two terms take."""
        return hidden

    def cross_entropy(self, hidden: Tensor, labels: Tensor) -> TokenScores:
        """For `hidden` [tokens, d], in one pass over the vocabulary."""

        def scores(hidden: Tensor, lm_head: Projection) -> tuple[Tensor, ...]:
            bias = None if lm_head.bias is None else self.transform.scaled(lm_head.bias)
            rest = lm_head, labels.to(hidden.device), self.transform.cap, torch.is_grad_enabled()
            return tuple(_CrossEntropy.apply(hidden, lm_head.weight, bias, lm_head.rows, *rest))

        return TokenScores(*_inside(self.lm_head, self.transform.scaled(hidden), scores))

    def logit_mse(self, first: Tensor, second: Tensor) -> Tensor:
        """The mean squared difference between the logits of `first` and of `second`, summed over tokens."""
        loss: Tensor
        if first.is_cpu:  # a token with no hint twice adds nothing. An accelerator would wait for the others' number.
            differing = (first != second).any(1).nonzero()[:, 0]
            first, second = first.index_select(0, differing), second.index_select(0, differing)
        if self.transform.cap is None:
            wide = torch.promote_types(first.dtype, torch.float32)
            loss = _inside(self.lm_head, self.transform.scaled(first.to(wide) - second.to(wide)), self._linear_mse)
        else:  # not linear in the hidden state, so the logits are needed
            loss = _inside(self.lm_head, self.transform.scaled(torch.stack([first, second], dim=1)), self._capped_mse)
        return loss

    def _capped_mse(self, pairs: Tensor, lm_head: Projection) -> Tensor:
        weight, bias, product = lm_head.merged(), lm_head.bias, lm_head.product

        def squared_error(pairs: Tensor) -> Tensor:
            logits = (pairs.to(product) @ weight.T).to(_wide(product))
            logits = soft_cap(logits if bias is None else logits + self.transform.scaled(bias), self.transform.cap)
            return (logits[:, 0] - logits[:, 1]).square().sum()

        chunks = _chunks(len(pairs), weight, CPU_CHUNK_ELEMENTS // 3)
        errors = [checkpoint(squared_error, pairs[chunk], use_reentrant=False) for chunk in chunks]
        return torch.stack(errors).sum() / len(weight)

    def _linear_mse(self, difference: Tensor, lm_head: Projection) -> Tensor:
        weight, product = lm_head.weight, lm_head.product
        (vocabulary, width), wide = weight.shape, _wide(product)
        if weight.requires_grad and len(difference) < 0.55 * width:  # 3 * tokens * V * d against 1.63 * V * d * d
            logits = difference.to(product) @ weight.to(product).T
            return torch.linalg.vector_norm(logits, dtype=wide).square() / vocabulary
        factor = weight.to(product) if weight.requires_grad else weight
        total: Tensor = _GramForm.apply(difference.to(wide), factor, self._gram(weight, factor, product))
        if lm_head.rows is not None:  # the frozen matrix keeps its Gram matrix, and the trained rows correct it
            new, old = (difference.to(wide) @ rows.to(wide).T for rows in (lm_head.rows, weight[lm_head.tokens]))
            total = total + (new.square() - old.square()).sum()
        return total / vocabulary

    @torch.no_grad()
    def _gram(self, weight: Tensor, factor: Tensor, product: torch.dtype) -> Tensor:
        """W^T W, kept for as long as W is frozen and unchanged."""
        state = (id(weight), version(weight), weight.device, product)
        if not weight.requires_grad and self._frozen_gram is not None and self._frozen_gram[0] == state:
            return self._frozen_gram[1]
        dtype = torch.float32 if product == torch.float16 else product  # its uses would overflow fp16
        gram = _symmetric_product(factor.to(product)).to(dtype)
        self._frozen_gram = None if weight.requires_grad else (state, gram)
        return gram


def _inside(lm_head: nn.Module, hidden: Tensor, loss: Callable[[Tensor, Projection], Any]) -> Any:
    """`loss`, computed within a call of `lm_head` on no tokens.

    ZeRO-3 and FSDP make a weight whole only during its module's call, and time the backward pass by that call's inputs
    and outputs.
    """
    layer, device, inputs = working_layer(lm_head), hidden.device.type, []
    linear = getattr(layer, "base_layer", layer)
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    def before(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        inputs.append(args[0].to(linear.weight.device))
        empty: Tensor = linear.weight.new_empty(0, linear.in_features)
        return empty

    def after(*_: Any) -> Any:
        weight = linear.weight
        whole = Projection(
            weight, linear.bias, weight.dtype if weight.dtype == torch.float64 else autocast or weight.dtype
        )
        if layer is not linear:
            (name,) = layer.active_adapters
            index = torch.tensor(layer.token_indices[name]).to(weight.device, non_blocking=True)
            whole = whole._replace(tokens=index, rows=layer.trainable_tokens_delta[name])
        return loss(inputs.pop(), whole)

    with (
        torch.autocast(device, enabled=False),  # it would cast the whole weight for the empty call
        layer.register_forward_pre_hook(before),
        layer.register_forward_hook(after, prepend=True),
    ):
        return lm_head(hidden)

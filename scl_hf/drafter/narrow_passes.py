"""Linear layers for a pass of two to four tokens on a CPU, where the order of the factors can matter."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MAX_TOKENS = 4
MIN_WEIGHTS = 2**16
SAMPLE_BYTES = 2**26  # more than a CPU's cache keeps from one pass to the next

_PAYS: dict[Any, dict[int, bool]] = {}


def weight_first(layer: nn.Linear, x: Tensor) -> Tensor:
    """`layer(x)`, as the transpose of W xᵀ. For x Wᵀ, some BLAS libraries first copy all of W into blocks."""
    y = F.linear(layer.weight, x.reshape(-1, x.shape[-1])).T.contiguous().view(*x.shape[:-1], -1)
    return y if layer.bias is None else y + layer.bias


def _is_candidate(weight: Tensor) -> bool:
    """In half precision, the choice would change the rounding enough to be seen."""
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS


class NarrowPasses:
    """Times both orders on some of the backbone's layers, once in a process for each number of tokens."""

    def __init__(self, backbone: Any) -> None:
        plain = [m for m in backbone.modules() if type(m) is nn.Linear and "forward" not in vars(m)]
        self.layers = [layer for layer in plain if _is_candidate(layer.weight)]
        kind = torch.get_num_threads(), *((layer.weight.shape, layer.weight.dtype) for layer in self.layers[:1])
        self.pays = _PAYS.setdefault(kind, {})

    @contextmanager
    def __call__(self, tokens: int) -> Iterator[None]:
        if 1 < tokens <= MAX_TOKENS and self.layers and tokens not in self.pays:
            times = [
                [self._seconds(forward, tokens) for forward in (weight_first, nn.Linear.forward)] for _ in range(3)
            ]
            ours, stock = map(min, zip(*times, strict=True))
            self.pays[tokens] = ours < 0.95 * stock
        layers = self.layers if self.pays.get(tokens) else []
        for layer in layers:
            vars(layer)["forward"] = partial(weight_first, layer)
        try:
            yield
        finally:
            for layer in layers:
                vars(layer).pop("forward", None)

    def _seconds(self, forward: Callable[[nn.Linear, Tensor], Tensor], tokens: int) -> float:
        start, size = time.perf_counter(), 0
        for layer in self.layers:
            forward(layer, layer.weight.new_zeros(1, tokens, layer.in_features))
            if (size := size + layer.weight.nbytes) > SAMPLE_BYTES:
                break
        return time.perf_counter() - start

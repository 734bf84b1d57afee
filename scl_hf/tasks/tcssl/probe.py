"""The linear probe: a logistic regression on the features of the labelled images."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

PROBE = "linear_probe.safetensors"
PENALTY = 0.01  # 1 / C of scikit-learn, for centred features whose mean squared length is 1


class LinearProbe(NamedTuple):
    """A head's weights, which take the features as the backbone gives them."""

    weight: Tensor
    bias: Tensor

    @classmethod
    @torch.enable_grad()
    def fit(cls, features: Tensor, labels: Tensor, classes: int) -> "LinearProbe":
        centred = features.double() - (mean := features.double().mean(0))
        scale = centred.square().sum(1).mean().sqrt().item() or 1.0
        inputs = centred / scale
        weight, bias = (inputs.new_zeros(shape, requires_grad=True) for shape in ((classes, len(mean)), (classes,)))
        optimizer = torch.optim.LBFGS([weight, bias], max_iter=300, history_size=10, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            total = cross_entropy(linear(inputs, weight, bias), labels, reduction="sum")
            total = total + PENALTY / 2 * weight.square().sum()
            total.backward()
            return total.detach()

        optimizer.step(loss)
        unscaled = weight.detach() / scale
        return cls(unscaled.float(), (bias.detach() - unscaled @ mean).float())

    def scores(self, features: Tensor, labels: Tensor) -> dict[str, float]:
        logits = linear(features, self.weight, self.bias)
        right = logits.argmax(1) == labels
        return {"loss": cross_entropy(logits, labels).item(), "accuracy": right.double().mean().item()}

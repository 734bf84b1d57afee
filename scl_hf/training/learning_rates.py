"""A learning rate of their own for some of an optimiser's weights."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer


def set_learning_rate(optimizer: Optimizer, weights: Iterable[Tensor], rate: float) -> None:
    """Move `weights` into groups of their own, which keep the other settings of the groups that they leave."""
    chosen = {id(weight) for weight in weights}
    for group in list(optimizer.param_groups):
        if moved := [weight for weight in group["params"] if id(weight) in chosen]:
            group["params"] = [weight for weight in group["params"] if id(weight) not in chosen]
            optimizer.add_param_group({**group, "params": moved, "lr": rate})
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]

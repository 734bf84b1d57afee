"""Adding up a model's totals."""

import torch
from accelerate import Accelerator
from torch import Tensor

from scl_hf.training.model import Totals


class Meter:
    """Running sums that stay on the device, and do not grow with the number of examples."""

    def __init__(self) -> None:
        self.sums: Totals = {}

    def add(self, totals: Totals) -> None:
        for name, rows in totals.items():
            wide = torch.float32 if rows.device.type == "mps" else torch.float64
            self.sums[name] = self.sums.get(name, 0) + rows.detach().sum(0, dtype=wide)

    def across_ranks(self, accelerator: Accelerator) -> dict[str, Tensor]:
        return {name: accelerator.reduce(value, "sum") for name, value in self.sums.items()}


def mean_losses(sums: Totals) -> dict[str, float]:
    """Each loss term, per label."""
    count = max(1.0, sums["num_labels"].item())
    return {name: sums[name].item() / count for name in ("label_loss", "consistency_loss") if name in sums}

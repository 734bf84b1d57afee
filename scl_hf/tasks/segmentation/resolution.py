"""From a prediction's coarse grid to the pixels of a mask, in memory that does not grow with the classes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from scl_hf.tasks.segmentation.encoder import resized

MOST_VALUES = 2**24  # enlarged at a time


def cells_of(grid: Sequence[int], pixels: Tensor) -> Tensor:
    """For each position of `pixels` [..., height, width], the flat index of the grid's cell that it lies in."""
    rows, columns = (
        (2 * torch.arange(size, device=pixels.device) + 1) * cells // (2 * size)
        for cells, size in zip(grid, pixels.shape[-2:], strict=True)
    )
    return rows[:, None] * grid[1] + columns


def class_map(logits: Tensor, size: Sequence[int]) -> Tensor:
    """The argmax of the bilinearly enlarged `logits` [classes, rows, columns]."""
    best = logits.new_full(tuple(size), -torch.inf)
    classes = torch.zeros_like(best, dtype=torch.long)
    count = max(1, MOST_VALUES // best.numel())
    for start in range(0, len(logits), count):
        values, indices = resized(logits[None, start : start + count], size)[0].max(0)
        classes, best = torch.where(values > best, indices + start, classes), torch.maximum(values, best)
    return classes

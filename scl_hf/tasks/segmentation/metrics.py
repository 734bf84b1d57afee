"""Scores from a confusion matrix, whose rows are the true classes."""

from torch import Tensor


def class_ious(confusion: Tensor) -> Tensor:
    """NaN for a class that is neither in the masks nor predicted."""
    return confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())


def overall(confusion: Tensor) -> dict[str, float]:
    accuracy, miou = (confusion.trace() / confusion.sum()).item(), class_ious(confusion).nanmean().item()
    return {"pixel_accuracy": accuracy, "miou": miou, "score": (accuracy + miou) / 2}

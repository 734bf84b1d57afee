"""How good the selection is, for the log. Only this module reads hidden labels, and nothing reads what it returns."""

import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

from scl_hf.tasks.tcssl.tracker import TimeConsistencyTracker
from scl_hf.training.model import IGNORE

GROUP_SHARE = 0.05
GROUPS = ("most_consistent", "least_consistent", "most_confident", "least_confident")


def auroc(scores: Tensor, right: Tensor) -> float:
    """The chance that a right one scores above a wrong one, ties counting half."""
    return float(mannwhitneyu(scores[right], scores[~right]).statistic) / int(right.sum() * (~right).sum())


def selection_quality(tracker: TimeConsistencyTracker, selected: Tensor, truth: Tensor) -> dict[str, float]:
    """Precision is the share of the selected that are right; recall the share of the right that are selected."""
    known, chosen = truth != IGNORE, torch.zeros_like(truth, dtype=torch.bool).index_fill_(0, selected, True)
    right, logs = (tracker.log_probabilities.argmax(1) == truth)[known], dict[str, float]()
    if (hits := right[chosen[known]]).numel() and right.any():
        logs |= {
            "pseudo_label_precision": hits.float().mean().item(),
            "pseudo_label_recall": hits.sum().item() / right.sum().item(),
        }
    if tracker.updates > 1 and right.any() and not right.all():
        logs["auroc_time_consistency"] = auroc(tracker.consistency[known], right)
        logs["auroc_confidence"] = auroc(tracker.confidence[known], right)
    return logs


def pick_groups(tracker: TimeConsistencyTracker, truth: Tensor) -> Tensor:
    """[4, 2, size]: the images of each of `GROUPS`, and the class to follow: the true one, else the predicted."""
    size = max(1, round(GROUP_SHARE * len(truth)))
    scores = (tracker.consistency, -tracker.consistency, tracker.confidence, -tracker.confidence)
    members = torch.stack([score.topk(size).indices for score in scores])
    return torch.stack([members, torch.where(truth != IGNORE, truth, tracker.log_probabilities.argmax(1))[members]], 1)


def persistence(tracker: TimeConsistencyTracker, groups: Tensor) -> dict[str, float]:
    return {
        f"probability_of_{name}": tracker.log_probabilities[members, classes].exp().mean().item()
        for name, (members, classes) in zip(GROUPS, groups, strict=False)
    }

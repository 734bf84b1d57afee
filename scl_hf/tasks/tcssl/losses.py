"""The four terms of TC-SSL's objective."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, one_hot

from scl_hf.tasks.tcssl.arguments import TCSSLTrainingArguments
from scl_hf.training.model import IGNORE

# Plain "consistency_loss" is SCL's term.
LOGGED = ("label_loss", "pseudo_label_loss", "teacher_consistency_loss", "contrastive_loss")


class Losses(NamedTuple):
    """Each is a mean over its images: the first over the labelled ones, the others over the selected ones."""

    label: Tensor
    pseudo_label: Tensor
    consistency: Tensor
    contrastive: Tensor

    def total(self, args: TCSSLTrainingArguments) -> Tensor:
        own = args.consistency_weight * self.consistency + args.contrastive_weight * self.contrastive
        return self.label + args.pseudo_label_weight * self.pseudo_label + own


def losses(
    logits: Tensor, teacher: Tensor, labels: Tensor, partners: Tensor, weights: Tensor, args: TCSSLTrainingArguments
) -> Losses:
    """From the student's `logits` for the mixed batch, and the `teacher`'s for weak views of its unlabelled images."""
    selected = labels == IGNORE

    def targets(guesses: Tensor) -> Tensor:
        own = one_hot(labels.clamp(min=0), logits.shape[1]).to(logits).masked_scatter(selected[:, None], guesses)
        return own[partners].lerp(own, weights[:, None].to(own))

    entropies = cross_entropy(logits, targets((teacher / args.sharpening_temperature).softmax(1)), reduction="none")
    if not len(teacher):
        return Losses(entropies.mean(), *logits.new_zeros(3))
    distances = (logits.softmax(1) - targets(teacher.softmax(1))).square().sum(1)
    # Logits are centred, since adding a constant to them changes no prediction.
    student, others = (normalize(x - x.mean(1, keepdim=True)) for x in (logits[selected], teacher))
    same_image = torch.arange(len(teacher), device=teacher.device)
    contrastive = cross_entropy(student @ others.T / args.contrastive_temperature, same_image)
    return Losses(entropies[~selected].mean(), entropies[selected].mean(), distances[selected].mean(), contrastive)

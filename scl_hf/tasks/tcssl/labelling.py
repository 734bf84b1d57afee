"""Which unlabelled images are most worth labelling next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from scipy.cluster.vq import kmeans2
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from scl_hf.compat.hub_files import find_file
from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.features import Backbone
from scl_hf.tasks.tcssl.pixels import image_hashes

CONSISTENCY = "time_consistency.safetensors"


class Suggestion(NamedTuple):
    position: int
    predicted: int
    consistency: float


def stored_consistency(model: str) -> dict[int, float]:
    """The time consistency that each unlabelled image had when `model` was saved, by the image's hash."""
    if (file := find_file(model, CONSISTENCY)) is None:
        raise InputError(f"{model} has no {CONSISTENCY}. Train it with TC-SSL on the images to choose from.")
    stored = load_file(file)
    return dict(zip(stored["hashes"].tolist(), stored["consistency"].tolist(), strict=True))


def suggest(
    backbone: Backbone, images: Sequence[np.ndarray], tracked: dict[int, float], count: int
) -> list[Suggestion]:
    """`count` of the `images`, among those that are `tracked`. Copies count once."""
    positions = {key: position for position, key in enumerate(image_hashes(images).tolist()) if key in tracked}
    if len(positions) < count:
        raise InputError(
            f"Only {len(positions):,} of these images were unlabelled in the model's training, so {count:,} cannot be "
            "chosen. Give the unlabelled images that it trained on, or lower --label_next."
        )
    places, scores = list(positions.values()), [tracked[key] for key in positions]
    features = backbone.features([images[place] for place in places])
    classes = backbone.head(features.to(backbone.head.weight)).argmax(1).cpu()
    chosen = worth_labelling(features, classes, torch.tensor(scores), count)
    return [Suggestion(places[index], int(classes[index]), scores[index]) for index in chosen]


def worth_labelling(features: Tensor, classes: Tensor, consistency: Tensor, count: int) -> list[int]:
    """Equally many of each predicted class: the centres of as many clusters in its less consistent half.

    The least consistent images of all are outliers, whose labels teach less than those of random ones.
    """
    names, sizes = classes.unique(return_counts=True)
    turns = torch.cat([torch.arange(size) for size in sizes.tolist()]).argsort(stable=True)
    quotas = names.repeat_interleave(sizes)[turns[:count]].unique(return_counts=True)
    directions, ranked, chosen = normalize(features - features.mean(0)).double(), consistency.argsort(stable=True), []
    for name, quota in zip(*(each.tolist() for each in quotas), strict=True):
        members = ranked[classes[ranked] == name]
        members = members[: max(quota, len(members) // 2)]
        if len(members) > quota:
            centres, _ = kmeans2(directions[members].numpy(), quota, minit="++", seed=0)
            members = members[linear_sum_assignment(torch.cdist(torch.from_numpy(centres), directions[members]))[1]]
        chosen += members.tolist()
    return chosen

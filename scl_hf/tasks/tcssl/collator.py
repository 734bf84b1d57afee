"""`TCSSLDataCollator`: the views and the mixed batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scl_hf.tasks.tcssl.arguments import TCSSLTrainingArguments as Defaults
from scl_hf.tasks.tcssl.pixels import Scale
from scl_hf.tasks.tcssl.views import views
from scl_hf.training.model import IGNORE


class TCSSLDataCollator:
    """Takes examples with an `image` ([3, height, width] bytes), a `label` (-100 if none) and, in training, a `key`.

    The keys fix all that is random, so the collator keeps no state. Without keys it gives plain `pixel_values` and
    `labels`. With them, `pixel_values[i]` is `weights[i]` of a strong view of image i and the rest of one of image
    `partners[i]`, and `teacher_pixel_values` are weak views of the unlabelled images. Examples with `features` in place
    of an image have no views, and give `features` and `teacher_features`.
    """

    def __init__(
        self,
        image_processor: Any,
        mixup_alpha: float = Defaults.mixup_alpha,
        augmentation_strength: float = Defaults.augmentation_strength,
        flip: bool = Defaults.flip,
    ) -> None:
        self.scale = Scale(image_processor)
        self.alpha, self.strength, self.flip = mixup_alpha, augmentation_strength, flip

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        frozen = "features" in examples[0]
        source, name = ("features", "features") if frozen else ("image", "pixel_values")
        scaled = Tensor.float if frozen else self.scale.for_model
        inputs = torch.from_numpy(np.stack([example[source] for example in examples]))
        labels = torch.tensor([example["label"] for example in examples])
        if "key" not in examples[0]:
            return {name: scaled(inputs), "labels": labels}
        keys = np.array([example["key"] for example in examples], "<i8")
        random, inputs = np.random.default_rng(keys.view("<u4")), inputs.float()  # NumPy is slow to read other seeds
        strong = inputs if frozen else views(inputs, random, self.strength, self.flip)
        weak = inputs.index_select(0, (labels == IGNORE).nonzero()[:, 0])
        drawn = random.beta(self.alpha, self.alpha, len(inputs)) if self.alpha else np.ones(len(inputs))
        weights = torch.from_numpy(np.maximum(drawn, 1 - drawn)).float()  # so that each stays a view of its own image
        partners = torch.from_numpy(random.permutation(len(inputs)))
        mixed = strong.index_select(0, partners).lerp_(strong, weights.view(-1, *[1] * (inputs.ndim - 1)))
        return {
            name: scaled(mixed),
            f"teacher_{name}": scaled(views(weak, random, 0, self.flip) if len(weak) and not frozen else weak),
            "labels": labels,
            "partners": partners,
            "weights": weights,
        }

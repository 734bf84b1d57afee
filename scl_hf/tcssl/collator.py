"""`TCSSLDataCollator`: the views and the mixed batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scl_hf.tcssl.arguments import TCSSLTrainingArguments as Defaults
from scl_hf.tcssl.pixels import Scale
from scl_hf.tcssl.views import views
from scl_hf.training.model import IGNORE


class TCSSLDataCollator:
    """Takes examples with an `image` ([3, height, width] bytes), a `label` (-100 if none) and, in training, a `key`.

    The keys fix all that is random, so the collator keeps no state. Without keys it gives plain `pixel_values` and
    `labels`. With them, `pixel_values[i]` is `weights[i]` of a strong view of image i and the rest of one of image
    `partners[i]`, and `teacher_pixel_values` are weak views of the unlabelled images.
    """

    def __init__(
        self,
        image_processor: Any,
        mixup_alpha: float = Defaults.mixup_alpha,
        augmentation_strength: float = Defaults.augmentation_strength,
        flip: bool = Defaults.flip,
    ) -> None:
        self.scale, self.alpha, self.strength, self.flip = (
            Scale(image_processor),
            mixup_alpha,
            augmentation_strength,
            flip,
        )

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        pixels = torch.from_numpy(np.stack([example["image"] for example in examples]))
        labels = torch.tensor([example["label"] for example in examples])
        if "key" not in examples[0]:
            return {"pixel_values": self.scale.for_model(pixels), "labels": labels}
        random, pixels = np.random.default_rng([example["key"] for example in examples]), pixels / 255
        strong, weak = views(pixels, random, self.strength, self.flip), pixels[labels == IGNORE]
        drawn = random.beta(self.alpha, self.alpha, len(pixels)) if self.alpha else np.ones(len(pixels))
        weights = torch.from_numpy(np.maximum(drawn, 1 - drawn)).float()  # so that each stays a view of its own image
        partners = torch.from_numpy(random.permutation(len(pixels)))
        return {
            "pixel_values": self.scale.for_model(strong[partners].lerp_(strong, weights[:, None, None, None])),
            "teacher_pixel_values": self.scale.for_model(views(weak, random, 0, self.flip) if len(weak) else weak),
            "labels": labels,
            "partners": partners,
            "weights": weights,
        }

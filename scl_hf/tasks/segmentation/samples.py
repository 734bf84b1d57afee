"""From checked pairs to batches of tensors."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import Dataset

from scl_hf.errors import require
from scl_hf.tasks.segmentation.config import LARGEST_VALUE, MULTIPLE, SegmentationConfig
from scl_hf.tasks.segmentation.pairs import Pairs
from scl_hf.training.model import IGNORE

GREY = 120


class Samples(Dataset[dict[str, Tensor]]):
    """Pairs as they are, with mask values turned into class numbers."""

    def __init__(self, pairs: Pairs, config: SegmentationConfig) -> None:
        pairs.check_values(config.classes, config.unlabelled_index)
        self.pairs, self.config = pairs, config
        self.numbers = np.full(LARGEST_VALUE + 1, IGNORE, np.int16)
        self.numbers[list(config.classes)] = range(len(config.classes))
        self.numbers[np.arange(len(self.numbers)) == config.unlabelled_index] = IGNORE

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image, values, _ = self.pairs.open(index)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return {"pixel_values": pixels, "labels": torch.from_numpy(self.numbers[values])}


class AugmentedSamples(Samples):
    """A view depends on the seed, the epoch and the index alone, so neither workers nor resuming change it."""

    def __init__(self, pairs: Pairs, config: SegmentationConfig, seed: int) -> None:
        require("torchvision", "vision")
        super().__init__(pairs, config)
        self.seed, self.epoch = seed, torch.zeros((), dtype=torch.long).share_memory_()  # persistent workers see it

    def set_epoch(self, epoch: int) -> None:
        self.epoch.fill_(epoch)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        from torchvision import tv_tensors
        from torchvision.transforms import v2

        pixels, labels = super().__getitem__(index).values()
        config, random = self.config, np.random.default_rng([self.seed, int(self.epoch), index])
        size = [max(1, round(x)) for x in config.scaled(labels.shape, random.choice(config.train_sides))]
        steps = [v2.Resize(size), v2.RandomHorizontalFlip(0.5 * config.flip)]
        if config.crop_size:
            steps.append(v2.RandomCrop([min(side, config.crop_size) for side in size]))
        if config.color_jitter:
            steps.append(v2.ColorJitter(*[config.color_jitter] * 3))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(random.integers(2**62)))
            pixels, labels = v2.Compose(steps)(tv_tensors.Image(pixels), tv_tensors.Mask(labels))
        return _padded(pixels.data, labels.data, [MULTIPLE * -(-side // MULTIPLE) for side in labels.shape])


def _padded(pixels: Tensor, labels: Tensor, size: Sequence[int]) -> dict[str, Tensor]:
    margins = (0, size[1] - labels.shape[1], 0, size[0] - labels.shape[0])
    return {"pixel_values": pad(pixels, margins, value=GREY), "labels": pad(labels, margins, value=IGNORE)}


def collate(samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    size = np.max([sample["labels"].shape for sample in samples], axis=0).tolist()
    padded = [_padded(sample["pixel_values"], sample["labels"], size) for sample in samples]
    pixels, labels = (torch.stack([sample[name] for sample in padded]) for name in ("pixel_values", "labels"))
    return {"pixel_values": pixels, "labels": labels.long()}

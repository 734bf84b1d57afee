"""`SCLForSemanticSegmentation`: the class of each pixel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate
from transformers import AutoModel, AutoModelForSemanticSegmentation

from scl_hf.core import CategoricalNoise, Hint
from scl_hf.data.images import ImageSource, full_size, open_image
from scl_hf.tasks.segmentation.config import MULTIPLE, SegmentationConfig
from scl_hf.tasks.segmentation.decoder import Decoder, c1
from scl_hf.tasks.segmentation.encoder import Encoder, resized, timm_network
from scl_hf.tasks.segmentation.resolution import cells_of, class_map
from scl_hf.training.model import IGNORE, SCLModel, SCLOutput, Totals


@dataclass(frozen=True)
class MaskNoise(CategoricalNoise):
    """Noises only the one pixel in each cell that the decoder reads."""

    stride: int

    def draw(self, labels: Tensor, keys: Tensor, dropout: float) -> list[tuple[Hint, Tensor]]:
        middle = min(self.stride, *labels.shape[1:]) // 2
        return super().draw(labels[:, middle :: self.stride, middle :: self.stride], keys, dropout)


class Features(NamedTuple):
    maps: list[Tensor]  # one for each size that the image was seen at, the largest last
    early_logits: Tensor | None  # of deep supervision, in training


class Logits(NamedTuple):
    logits: Tensor  # [images, classes, rows, columns]
    early_logits: Tensor | None


class SCLForSemanticSegmentation(SCLModel):
    """`segment` takes an image. `forward` takes RGB `pixel_values` [images, 3, height, width], as bytes or in [0, 1].

    `labels` count the classes from 0 and may have any resolution. `logits` are on the encoder's coarser grid.
    """

    config: SegmentationConfig
    task = "segmentation"
    main_input_name = "pixel_values"

    def __init__(self, config: SegmentationConfig) -> None:
        super().__init__(config)
        self.encoder = Encoder(config)
        self.decoder = Decoder(config, self.encoder.channels)
        if config.deep_supervision:
            self.early_head = c1(self.encoder.earlier_channels, config.hidden_size, config.num_labels)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Every module keeps its own initialisation, but loading leaves computed buffers empty."""
        if hasattr(module, "init_non_persistent_buffers"):
            module.init_non_persistent_buffers()  # type: ignore[operator]

    def with_pretrained_encoder(self) -> Self:
        """Load timm's weights into the encoder."""
        self.encoder.network.load_state_dict(timm_network(self.config, pretrained=True).state_dict())
        return self

    def new_modules(self) -> list[str]:
        names = ("encoder.pyramid", "decoder", "early_head")
        return [name for name, _ in self.named_modules() if name in names]

    def compile_regions(self, **options: Any) -> None:
        self.encoder.compile(**options)
        self.decoder.compile(**options)

    def noise(self) -> MaskNoise:
        return MaskNoise(self.config.num_labels, self.encoder.stride, schedule=self.config.noise_schedule)

    def encode(self, pixel_values: Tensor) -> Features:  # type: ignore[override]
        """In training the pixels are taken as they are. Otherwise they are seen at each of `test_sides`."""
        pixels = (pixel_values / 255 if pixel_values.dtype == torch.uint8 else pixel_values).to(self.dtype)
        if self.training:
            merged, earlier = self.encoder(pixels)
            return Features([merged], self.early_head(earlier).float() if self.config.deep_supervision else None)
        maps = []
        for side in sorted(self.config.test_sides):
            size = [MULTIPLE * max(1, round(x / MULTIPLE)) for x in self.config.scaled(pixels.shape[-2:], side)]
            maps.append(self.encoder(interpolate(pixels.float(), size, mode="bilinear", antialias=True).to(pixels))[0])
        return Features(maps, None)

    def empty_labels(self, features: Features) -> Tensor:
        return torch.empty_like(features.maps[-1][:, 0], dtype=torch.long)

    def denoise(self, features: Features, hint: Hint | None) -> Logits:
        *smaller, logits = (self.decoder(level, hint).float() for level in features.maps)
        if smaller:  # the mean of the probabilities
            each = torch.stack([resized(level, logits.shape[-2:]).log_softmax(1) for level in (*smaller, logits)])
            logits = each.logsumexp(0) - math.log(len(each))
        return Logits(logits, features.early_logits)

    def label_loss(self, prediction: Logits, labels: Tensor) -> Tensor:
        """The cross-entropy of each pixel's label under its cell's prediction."""
        classes = labels.clamp(min=0)

        def cross_entropy(logits: Tensor) -> Tensor:
            places = cells_of(logits.shape[-2:], labels) * logits.shape[1] + classes
            table = logits.permute(0, 2, 3, 1).log_softmax(3).flatten(1)
            return -table.gather(1, places.flatten(1)).view_as(labels)

        losses = cross_entropy(prediction.logits)
        if prediction.early_logits is not None:
            losses = losses + self.config.deep_supervision * cross_entropy(prediction.early_logits)
        if self.training and self.config.class_weights:
            losses = losses * losses.new_tensor(self.config.class_weights)[classes]
        return losses.masked_fill(labels == IGNORE, 0)

    def consistency_loss(self, first: Logits, second: Logits, labels: Tensor) -> Tensor:
        errors = (first.logits - second.logits).square().mean(1)
        return errors.flatten(1).index_select(1, cells_of(errors.shape[1:], labels).flatten()).view_as(labels)

    def choose(self, prediction: Logits) -> Tensor:
        return prediction.logits.max(1).indices

    def scores(self, prediction: Logits, labels: Tensor) -> Totals:
        """A confusion matrix for each image, true classes down and predicted ones across."""
        count, matrices = self.config.num_labels, []
        for logits, truth in zip(prediction.logits, labels, strict=True):
            pairs = (count * truth + class_map(logits, truth.shape))[truth != IGNORE]
            matrices.append(pairs.bincount(minlength=count**2).view(count, count))
        return {"confusion": torch.stack(matrices)}

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None, **settings: Any) -> SCLOutput:  # type: ignore[override]
        return super().forward(labels, pixel_values=pixel_values, **settings)

    def segment_steps(
        self, image: ImageSource, denoising_steps: int | None = None, *, last: bool = False
    ) -> Iterator[np.ndarray]:
        """As `segment`, after every step."""
        image = open_image(image)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].to(self.device)
        with self.predicting():
            steps = list(self.predict_steps(self.encode(pixels), denoising_steps or self.config.denoising_steps))
        values = np.array(list(self.config.classes), np.min_scalar_type(max(self.config.classes)))
        for prediction in steps[-1:] if last else steps:
            mask = values[class_map(prediction.logits[0], pixels.shape[-2:]).cpu().numpy()]
            yield np.array(Image.fromarray(mask).resize(full_size(image), Image.Resampling.NEAREST))

    def segment(self, image: ImageSource, denoising_steps: int | None = None) -> np.ndarray:
        """The mask of a path or a PIL image: [height, width], with the values of `config.classes`."""
        return next(self.segment_steps(image, denoising_steps, last=True))


AutoModel.register(SegmentationConfig, SCLForSemanticSegmentation)
AutoModelForSemanticSegmentation.register(SegmentationConfig, SCLForSemanticSegmentation)

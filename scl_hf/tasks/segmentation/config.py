"""The config of `SCLForSemanticSegmentation`."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any, ClassVar

from transformers import AutoConfig

from scl_hf.errors import InputError
from scl_hf.training.config import SCLModelConfig

DECODERS = ("fpn", "c1", "ppm")
MULTIPLE = 32  # encoders with several branches need sides that halve evenly
LARGEST_VALUE = 2**15 - 1


class SegmentationConfig(SCLModelConfig):
    """`SegmentationOptions` explains the settings. The keys of `classes` are the values that masks hold."""

    model_type = "scl_segmentation"
    remote_classes: ClassVar = {
        "AutoConfig": "SegmentationConfig",
        "AutoModel": "SCLForSemanticSegmentation",
        "AutoModelForSemanticSegmentation": "SCLForSemanticSegmentation",
    }

    classes: dict[Any, str] = field(default_factory=dict)  # unset: `id2label`
    unlabelled_index: int = 255
    class_weights: list[float] | None = None

    encoder: str = "resnet18.a1_in1k"
    output_stride: int | None = None
    decoder: str = "fpn"
    hidden_size: int = 64
    deep_supervision: float = 0.0

    train_sides: list[int] = field(default_factory=lambda: [288, 360, 450, 540])
    test_sides: list[int] = field(default_factory=lambda: [448])
    max_side: int = 1000
    crop_size: int | None = None
    flip: bool = True
    color_jitter: float = 0.0

    def __post_init__(self, **kwargs: Any) -> None:
        given = self.classes or getattr(self, "id2label", None) or {0: "background", 1: "object"}
        pairs = given.items() if isinstance(given, dict) else enumerate(given)
        named = {int(value): name for value, name in pairs}  # JSON's keys are text
        self.classes = {value: named[value] for value in sorted(named) if value != self.unlabelled_index}
        if len(self.classes) < 2 or not 0 <= min(self.classes) <= max(self.classes) <= LARGEST_VALUE:
            raise InputError(f"There must be two classes or more, with values from 0 to {LARGEST_VALUE}.")
        if self.decoder not in DECODERS:
            raise InputError(f"decoder must be one of {', '.join(DECODERS)}, not {self.decoder!r}.")
        if self.hidden_size < 16 or self.hidden_size % 16:
            raise InputError(f"hidden_size must be a multiple of 16, not {self.hidden_size}.")
        sides = [*self.train_sides, *self.test_sides, self.max_side, self.crop_size or MULTIPLE]
        if not (self.train_sides and self.test_sides and min(sides) >= MULTIPLE):
            raise InputError(f"train_sides, test_sides, max_side and crop_size must be {MULTIPLE} pixels or more.")
        if self.deep_supervision < 0 or not 0 <= self.color_jitter <= 1:
            raise InputError("deep_supervision must be 0 or more, and color_jitter from 0 to 1.")
        self.id2label = dict(enumerate(self.classes.values()))
        self.label2id = {name: index for index, name in self.id2label.items()}
        super().__post_init__(**kwargs)

    def scaled(self, size: Sequence[int], side: int) -> list[float]:
        """The size with this shorter side, unless the longer one would pass `max_side`."""
        return [length * min(side / min(size), self.max_side / max(size)) for length in size]


AutoConfig.register(SegmentationConfig.model_type, SegmentationConfig)

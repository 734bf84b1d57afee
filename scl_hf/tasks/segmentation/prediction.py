"""Predicting the masks of images in files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scl_hf.data.images import check_images, image_files, open_image
from scl_hf.data.options import option
from scl_hf.data.outputs import Predictions
from scl_hf.errors import InputError
from scl_hf.tasks.segmentation.config import MULTIPLE, SegmentationConfig
from scl_hf.training.task import PredictionOptions, Predictor


@dataclass(kw_only=True)
class SegmentationPredictionOptions(PredictionOptions):
    test_sides: list[int] | None = option(None, "Shorter sides whose predictions are averaged. Unset: the model's.")
    show_steps: bool = option(False, "Also draw the prediction after each denoising step.")


class MaskPredictor(Predictor):
    options: type = SegmentationPredictionOptions

    def predict_files(
        self, model: Any, processor: None, inputs: Sequence[str], output_dir: Predictions, settings: Any
    ) -> Iterator[str]:
        from scl_hf.tasks.segmentation.plot import draw_overlays, mask_image

        endings, classes = (".predicted.png", ".overlay.png", ".steps.png"), model.config.classes
        named = {Path(name) for name in inputs}
        files = [path for path in image_files(inputs) if path in named or not path.name.endswith(endings)]
        if not files:
            raise InputError(f"There are only earlier predictions in {', '.join(inputs)}. Give images.")
        check_images(files)
        set_test_sides(model.config, settings.test_sides)
        for path, (mask, overlay, steps) in zip(files, output_dir.paths(files, endings), strict=True):
            image = open_image(path)
            masks = list(model.segment_steps(image, settings.denoising_steps, last=not settings.show_steps))
            mask_image(masks[-1], classes).save(mask)
            draw_overlays(image, {"": masks[-1]}, classes).savefig(overlay, pil_kwargs={"compress_level": 1})
            if settings.show_steps:
                draw_overlays(image, {f"step {n}": each for n, each in enumerate(masks, 1)}, classes).savefig(steps)
            yield str(mask)


def set_test_sides(config: SegmentationConfig, sides: list[int] | None) -> None:
    if sides and min(sides) < MULTIPLE:
        raise InputError(f"--test_sides must be {MULTIPLE} pixels or more.")
    config.test_sides = sides or config.test_sides

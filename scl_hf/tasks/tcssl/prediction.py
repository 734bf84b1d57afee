"""Classifying images in files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scl_hf.data.images import check_images, image_files, open_image
from scl_hf.data.options import option
from scl_hf.data.outputs import Predictions, write_csv
from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.arguments import TCSSLTrainingArguments
from scl_hf.tasks.tcssl.features import Backbone
from scl_hf.tasks.tcssl.labelling import stored_consistency, suggest
from scl_hf.tasks.tcssl.pixels import processed, stored_pixels
from scl_hf.training.task import Predictor

PREDICTION_BATCH = 32


@dataclass(kw_only=True)
class ClassPredictionOptions:
    label_next: int | None = option(None, "List so many of the run's unlabelled images that are most worth labelling.")

    def __post_init__(self) -> None:
        if self.label_next is not None and self.label_next < 1:
            raise InputError(f"--label_next must be 1 or more, not {self.label_next}.")


class ClassPredictor(Predictor):
    options: type = ClassPredictionOptions

    def predict_files(
        self, model: Any, processor: Any, inputs: Sequence[str], output_dir: Predictions, settings: Any
    ) -> Iterator[str]:
        check_images(files := image_files(inputs))
        if settings.label_next:
            table = output_dir / "label_next.csv"
            rows = list(_to_label(model, processor, files, settings.label_next))
            write_csv(table, ["file", "predicted_label", "time_consistency"], rows)
            yield from (f"{path}: perhaps {label}" for path, label, _ in rows[:20])
        else:
            table = output_dir / "predictions.csv"
            rows = list(_classified(model, processor, files))
            write_csv(table, ["file", "label", "probability"], rows)
            yield from (f"{path}: {label} ({probability:.0%})" for path, label, probability in rows[:20])
        yield f"Saved {len(rows):,} in {table}"


def _to_label(model: Any, processor: Any, files: list[Path], count: int) -> Iterable[tuple[str, str, float]]:
    tracked, names = stored_consistency(model.name_or_path), list(map(str, files))
    images = np.load(stored_pixels(files, names, processor), mmap_mode="r")
    backbone = Backbone(model, processor, TCSSLTrainingArguments())  # so that it finds the features that training kept
    for position, predicted, consistency in suggest(backbone, list(images), tracked, count):
        yield names[position], model.config.id2label[predicted], round(consistency, 6)


@torch.no_grad()
def _classified(model: Any, processor: Any, files: list[Path]) -> Iterable[tuple[str, str, float]]:
    for start in range(0, len(files), PREDICTION_BATCH):
        batch = files[start : start + PREDICTION_BATCH]
        pixels = torch.cat([processed(processor, [open_image(path)]) for path in batch])
        best = model(pixel_values=pixels.to(model.device, model.dtype)).logits.float().softmax(1).max(1)
        for path, probability, number in zip(batch, best.values.tolist(), best.indices.tolist(), strict=True):
            yield str(path), model.config.id2label[number], round(probability, 4)

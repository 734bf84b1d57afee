"""Classifying images in files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from scl_hf.data.images import check_images, image_files, open_image
from scl_hf.data.outputs import Predictions, write_csv
from scl_hf.tasks.tcssl.pixels import processed
from scl_hf.training.task import NoOptions, Predictor

PREDICTION_BATCH = 32


class ClassPredictor(Predictor):
    options: type = NoOptions

    def predict_files(
        self, model: Any, processor: Any, inputs: Sequence[str], output_dir: Predictions, settings: Any
    ) -> Iterator[str]:
        check_images(files := image_files(inputs))
        table = output_dir / "predictions.csv"
        rows = list(_classified(model, processor, files))
        write_csv(table, ["file", "label", "probability"], rows)
        yield from (f"{path}: {label} ({probability:.0%})" for path, label, probability in rows[:20])
        yield f"Saved {len(rows):,} in {table}"


@torch.no_grad()
def _classified(model: Any, processor: Any, files: list[Path]) -> Iterable[tuple[str, str, float]]:
    for start in range(0, len(files), PREDICTION_BATCH):
        batch = files[start : start + PREDICTION_BATCH]
        pixels = torch.cat([processed(processor, [open_image(path)]) for path in batch])
        best = model(pixel_values=pixels.to(model.device, model.dtype)).logits.float().softmax(1).max(1)
        for path, probability, number in zip(batch, best.values.tolist(), best.indices.tolist(), strict=True):
            yield str(path), model.config.id2label[number], round(probability, 4)

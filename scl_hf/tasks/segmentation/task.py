"""The segmentation task, for the trainer and the commands."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from scl_hf.data.hashing import hash_values
from scl_hf.data.images import check_photos, image_files, open_photo
from scl_hf.data.options import option
from scl_hf.data.outputs import output_paths
from scl_hf.errors import InputError, require
from scl_hf.tasks.segmentation.config import MULTIPLE, SegmentationConfig
from scl_hf.tasks.segmentation.data import PairOptions, check_names, find_classes, pair_splits
from scl_hf.tasks.segmentation.metrics import class_ious, overall
from scl_hf.tasks.segmentation.model import SCLForSemanticSegmentation
from scl_hf.tasks.segmentation.pairs import Pairs, as_pairs
from scl_hf.tasks.segmentation.samples import AugmentedSamples, Samples, collate
from scl_hf.training.building import ModelOptions, build_model
from scl_hf.training.task import PredictionOptions, Scores, ScoringOptions, Task

ARCHITECTURE = ("encoder", "output_stride", "decoder", "hidden_size", "deep_supervision")
USAGE = """from transformers import AutoModelForSemanticSegmentation

model = AutoModelForSemanticSegmentation.from_pretrained({repo_id!r}, trust_remote_code=True)
print(model.segment("photo.jpg"), model.config.classes)"""


@dataclass(kw_only=True)
class SegmentationOptions(PairOptions, ModelOptions):
    encoder: str | None = option(None, "The name of a timm model. Unset: resnet18.a1_in1k.")
    pretrained: bool = option(True, "Start a new model's encoder from timm's weights.")
    output_stride: int | None = option(None, "Dilate the encoder so that it shrinks images by this factor only.")
    decoder: str | None = option(None, "fpn (the default), or the paper's c1 or ppm.")
    hidden_size: int | None = option(None, "The decoder's width. Unset: 64.")
    deep_supervision: float | None = option(None, "The weight of a loss on the last stage but one. Unset: 0.")
    class_balance: float = option(0, "Weigh each class by its share of the pixels to the power of minus this.")
    train_sides: list[int] | None = option(None, "Shorter sides to resize to at random. Unset: 288 to 540.")
    test_sides: list[int] | None = option(None, "Shorter sides whose predictions are averaged. Unset: 448.")
    max_side: int | None = option(None, "The limit of the longer side. Unset: 1,000.")
    crop_size: int | None = option(None, "Train on random squares of this side. Unset: whole images.")
    flip: bool | None = option(None, "Mirror half the training images. Unset: true.")
    color_jitter: float | None = option(None, "Vary brightness, contrast and saturation by this share. Unset: 0.")


@dataclass(kw_only=True)
class SegmentationScoringOptions(ScoringOptions):
    test_sides: list[int] | None = option(None, "Shorter sides whose predictions are averaged. Unset: the model's.")


@dataclass(kw_only=True)
class SegmentationPredictionOptions(PredictionOptions):
    test_sides: list[int] | None = option(None, "Shorter sides whose predictions are averaged. Unset: the model's.")
    show_steps: bool = option(False, "Also draw the prediction after each denoising step.")


class SegmentationTask(Task):
    """The data decides a new model's classes, and the model then decides how masks are read."""

    options = SegmentationOptions
    scoring_options = SegmentationScoringOptions
    prediction_options = SegmentationPredictionOptions

    config: SegmentationConfig
    from_data: dict[str, Any]
    by_class = False

    def load_data(self, options: SegmentationOptions, processor: None, args: Any) -> tuple[Pairs, Pairs]:
        require("timm", "vision")
        train, held_out = map(pair_splits(options).load, ("train", "validation"))
        classes, unlabelled = find_classes(options, train, held_out)
        self.from_data = {"classes": classes, "unlabelled_index": unlabelled}
        if options.class_balance:
            pixels = train.pixels()
            counts = np.array([max(1, pixels[value]) for value in sorted(classes)], dtype=float)
            weights = counts**-options.class_balance
            self.from_data["class_weights"] = (weights / np.average(weights, weights=counts)).tolist()
        return train, held_out

    def open_model(self, name: str) -> tuple[Any, None]:
        model, _ = super().open_model(name)
        self.config = model.config
        return model, None

    def load_test_data(self, options: SegmentationOptions, processor: None, args: Any, settings: Any) -> Pairs:
        _set_sides(self.config, settings.test_sides)
        check_names(options, self.config.classes)
        if options.unlabelled_index is not None:
            self.config.unlabelled_index = options.unlabelled_index
        return pair_splits(options).load(settings.split, settings.limit)

    def preview(self, options: SegmentationOptions, args: Any) -> str:
        train, held_out = self.load_data(options, None, args)
        pixels, unlabelled = train.pixels(), self.from_data["unlabelled_index"]
        names = self.from_data["classes"] | {unlabelled: "(unlabelled)"}
        shares = [f"{value:>5} {pixels[value] / pixels.total():7.2%} {name!r}" for value, name in names.items()]
        return "\n".join([f"{len(train):,} pairs to train on and {len(held_out):,} held out. Mask values:", *shares])

    def load_model(self, options: SegmentationOptions, args: Any) -> SCLForSemanticSegmentation:
        model: SCLForSemanticSegmentation = build_model(
            SCLForSemanticSegmentation, options, ARCHITECTURE, **self.from_data
        )
        if model.config.classes != self.from_data["classes"]:
            raise InputError(f"{options.model_name_or_path} has other classes than the data. Train a new model.")
        self.config = model.config
        self.config.class_weights = self.from_data.get("class_weights")
        return model.with_pretrained_encoder() if options.pretrained and not options.model_name_or_path else model

    def fingerprint(self, dataset: Pairs) -> str:
        return hash_values([facts.hash for facts in dataset.facts])

    def adopt(self, model: Any, processor: Any, train: Any, args: Any, *, adapter: bool) -> tuple[Any, Any, list[str]]:
        self.config = model.config
        return model, processor, []

    def prepare(self, dataset: Any, processor: None, args: Any, split: str) -> Samples:
        if isinstance(dataset, Samples):
            return dataset
        pairs = as_pairs(dataset)
        if split == "train":
            return AugmentedSamples(pairs, self.config, args.seed)
        if len({facts.size for facts in pairs.facts}) > 1:
            # Padding would change the predictions, and those of unequal sizes cannot be joined.
            args.per_device_eval_batch_size, args.eval_do_concat_batches = 1, False
        return Samples(pairs, self.config)

    def collator(self, processor: None) -> Callable[[list[Any]], Any]:
        return collate

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        if "confusion" not in totals:
            return {}
        ious = zip(self.config.classes.items(), class_ious(totals["confusion"]).tolist(), strict=True)
        each = {f"IoU {value} {name}": iou for (value, name), iou in ious if self.by_class and not np.isnan(iou)}
        return overall(totals["confusion"]) | each

    def score(self, trainer: Any, examples: Pairs, settings: Any) -> Scores:
        """A column for each number of steps, since the classes make many rows."""
        self.by_class, table = True, dict[str, dict[str, float]]()
        for steps, metrics in super().score(trainer, examples, settings).items():
            for name, value in metrics.items():
                table.setdefault(name, {})[steps] = value
        self.by_class = False
        return table

    def predict_files(
        self, model: Any, processor: None, inputs: Sequence[str], output_dir: Path, settings: Any
    ) -> Iterator[str]:
        from scl_hf.tasks.segmentation.plot import draw_overlays, mask_image

        endings, classes = (".predicted.png", ".overlay.png", ".steps.png"), model.config.classes
        named = {Path(name) for name in inputs}
        files = [path for path in image_files(inputs) if path in named or not path.name.endswith(endings)]
        if not files:
            raise InputError(f"There are only earlier predictions in {', '.join(inputs)}. Give photos.")
        check_photos(files)
        _set_sides(model.config, settings.test_sides)
        for path, (mask, overlay, steps) in zip(files, output_paths(files, output_dir, endings), strict=True):
            photo = open_photo(path)
            masks = list(model.segment_steps(photo, settings.denoising_steps, last=not settings.show_steps))
            mask_image(masks[-1], classes).save(mask)
            draw_overlays(photo, {"": masks[-1]}, classes).savefig(overlay, pil_kwargs={"compress_level": 1})
            if settings.show_steps:
                draw_overlays(photo, {f"step {n}": each for n, each in enumerate(masks, 1)}, classes).savefig(steps)
            yield str(mask)

    def card(self, model: Any, repo_id: str) -> tuple[dict[str, Any], str]:
        return {"pipeline_tag": "image-segmentation"}, USAGE.format(repo_id=repo_id)


def _set_sides(config: SegmentationConfig, sides: list[int] | None) -> None:
    if sides and min(sides) < MULTIPLE:
        raise InputError(f"--test_sides must be {MULTIPLE} pixels or more.")
    config.test_sides = sides or config.test_sides

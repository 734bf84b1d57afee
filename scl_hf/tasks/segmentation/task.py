"""The segmentation task, for the trainer and the commands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from scl_hf.data.hashing import hash_values
from scl_hf.data.options import option
from scl_hf.errors import InputError, require
from scl_hf.report.scoring import Scores, ScoringOptions, SplitScorer, each_number_of_steps
from scl_hf.tasks.segmentation.data import PairOptions, check_names, find_classes, pair_splits
from scl_hf.tasks.segmentation.metrics import class_ious, overall
from scl_hf.tasks.segmentation.model import SCLForSemanticSegmentation
from scl_hf.tasks.segmentation.pairs import Pairs, as_pairs
from scl_hf.tasks.segmentation.prediction import MaskPredictor, set_test_sides
from scl_hf.tasks.segmentation.samples import AugmentedSamples, Samples, collate
from scl_hf.training.building import ModelOptions, build_model
from scl_hf.training.task import Setup, Task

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


class MaskScorer(SplitScorer):
    options: type = SegmentationScoringOptions

    def load_examples(self, task: Task, model: Any, processor: Any, options: Any, args: Any, settings: Any) -> Any:
        set_test_sides(model.config, settings.test_sides)
        check_names(options, model.config.classes)
        if options.unlabelled_index is not None:
            model.config.unlabelled_index = options.unlabelled_index
        return pair_splits(options).load(settings.split, settings.limit)

    def score(self, trainer: Any, examples: Pairs, settings: Any) -> Scores:
        """A column for each number of steps, since the classes make many rows."""
        config, table = trainer.model.config, dict[str, dict[str, float]]()
        for steps in each_number_of_steps(config, settings):
            metrics = trainer.scores(examples)
            ious = zip(config.classes.items(), class_ious(trainer.eval_meter.sums["confusion"]).tolist(), strict=True)
            metrics |= {f"IoU {value} {name}": iou for (value, name), iou in ious if not np.isnan(iou)}
            for name, score in metrics.items():
                table.setdefault(name, {})[steps] = score
        return table


class SegmentationTask(Task):
    """The data decides a new model's classes, and the model then decides how masks are read."""

    options = SegmentationOptions
    scorer = MaskScorer()
    predictor = MaskPredictor()

    def build(self, options: SegmentationOptions, args: Any) -> Setup:
        train, held_out, from_data = _load_data(options)
        return Setup(
            load_model=lambda: _load_model(options, from_data),
            train_dataset=train,
            eval_dataset=held_out,
            fingerprint=lambda pairs: hash_values([facts.hash for facts in pairs.facts]),
        )

    def preview(self, options: SegmentationOptions, args: Any) -> str:
        train, held_out, from_data = _load_data(options)
        pixels, names = train.pixels(), from_data["classes"] | {from_data["unlabelled_index"]: "(unlabelled)"}
        shares = [f"{value:>5} {pixels[value] / pixels.total():7.2%} {name!r}" for value, name in names.items()]
        return "\n".join([f"{len(train):,} pairs to train on and {len(held_out):,} held out. Mask values:", *shares])

    def prepare(self, dataset: Any, model: Any, processor: None, args: Any, split: str) -> Samples:
        if isinstance(dataset, Samples):
            return dataset
        pairs = as_pairs(dataset)
        if split == "train":
            return AugmentedSamples(pairs, model.config, args.seed)
        if len({facts.size for facts in pairs.facts}) > 1:
            # Padding would change the predictions, and those of unequal sizes cannot be joined.
            args.per_device_eval_batch_size, args.eval_do_concat_batches = 1, False
        return Samples(pairs, model.config)

    def collator(self, processor: None) -> Callable[[list[Any]], Any]:
        return collate

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        return overall(totals["confusion"]) if "confusion" in totals else {}

    def card(self, model: Any, repo_id: str) -> tuple[dict[str, Any], str]:
        return {"pipeline_tag": "image-segmentation"}, USAGE.format(repo_id=repo_id)


def _load_data(options: SegmentationOptions) -> tuple[Pairs, Pairs, dict[str, Any]]:
    """The pairs to train and to evaluate on, and the keys of the config that they decide."""
    require("timm", "vision")
    train, held_out = map(pair_splits(options).load, ("train", "validation"))
    classes, unlabelled = find_classes(options, train, held_out)
    from_data: dict[str, Any] = {"classes": classes, "unlabelled_index": unlabelled}
    if options.class_balance:
        pixels = train.pixels()
        counts = np.array([max(1, pixels[value]) for value in sorted(classes)], dtype=float)
        weights = counts**-options.class_balance
        from_data["class_weights"] = (weights / np.average(weights, weights=counts)).tolist()
    return train, held_out, from_data


def _load_model(options: SegmentationOptions, from_data: dict[str, Any]) -> SCLForSemanticSegmentation:
    model: SCLForSemanticSegmentation = build_model(SCLForSemanticSegmentation, options, ARCHITECTURE, **from_data)
    if model.config.classes != from_data["classes"]:
        raise InputError(f"{options.model_name_or_path} has other classes than the data. Train a new model.")
    model.config.class_weights = from_data.get("class_weights")
    return model.with_pretrained_encoder() if options.pretrained and not options.model_name_or_path else model

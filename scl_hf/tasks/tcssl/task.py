"""The TC-SSL task, for the trainer and the commands."""

import json
import logging
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

from scl_hf.compat.hub_files import find_file
from scl_hf.data.options import option
from scl_hf.errors import InputError, one_line, require
from scl_hf.report.scoring import Scores, SplitScorer
from scl_hf.tasks.tcssl.arguments import TCSSLTrainingArguments
from scl_hf.tasks.tcssl.collator import TCSSLDataCollator
from scl_hf.tasks.tcssl.data import ImageData, ImageOptions, class_names
from scl_hf.tasks.tcssl.examples import Examples, ImageSet
from scl_hf.tasks.tcssl.features import Backbone
from scl_hf.tasks.tcssl.losses import LOGGED
from scl_hf.tasks.tcssl.networks import PRESETS, ConvNetConfig, ConvNetForImageClassification
from scl_hf.tasks.tcssl.pixels import Scale, square_processor
from scl_hf.tasks.tcssl.prediction import ClassPredictor
from scl_hf.tasks.tcssl.probe import PROBE, LinearProbe
from scl_hf.tasks.tcssl.quality import GROUPS
from scl_hf.tasks.tcssl.trainer import TCSSLTrainer
from scl_hf.training.checkpoints import locate
from scl_hf.training.task import LoggedPlot, Setup, Task

logger = logging.getLogger(__name__)

USAGE = """from transformers import pipeline

classify = pipeline("image-classification", {repo_id!r}{trust})
print(classify("photo.jpg"))"""
PLOTS = (
    LoggedPlot(
        "selection",
        "The selected images",
        "Precision is the share of the selected images that are predicted rightly, and recall the share of the rightly "
        "predicted ones that are selected. Both need hidden labels, as labelled_samples leaves them.",
        {
            "Selected share": "selected_share",
            "Pseudo-label precision": "pseudo_label_precision",
            "Pseudo-label recall": "pseudo_label_recall",
        },
    ),
    LoggedPlot(
        "auroc",
        "Time consistency against confidence",
        "How well each tells right pseudo labels from wrong ones, by the hidden labels. 0.5 is chance.",
        {"AUROC of time consistency": "auroc_time_consistency", "AUROC of confidence": "auroc_confidence"},
    ),
    LoggedPlot(
        "persistence",
        "How each persists",
        "The top and bottom 5% by each, a quarter into training, and their later probability of the true class or, "
        "without hidden labels, of the class that they had then.",
        {f"The {group.replace('_', ' ')} 5%": f"probability_of_{group}" for group in GROUPS},
    ),
)


@dataclass(kw_only=True)
class TCSSLOptions(ImageOptions):
    model_name_or_path: str = option("wrn-28-2", f"An image classifier's hub id or folder, or {', '.join(PRESETS)}.")
    pretrained: bool = option(True, "Start from the model's weights. The package's networks have none.")
    image_size: int | None = option(
        None, "Resize images to squares of this side. Unset: as the model's processor does."
    )
    interpolation: str = option("bilinear", "Or bicubic: how images are resized to image_size.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_size is not None and self.image_size < 8:
            raise InputError(f"image_size must be 8 or more, not {self.image_size}.")
        if self.interpolation not in ("bilinear", "bicubic"):
            raise InputError(f"interpolation must be bilinear or bicubic, not {self.interpolation!r}.")


class ClassScorer(SplitScorer):
    def load_examples(self, task: Task, model: Any, processor: Any, options: Any, args: Any, settings: Any) -> Any:
        images = ImageData(options, processor).labelled.load(settings.split, settings.limit)
        return (images, options) if len(images) else None

    def score(self, trainer: Any, examples: Any, settings: Any) -> Scores:
        (images, options), model, args = examples, trainer.model, trainer.args
        prepared = trainer.prepare_dataset(images, "test")
        table = {settings.split: trainer.scores(prepared)}
        if args.linear_probe and (file := find_file(model.name_or_path, PROBE)):
            try:  # the probe belongs to the backbone as it was before training
                base = model if args.freeze_backbone else _load_model(options, list(model.config.id2label.values()))
            except (OSError, InputError) as error:
                logger.warning("The linear probe is not scored, for want of the base model: %s", one_line(error))
            else:
                backbone = Backbone(base.to(args.device), trainer.processing_class, args)
                table["linear probe"] = LinearProbe(**load_file(file)).scores(*backbone.labelled(prepared))
        return table

    def facts(self, run: Any) -> list[str]:
        with suppress(OSError, ValueError, KeyError, TypeError):  # a run without held-out images has no such scores
            results = json.loads((run.folder / "all_results.json").read_bytes())
            return [_probe_sentence(results["linear_probe_accuracy"], results["eval_accuracy"])]
        return []


class TCSSLTask(Task):
    """The data decides a new model's classes, and the model then decides how labels are read."""

    options = TCSSLOptions
    arguments_class = TCSSLTrainingArguments
    trainer_class = TCSSLTrainer
    scorer = ClassScorer()
    predictor = ClassPredictor()
    plots = PLOTS

    def build(self, options: TCSSLOptions, args: Any) -> Setup:
        data = ImageData(options, processor := _load_processor(options))
        train, held_out = data.training(args.seed_for_data), data.labelled.load("validation")
        names = class_names(train)
        _examples(train, names, args, "train")
        if len(held_out):
            _examples(held_out, names, args, "eval")
        if args.linear_probe and (options.model_name_or_path in PRESETS or not options.pretrained):
            raise InputError("linear_probe needs pretrained weights. Set it to false, or name a pretrained model.")
        return Setup(
            load_model=lambda: _load_model(options, names),
            train_dataset=train,
            eval_dataset=held_out or None,
            processing_class=processor,
            fingerprint=ImageSet.fingerprint,
            after_training=_against_the_probe,
        )

    def preview(self, options: TCSSLOptions, args: Any) -> str:
        setup = self.build(options, args)
        examples, held_out = (
            Examples(setup.train_dataset, names := class_names(setup.train_dataset)),
            setup.eval_dataset or [],
        )
        counts = [f"{examples.labels.count(number):>7,} {name!r}" for number, name in enumerate(names)]
        return "\n".join([f"{examples.unlabelled:,} unlabelled, {len(held_out):,} held out, and labelled:", *counts])

    def prepare_model(self, model: Any, processor: Any, train: Any, args: Any, peft_config: Any) -> tuple[Any, Any]:
        """The model stays an ordinary classifier."""
        return model, processor

    def prepare(self, dataset: Any, model: Any, processor: Any, args: Any, split: str) -> Examples:
        if isinstance(dataset, Examples):
            return dataset
        images = dataset if isinstance(dataset, ImageSet) else ImageSet.of_examples(dataset, processor)
        examples = _examples(images, [model.config.id2label[n] for n in range(model.config.num_labels)], args, split)
        if split == "train":
            counts = examples.labelled, model.config.num_labels, examples.unlabelled
            logger.info("train: %d labelled images of %d classes, and %d unlabelled", *counts)
        return examples

    def collator(self, processor: Any) -> Callable[[list[Any]], Any]:
        return TCSSLDataCollator(processor)

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        names = {"accuracy": "right"} | {name: name for name in LOGGED[1:]}
        return {name: float(totals[key] / totals["num_labels"]) for name, key in names.items() if key in totals}

    def open_model(self, name: str) -> tuple[Any, Any]:
        require("torchvision", "vision")
        model = AutoModelForImageClassification.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        return model, AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    def card(self, model: Any, repo_id: str) -> tuple[dict[str, Any], str]:
        trust = ", trust_remote_code=True" if isinstance(model, ConvNetForImageClassification) else ""
        return {"pipeline_tag": "image-classification"}, USAGE.format(repo_id=repo_id, trust=trust)


def _probe_sentence(probe: float, trained: float) -> str:
    return f"Held-out accuracy: {probe:.1%} for the linear probe, and {trained:.1%} after training."


def _against_the_probe(trainer: TCSSLTrainer) -> Iterator[str]:
    if trainer.probe_scores:
        yield _probe_sentence(trainer.probe_scores["accuracy"], trainer.state.log_history[-1]["eval_accuracy"])
    elif trainer.probe is not None:
        yield (
            "No labels were held out. Once you have more, this scores the model beside its linear probe:\n"
            f"scl evaluate {shlex.quote(str(trainer.args.output_dir))} --eval_dataset_name FOLDER"
        )


def _load_processor(options: TCSSLOptions) -> Any:
    require("torchvision", "vision")
    name, side, how = options.model_name_or_path, options.image_size, options.interpolation
    if name in PRESETS:
        return square_processor(side or ConvNetConfig(**PRESETS[name]).image_size, [0.47] * 3, [0.25] * 3, how)
    processor = AutoImageProcessor.from_pretrained(locate(name), trust_remote_code=False)
    mean, deviation = Scale(processor).mean_and_deviation()
    return processor if side is None else square_processor(side, mean, deviation, how)


def _load_model(options: TCSSLOptions, names: list[str]) -> Any:
    name = options.model_name_or_path
    labels = {"id2label": dict(enumerate(names)), "label2id": {x: n for n, x in enumerate(names)}}
    if name in PRESETS:
        return ConvNetForImageClassification(ConvNetConfig(**PRESETS[name], **labels))
    config = AutoConfig.from_pretrained(locate(name), trust_remote_code=False)
    if not options.pretrained or set(config.id2label.values()) != set(names):  # else its head is worth keeping
        config.update(labels | ({"label_names": names} if hasattr(config, "label_names") else {}))
    if not options.pretrained:
        return AutoModelForImageClassification.from_config(config, trust_remote_code=False)
    return AutoModelForImageClassification.from_pretrained(
        locate(name), config=config, ignore_mismatched_sizes=True, use_safetensors=True, trust_remote_code=False
    )


def _examples(images: ImageSet, names: list[str], args: Any, split: str) -> Examples:
    examples = Examples(images, names)
    if not examples.labelled and split != "test":
        raise InputError(f"No {split} image has a label. Give each example an image and a label.")
    if examples.labelled and examples.unlabelled and split != "train":
        raise InputError(f"Only some {split} images have a label. Label or remove the others.")
    if split == "train" and not examples.unlabelled and args.objective is None:
        raise InputError(
            "There are no unlabelled images. Put them in a folder named unlabelled, or set "
            "unlabelled_dataset_name, labelled_samples or objective: supervised."
        )
    return examples

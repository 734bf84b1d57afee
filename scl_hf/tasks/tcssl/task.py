"""The TC-SSL task, for the trainer and the commands."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

from scl_hf.data.images import check_photos, image_files, open_photo
from scl_hf.data.options import option
from scl_hf.data.outputs import write_csv
from scl_hf.errors import InputError, require
from scl_hf.tasks.tcssl.arguments import SETTINGS, TCSSLTrainingArguments
from scl_hf.tasks.tcssl.collator import TCSSLDataCollator
from scl_hf.tasks.tcssl.data import PictureData, PictureOptions, class_names
from scl_hf.tasks.tcssl.losses import LOGGED
from scl_hf.tasks.tcssl.networks import PRESETS, ConvNetConfig, ConvNetForImageClassification
from scl_hf.tasks.tcssl.pictures import Examples, Pictures
from scl_hf.tasks.tcssl.pixels import Scale, processed, square_processor
from scl_hf.tasks.tcssl.quality import GROUPS
from scl_hf.training.checkpoints import locate
from scl_hf.training.task import LoggedPlot, NoOptions, Scores, Task

PREDICTION_BATCH = 32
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
class TCSSLOptions(PictureOptions):
    model_name_or_path: str = option("wrn-28-2", f"An image classifier's hub id or folder, or {', '.join(PRESETS)}.")
    pretrained: bool = option(True, "Start from the model's weights. The package's networks have none.")
    image_size: int | None = option(
        None, "Resize pictures to squares of this side. Unset: as the model's processor does."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_size is not None and self.image_size < 8:
            raise InputError(f"image_size must be 8 or more, not {self.image_size}.")


class TCSSLTask(Task):
    """The data decides a new model's classes, and the model then decides how labels are read."""

    options = TCSSLOptions
    prediction_options = NoOptions
    plots = PLOTS

    names: list[str]

    def load_processor(self, options: TCSSLOptions) -> Any:
        require("torchvision", "vision")
        name, side = options.model_name_or_path, options.image_size
        if name in PRESETS:
            return square_processor(side or ConvNetConfig(**PRESETS[name]).image_size, [0.47] * 3, [0.25] * 3)
        processor = AutoImageProcessor.from_pretrained(locate(name), trust_remote_code=False)
        return processor if side is None else square_processor(side, *Scale(processor).mean_and_deviation())

    def load_data(self, options: TCSSLOptions, processor: Any, args: Any) -> tuple[Pictures, Pictures]:
        data = PictureData(options, processor)
        train, held_out = data.training(args.seed_for_data), data.labelled.load("validation")
        self.names = class_names(train)
        self.prepare(train, processor, args, "train")
        self.prepare(held_out, processor, args, "eval")
        return train, held_out

    def load_test_data(self, options: TCSSLOptions, processor: Any, args: Any, settings: Any) -> Pictures:
        return PictureData(options, processor).labelled.load(settings.split, settings.limit)

    def preview(self, options: TCSSLOptions, args: Any) -> str:
        train, held_out = self.load_data(options, self.load_processor(options), args)
        examples = Examples(train, self.names)
        counts = [f"{examples.labels.count(number):>7,} {name!r}" for number, name in enumerate(self.names)]
        return "\n".join([f"{examples.unlabelled:,} unlabelled, {len(held_out):,} held out, and labelled:", *counts])

    def load_model(self, options: TCSSLOptions, args: Any) -> Any:
        name = options.model_name_or_path
        labels = {"id2label": dict(enumerate(self.names)), "label2id": {x: n for n, x in enumerate(self.names)}}
        if name in PRESETS:
            return ConvNetForImageClassification(ConvNetConfig(**PRESETS[name], **labels))
        config = AutoConfig.from_pretrained(locate(name), trust_remote_code=False)
        if options.pretrained and set(config.id2label.values()) == set(self.names):
            self.names = list(config.id2label.values())  # its head is worth keeping
        else:
            config.update(labels | ({"label_names": self.names} if hasattr(config, "label_names") else {}))
        if not options.pretrained:
            return AutoModelForImageClassification.from_config(config, trust_remote_code=False)
        return AutoModelForImageClassification.from_pretrained(
            locate(name), config=config, ignore_mismatched_sizes=True, use_safetensors=True, trust_remote_code=False
        )

    def fingerprint(self, dataset: Pictures) -> str:
        return dataset.fingerprint()

    def adopt(self, model: Any, processor: Any, train: Any, args: Any, *, adapter: bool) -> tuple[Any, Any, list[str]]:
        self.names = [model.config.id2label[number] for number in range(model.config.num_labels)]
        return model, processor, []

    def configure(self, model: Any, args: Any) -> None:
        """The model stays an ordinary classifier."""

    def settings(self, model: Any, args: Any) -> dict[str, Any]:
        return {"objective": args.objective} | {name: getattr(args, name) for name in SETTINGS}

    def prepare(self, dataset: Any, processor: Any, args: Any, split: str) -> Examples:
        if isinstance(dataset, Examples):
            return dataset
        examples = Examples(
            dataset if isinstance(dataset, Pictures) else Pictures.of_rows(dataset, processor), self.names
        )
        if not examples.labelled and split != "test":
            raise InputError(f"No {split} picture has a label. Give each row an image and a label.")
        if examples.labelled and examples.unlabelled and split != "train":
            raise InputError(f"Only some {split} pictures have a label. Label or remove the others.")
        if split == "train" and not examples.unlabelled and args.objective is None:
            raise InputError(
                "There are no unlabelled pictures. Put them in a folder named unlabelled, or set "
                "unlabelled_dataset_name, labelled_samples or objective: supervised."
            )
        return examples

    def collator(self, processor: Any) -> Callable[[list[Any]], Any]:
        return TCSSLDataCollator(processor)

    def outputs(self, model: Any, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        logits, labels = model(pixel_values=batch["pixel_values"]).logits.float(), batch["labels"]
        losses, right = cross_entropy(logits, labels, reduction="none"), (logits.argmax(1) == labels).long()
        return {"logits": logits, "totals": {"label_loss": losses, "items": (labels >= 0).long(), "right": right}}

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        names = {"accuracy": "right"} | {name: name for name in LOGGED[1:]}
        return {name: float(totals[key] / totals["items"]) for name, key in names.items() if key in totals}

    def trainer_class(self) -> Any:
        from scl_hf.tasks.tcssl.trainer import TCSSLTrainer

        return TCSSLTrainer

    def arguments_class(self) -> type[TCSSLTrainingArguments]:
        return TCSSLTrainingArguments

    def open_model(self, name: str) -> tuple[Any, Any]:
        require("torchvision", "vision")
        model = AutoModelForImageClassification.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        return model, AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    def score(self, trainer: Any, examples: Any, settings: Any) -> Scores:
        return {settings.split: trainer.scores(examples)}

    def predict_files(
        self, model: Any, processor: Any, inputs: Sequence[str], output_dir: Path, settings: Any
    ) -> Iterator[str]:
        check_photos(files := image_files(inputs))
        rows = list(_classified(model, processor, files))
        write_csv(output_dir / "predictions.csv", ["file", "label", "probability"], rows)
        yield from (f"{path}: {label} ({probability:.0%})" for path, label, probability in rows[:20])
        yield f"Saved {len(rows):,} in {output_dir / 'predictions.csv'}"

    def method(self, model: Any, args: Any) -> tuple[str, str]:
        return super().method(model, args) if args.objective else ("tc-ssl", "time-consistent self-supervision")

    def card(self, model: Any, repo_id: str) -> tuple[dict[str, Any], str]:
        trust = ", trust_remote_code=True" if isinstance(model, ConvNetForImageClassification) else ""
        return {"pipeline_tag": "image-classification"}, USAGE.format(repo_id=repo_id, trust=trust)


@torch.no_grad()
def _classified(model: Any, processor: Any, files: list[Path]) -> Iterable[tuple[str, str, float]]:
    for start in range(0, len(files), PREDICTION_BATCH):
        batch = files[start : start + PREDICTION_BATCH]
        pixels = torch.cat([processed(processor, [open_photo(path)]) for path in batch])
        best = model(pixel_values=pixels.to(model.device, model.dtype)).logits.float().softmax(1).max(1)
        for path, probability, number in zip(batch, best.values.tolist(), best.indices.tolist(), strict=True):
            yield str(path), model.config.id2label[number], round(probability, 4)

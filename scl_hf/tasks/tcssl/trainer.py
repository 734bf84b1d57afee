"""`TCSSLTrainer`: Algorithm 1 of TC-SSL, for any image classifier."""

import copy
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast, send_to_device
from peft import PeftConfig
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Subset
from transformers import TrainerCallback

from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.arguments import SETTINGS, TCSSLTrainingArguments
from scl_hf.tasks.tcssl.collator import TCSSLDataCollator
from scl_hf.tasks.tcssl.examples import Examples, ImageSet
from scl_hf.tasks.tcssl.features import Backbone
from scl_hf.tasks.tcssl.labelling import CONSISTENCY
from scl_hf.tasks.tcssl.losses import LOGGED, losses
from scl_hf.tasks.tcssl.pixels import image_hashes
from scl_hf.tasks.tcssl.probe import PROBE, LinearProbe
from scl_hf.tasks.tcssl.quality import persistence, pick_groups, selection_quality
from scl_hf.tasks.tcssl.sampler import TimeConsistencySampler
from scl_hf.tasks.tcssl.student import Head, StudentTrainer, adapted_copy, changing_state, save_tensors
from scl_hf.tasks.tcssl.tracker import TimeConsistencyTracker
from scl_hf.training.base import TaskTrainer
from scl_hf.training.frozen_base import describe_base
from scl_hf.training.learning_rates import set_learning_rate
from scl_hf.training.registry import get_task

FORMAT_VERSION = 1
STATE = "tcssl.safetensors"


class Teacher(TrainerCallback):
    """A moving average of the student's weights and statistics."""

    def __init__(self, student: nn.Module, rate: float) -> None:
        shared = {id(weight): weight for weight in student.parameters() if not weight.requires_grad}
        self.model, self.rate = copy.deepcopy(student, shared).eval(), rate
        self.state = changing_state(self.model)
        self.own, self.followed = [
            [value for value in each.values() if value.is_floating_point()]
            for each in (self.state, changing_state(student))
        ]
        self.model.requires_grad_(False)

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        rate = max(self.rate, 1 / state.global_step)  # at first, the plain mean
        get_ema_multi_avg_fn(1 - rate)(self.own, self.followed, None)


class TCSSLTrainer(TaskTrainer, StudentTrainer):
    """Trains an `AutoModelForImageClassification` on few labelled and many unlabelled images.

    Args:
        train_dataset: examples with an `image` and a `label`, which is a class's name or number, or None or -1.
        processing_class: the model's image processor.
        unlabelled_dataset: more images, or examples whose labels are not read.
        peft_config: an adapter to tune the backbone with. It is merged into the model and into all that is saved.
    """

    args: TCSSLTrainingArguments
    train_dataset: Examples
    eval_dataset: Any
    probe: LinearProbe | None = None

    def __init__(
        self,
        model: nn.Module,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        unlabelled_dataset: Any = None,
        peft_config: PeftConfig | None = None,
        task: Any = None,
        **kwargs: Any,
    ) -> None:
        if processing_class is None:
            raise InputError("Pass the model's image processor as processing_class.")
        if peft_config is not None and getattr(args, "freeze_backbone", False):
            raise InputError("An adapter tunes the backbone. Set freeze_backbone to false, or leave the adapter out.")
        if peft_config is not None and kwargs.get("optimizers", [None])[0] is not None:
            raise InputError("This optimizer does not know the adapter's weights. Pass optimizer_cls_and_kwargs.")
        if unlabelled_dataset is not None:
            given = ImageSet.of_examples(train_dataset, processing_class)
            more = ImageSet.of_examples(unlabelled_dataset, processing_class, labelled=False)
            train_dataset = replace(given, items=given.items + more.items)
        super().__init__(
            model,
            args,
            data_collator,
            train_dataset,
            eval_dataset,
            processing_class,
            peft_config=None,
            task=task or get_task("tcssl"),
            **kwargs,
        )
        args, self.model_accepts_loss_kwargs = self.args, False  # the losses are means over equal batches
        self.data_collator = data_collator or TCSSLDataCollator(
            processing_class, args.mixup_alpha, args.augmentation_strength, args.flip
        )
        self.classifier, self.probe_scores = self.model, dict[str, float]()
        self.tracker = TimeConsistencyTracker(0, args.tracker_rate)  # each run makes its own
        self.student = Head(self.backbone) if args.freeze_backbone else self.model
        if peft_config is not None:
            self.adapted = adapted_copy(self.backbone, peft_config)
            self.student, self._base = self.adapted.get_base_model(), describe_base(self.adapted)
        if args.torch_compile:
            self.student.compile(backend=args.torch_compile_backend, mode=args.torch_compile_mode)
        if self.train_dataset is None:
            return
        examples = self.train_dataset
        self.sampler = TimeConsistencySampler(examples.labels[: examples.labelled], examples.unlabelled, args)
        self.teacher = Teacher(self.student, args.teacher_rate)
        self.add_callback(self.teacher)

    @cached_property
    def backbone(self) -> Backbone:
        return Backbone(self.classifier, self.processing_class, self.args)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.freeze_backbone:
            self._base = {"layout": "frozen", "values": self.backbone.hash()}
            self.train_dataset = self._with_features(self.train_dataset, labelled_only=bool(self.args.objective))
        if self.args.linear_probe and self.probe is None:
            self._start_from_probe()
        settings = self.args.tracker_rate, self.args.tracker_temperature
        self.tracker = TimeConsistencyTracker(self.train_dataset.unlabelled, *settings)
        self._groups, self._scoring_seconds = torch.zeros(0, 2, 0, dtype=torch.long), 0.0
        output = super().train(*args, **kwargs)
        output.metrics.update({f"linear_probe_{name}": value for name, value in self.probe_scores.items()})
        return output

    def _with_features(self, examples: Any, *, labelled_only: bool = False) -> Any:
        if isinstance(examples, dict):
            return {name: self._with_features(part) for name, part in examples.items()}
        if not (self.args.freeze_backbone and isinstance(examples, Examples) and examples.features is None):
            return examples
        examples = copy.copy(examples)
        images = examples.images(examples.labelled if labelled_only else None)
        examples.features = self.backbone.features(images).numpy()
        return examples

    def _start_from_probe(self) -> None:
        backbone, held_out = self.backbone, self.eval_dataset
        self.probe = LinearProbe.fit(*backbone.labelled(self.train_dataset), backbone.head.out_features)
        backbone.head.load_state_dict(self.probe._asdict())
        self.teacher.model.load_state_dict(changing_state(self.student), strict=False)
        if isinstance(held_out, Examples):
            self.probe_scores = self.probe.scores(*backbone.labelled(held_out))

    def files_beside_the_model(self) -> dict[str, dict[str, Tensor]]:
        files = {} if self.probe is None else {PROBE: self.probe._asdict()}
        if self.tracker.updates > 1:
            files[CONSISTENCY] = {"hashes": self._unlabelled_hashes, "consistency": self.tracker.consistency}
        return files

    @cached_property
    def _unlabelled_hashes(self) -> Tensor:
        return image_hashes(self.train_dataset.images()[self.train_dataset.labelled :])

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        given = self.optimizer is not None
        optimizer: torch.optim.Optimizer = super().create_optimizer(model)
        if not given and self.args.head_learning_rate is not None:
            set_learning_rate(optimizer, self.backbone.head.parameters(), self.args.head_learning_rate)
        return optimizer

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is None or isinstance(eval_dataset, str):
            self.eval_dataset = self._with_features(self.eval_dataset)
        return super().get_eval_dataloader(self._with_features(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return super().get_test_dataloader(self._with_features(test_dataset))

    def method(self) -> tuple[str, str]:
        return super().method() if self.args.objective else ("tc-ssl", "time-consistent self-supervision")

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self.args, name) for name in ("objective", *SETTINGS)}

    @staticmethod
    def held_out_outputs(model: Any, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        logits, labels = _logits(model, batch), batch["labels"]
        losses, right = cross_entropy(logits, labels, reduction="none"), (logits.argmax(1) == labels).long()
        return {"logits": logits, "totals": {"label_loss": losses, "num_labels": (labels >= 0).long(), "right": right}}

    def train_sampler(self) -> TimeConsistencySampler:
        return self.sampler

    def begin_epoch(self, epoch: int) -> None:
        """A round. One that is resumed has its scores already."""
        updates = epoch + self.args.linear_probe  # a probe has predictions worth tracking before the first round
        start, due = time.perf_counter(), self.args.objective is None and self.tracker.updates < updates
        if due:
            self.tracker.update(self._unlabelled_logits())
        self.sampler.select(epoch, self.tracker)
        self._scoring_seconds += time.perf_counter() - start
        if due:
            self._log_round(epoch)
        super().begin_epoch(epoch)

    @torch.no_grad()
    def _unlabelled_logits(self) -> Tensor:
        """Each rank predicts its share, and all get the whole."""
        self.share_batch_statistics()
        broadcast(list(self.teacher.model.buffers()))
        examples, args = self.train_dataset, self.args
        share = -(-examples.unlabelled // args.world_size)
        first = examples.labelled + share * args.process_index
        mine = Subset(examples, [min(index, len(examples) - 1) for index in range(first, first + share)])
        size = max(args.eval_batch_size, args.train_batch_size)
        # A loader draws a seed. From the global generator, that would set a resumed run apart.
        loader = DataLoader(mine, size, collate_fn=self.data_collator, generator=torch.Generator())
        self.model.eval()
        logits = [_logits(self.model, send_to_device(batch, args.device)) for batch in loader]
        gathered: Tensor = self.accelerator.gather(torch.cat(logits))
        return gathered[: examples.unlabelled].cpu()

    def _log_round(self, number: int) -> None:
        truth, selected = torch.from_numpy(self.train_dataset.hidden_labels), self.sampler.selected
        if number == max(2, self.sampler.rounds // 4):
            self._groups = pick_groups(self.tracker, truth)
        logs = {"selected_share": len(selected) / len(truth), "scoring_seconds": self._scoring_seconds}
        self.log(logs | selection_quality(self.tracker, selected, truth) | persistence(self.tracker, self._groups))

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not model.training:
            outputs = self.held_out_outputs(self.student if "features" in inputs else model, inputs)
            self.eval_meter.add(self.accelerator.gather_for_metrics(outputs["totals"]))
            loss = outputs["totals"]["label_loss"].mean()
            return (loss, {"logits": outputs["logits"]}) if return_outputs else loss
        logits = _logits(model, inputs)
        weak = {name.removeprefix("teacher_"): value for name, value in inputs.items() if name.startswith("teacher_")}
        with torch.no_grad(), self.accelerator.autocast():
            guesses = _logits(self.teacher.model, weak) if any(map(len, weak.values())) else logits[:0]
        terms = losses(logits, guesses, inputs["labels"], inputs["partners"], inputs["weights"], self.args)
        loss = terms.total(self.args)
        counts = {"num_labels": logits.new_ones(1), "examples": logits.new_full((1,), len(logits))}
        self.meter.add(counts | {name: value[None] for name, value in zip(LOGGED, terms, strict=True)})
        return loss

    def save_method_state(self, folder: Path) -> None:
        if self.args.should_save:
            teacher = {f"teacher.{name}": value for name, value in self.teacher.state.items()}
            state = self.tracker.state_dict() | teacher | {"selected": self.sampler.selected, "groups": self._groups}
            save_tensors(state, folder / STATE, {"format_version": str(FORMAT_VERSION)})

    def load_method_state(self, folder: Path) -> None:
        with safe_open(folder / STATE, "pt") as file:
            if int(file.metadata()["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{folder} was written by a newer scl-hf. Upgrade scl-hf.")
        state = load_file(folder / STATE)
        if len(state["consistency"]) != self.train_dataset.unlabelled:
            raise InputError(f"{folder} was trained with another number of unlabelled images. Give the same data.")
        self.tracker.load_state_dict(state)
        self.teacher.model.load_state_dict(
            {name: state[f"teacher.{name}"] for name in self.teacher.state}, strict=False
        )
        self._groups = state["groups"]


def _logits(model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    name = "features" if "features" in batch else "pixel_values"
    logits: Tensor = model(**{name: batch[name]}).logits
    return logits.float()

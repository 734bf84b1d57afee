"""`TCSSLTrainer`: Algorithm 1 of TC-SSL, for any image classifier."""

import copy
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from transformers import Trainer, TrainerCallback

from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.arguments import TCSSLTrainingArguments
from scl_hf.tasks.tcssl.collator import TCSSLDataCollator
from scl_hf.tasks.tcssl.losses import LOGGED, losses
from scl_hf.tasks.tcssl.pictures import Examples, Pictures
from scl_hf.tasks.tcssl.quality import persistence, pick_groups, selection_quality
from scl_hf.tasks.tcssl.sampler import TimeConsistencySampler
from scl_hf.tasks.tcssl.task import TCSSLTask
from scl_hf.tasks.tcssl.tracker import TimeConsistencyTracker
from scl_hf.training.trainer import SCLTrainer

FORMAT_VERSION = 1
STATE = "tcssl.safetensors"


class Teacher(TrainerCallback):
    """A moving average of the student's weights and statistics."""

    def __init__(self, student: nn.Module, rate: float) -> None:
        self.model, self.rate = copy.deepcopy(student).eval().requires_grad_(False), rate
        self.own, self.followed = [
            [value for value in each.state_dict(keep_vars=True).values() if value.is_floating_point()]
            for each in (self.model, student)
        ]

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        rate = max(self.rate, 1 / state.global_step)  # at first, the plain mean
        torch._foreach_lerp_(self.own, self.followed, rate)


class TCSSLTrainer(SCLTrainer):
    """Trains an `AutoModelForImageClassification` on few labelled and many unlabelled pictures.

    Args:
        train_dataset: rows with an `image` and a `label`, which is a class's name or number, or None or -1.
        processing_class: the model's image processor.
        unlabelled_dataset: more pictures, or rows whose labels are not read.
    """

    args: TCSSLTrainingArguments
    train_dataset: Examples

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
        task: Any = None,
        **kwargs: Any,
    ) -> None:
        if processing_class is None:
            raise InputError("Pass the model's image processor as processing_class.")
        if kwargs.get("peft_config") is not None:
            raise InputError("TC-SSL trains a whole, ordinary classifier. Leave out the PEFT settings.")
        if unlabelled_dataset is not None:
            given = Pictures.of_rows(train_dataset, processing_class)
            more = Pictures.of_rows(unlabelled_dataset, processing_class, labelled=False)
            train_dataset = replace(given, items=given.items + more.items)
        super().__init__(
            model,
            args,
            data_collator,
            train_dataset,
            eval_dataset,
            processing_class,
            task=task or TCSSLTask(),
            **kwargs,
        )
        args, self.model_accepts_loss_kwargs = self.args, False  # the losses are means over equal batches
        self.data_collator = data_collator or TCSSLDataCollator(
            processing_class, args.mixup_alpha, args.augmentation_strength, args.flip
        )
        if self.train_dataset is None:
            return
        examples = self.train_dataset
        self.sampler = TimeConsistencySampler(examples.labels[: examples.labelled], examples.unlabelled, args)
        self.teacher = Teacher(self.model, args.teacher_rate)
        self.add_callback(self.teacher)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        settings = self.args.tracker_rate, self.args.tracker_temperature
        self.tracker = TimeConsistencyTracker(self.train_dataset.unlabelled, *settings)
        self._groups, self._scoring_seconds = torch.zeros(0, 2, 0, dtype=torch.long), 0.0
        return super().train(*args, **kwargs)

    def _compile(self, **options: Any) -> None:
        self.model.compile(**options)

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        return Trainer.create_optimizer(self, model)

    def _get_train_sampler(self, train_dataset: Any = None) -> TimeConsistencySampler:
        return self.sampler

    def begin_epoch(self, epoch: int) -> None:
        """A round. One that is resumed has its scores already."""
        start, due = time.perf_counter(), self.args.objective is None and self.tracker.updates < epoch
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
        self._share_batch_statistics()
        broadcast(list(self.teacher.model.buffers()))
        examples, args = self.train_dataset, self.args
        share = -(-examples.unlabelled // args.world_size)
        first = examples.labelled + share * args.process_index
        mine = Subset(examples, [min(index, len(examples) - 1) for index in range(first, first + share)])
        size = max(args.eval_batch_size, args.train_batch_size)
        # A loader draws a seed. From the global generator, that would set a resumed run apart.
        loader = DataLoader(mine, size, collate_fn=self.data_collator, generator=torch.Generator())
        self.model.eval()
        logits = [self.model(pixel_values=self._prepare_input(batch["pixel_values"])).logits for batch in loader]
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
            outputs = self.task.outputs(model, inputs)
            self._eval_meter.add(self.accelerator.gather_for_metrics(outputs["totals"]))
            loss = outputs["totals"]["label_loss"].mean()
            return (loss, {"logits": outputs["logits"]}) if return_outputs else loss
        logits, weak = model(pixel_values=inputs["pixel_values"]).logits.float(), inputs["teacher_pixel_values"]
        with torch.no_grad(), self.accelerator.autocast():
            guesses = self.teacher.model(pixel_values=weak).logits.float() if len(weak) else logits[:0]
        terms = losses(logits, guesses, inputs["labels"], inputs["partners"], inputs["weights"], self.args)
        loss = terms.total(self.args)
        self._require_finite("loss", loss.item())
        counts = {"items": logits.new_ones(1), "examples": logits.new_full((1,), len(logits))}
        self._meter.add(counts | {name: value[None] for name, value in zip(LOGGED, terms, strict=True)})
        return loss

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            teacher = {f"teacher.{name}": value for name, value in self.teacher.model.state_dict().items()}
            state = self.tracker.state_dict() | teacher | {"selected": self.sampler.selected, "groups": self._groups}
            copies = {name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()}
            save_file(copies, Path(output_dir, STATE), {"format_version": str(FORMAT_VERSION)})

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        with safe_open(Path(checkpoint, STATE), "pt") as file:
            if int(file.metadata()["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{checkpoint} was written by a newer scl-hf. Upgrade scl-hf.")
        state = load_file(Path(checkpoint, STATE))
        if len(state["consistency"]) != self.train_dataset.unlabelled:
            raise InputError(f"{checkpoint} was trained with another number of unlabelled images. Give the same data.")
        self.tracker.load_state_dict(state)
        self.teacher.model.load_state_dict({name: state[f"teacher.{name}"] for name in self.teacher.model.state_dict()})
        self._groups = state["groups"]

"""The trainer of any SCL model."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from peft import PeftConfig
from torch import Tensor, nn
from transformers import TrainingArguments

from scl_hf.core import fold
from scl_hf.errors import InputError
from scl_hf.training.base import TaskTrainer
from scl_hf.training.checkpoint_weights import ResumingTrainer
from scl_hf.training.collation import KeyedCollator
from scl_hf.training.config import settings_of
from scl_hf.training.learning_rates import set_learning_rate
from scl_hf.training.registry import default_task, get_task
from scl_hf.training.task import Task


class ConsistencyTrainer(TaskTrainer, ResumingTrainer):
    """Trains with the loss of the model's own `forward`, and fixes each example's noise. `SCLTrainer` extends it."""

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        args: TrainingArguments | None = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        peft_config: PeftConfig | None = None,
        task: Task | None = None,
        **kwargs: Any,
    ) -> None:
        name = getattr(model, "task", default_task())
        task = task or (get_task(name) if name else Task())
        data = data_collator, train_dataset, eval_dataset, processing_class
        super().__init__(model, args, *data, peft_config=peft_config, task=task, **kwargs)
        dispatched = self.args.accelerator_config.dispatch_batches  # then one rank collates, and cuts the batch up
        self.data_collator: Any = KeyedCollator(self.data_collator, None if dispatched else self.task.layout)
        deepspeed = self.accelerator.state.deepspeed_plugin.deepspeed_config if self.is_deepspeed_enabled else {}
        if "optimizer" in deepspeed and self.scl_model.new_modules():
            raise InputError(
                'An "optimizer" in the DeepSpeed config gives the head no learning rate of its own. '
                "Remove it, and set optim and learning_rate in the training arguments."
            )
        if self.args.torch_compile:
            self.scl_model.compile_regions(backend=self.args.torch_compile_backend, mode=self.args.torch_compile_mode)

    def method(self) -> tuple[str, str]:
        return ("scl", "supervised consistency learning") if self.settings()["objective"] == "scl" else super().method()

    def settings(self) -> dict[str, Any]:
        return settings_of(self.scl_model.config)

    @staticmethod
    def held_out_outputs(model: Any, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        outputs: Mapping[str, Any] = model(**batch, loss_only=True)
        return outputs

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Trainer's optimiser, with the head's weights in groups of their own."""
        given = self.optimizer is not None
        optimizer: torch.optim.Optimizer = super().create_optimizer(model)
        rate = self.args.head_learning_rate
        rate = self.scl_model.new_modules_learning_rate() if rate is None else rate
        if not given and rate is not None:
            head = nn.ModuleList(map(self.scl_model.get_submodule, self.scl_model.new_modules()))
            set_learning_rate(optimizer, head.parameters(), rate)
        return optimizer

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        inputs = {"loss_only": not return_outputs, **inputs}
        if "noise_keys" in inputs:
            inputs["noise_keys"] = fold(fold(inputs["noise_keys"], self.args.seed), self.state.global_step)
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training:
            self.meter.add(outputs["totals"])
        else:
            # One row an example, so that the repeats which fill the last batch of each rank are dropped.
            self.eval_meter.add(self.accelerator.gather_for_metrics(outputs["totals"]))
        return (loss, outputs) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        inputs = {**inputs, "loss_only": prediction_loss_only}
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)


def trainer_class(task: Task) -> Any:
    return task.trainer_class or ConsistencyTrainer

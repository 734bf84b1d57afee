"""`SCLTrainer`: the Hugging Face Trainer, for any SCL task."""

import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import fields
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import broadcast
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from scl_hf.core import fold
from scl_hf.errors import DivergenceError, InputError
from scl_hf.training.adapters import add_adapter, adopt_adapter
from scl_hf.training.allocator import reusing_memory
from scl_hf.training.arguments import SCLTrainingArguments
from scl_hf.training.collation import KeyedCollator
from scl_hf.training.meter import Meter, mean_losses
from scl_hf.training.registry import DEFAULT_TASK, get_task
from scl_hf.training.saving import SavingTrainer
from scl_hf.training.task import PlainTask, Task

logger = logging.getLogger(__name__)


class SCLTrainer(SavingTrainer):
    """Trains an SCL model on raw or prepared rows. Takes `Trainer`'s arguments, and:

    Args:
        model: an SCL model, a plain model to wrap, or the name of either or of an adapter.
        peft_config: train an adapter, and with it the model's head.
        task: needed only for a task of your own that has a collator or metrics.
    """

    args: SCLTrainingArguments
    model: Any
    optimizer: Any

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
        if kwargs.get("compute_loss_func") is not None:
            raise InputError("compute_loss_func takes the labels from the model, which needs them for its hints.")
        if kwargs.get("model_init") is not None:
            raise InputError("model_init is not supported, since the model is fitted to the data once. Pass a model.")
        name = getattr(model, "task", DEFAULT_TASK)
        self.task = task or (get_task(name) if name else PlainTask())
        self.args = args = _converted(args, self.task.arguments_class())
        self._meter, self._eval_meter = Meter(), Meter()
        self._step_start = self._seconds = self._run_seconds = self._run_units = 0.0

        set_seed(args.seed)  # an adapter starts from random weights
        model, self.processing_class, changed = self.task.adopt(
            model, processing_class, train_dataset, args, adapter=peft_config is not None
        )
        super().__init__(
            model=self._prepare_model(model, peft_config, changed),
            args=args,
            data_collator=KeyedCollator(data_collator or self.task.collator(self.processing_class)),
            train_dataset=self._prepare(train_dataset, "train"),
            eval_dataset=self._prepare(eval_dataset, "eval"),
            processing_class=self.processing_class,
            **kwargs,
        )
        deepspeed = self.accelerator.state.deepspeed_plugin.deepspeed_config if self.is_deepspeed_enabled else {}
        if "optimizer" in deepspeed and self.scl_model.new_modules():
            raise InputError(
                'An "optimizer" in the DeepSpeed config gives the head no learning rate of its own. '
                "Remove it, and set optim and learning_rate in the training arguments."
            )
        if args.torch_compile:
            self._compile(backend=args.torch_compile_backend, mode=args.torch_compile_mode)
        if self.is_world_process_zero():
            for notice in self.task.notices(self.scl_model):
                logger.warning(notice)

    def method(self) -> tuple[str, str]:
        return self.task.method(self.scl_model, self.args)

    def settings(self) -> dict[str, Any]:
        return self.task.settings(self.scl_model, self.args)

    def _compile(self, **options: Any) -> None:
        self.scl_model.compile_regions(**options)

    def _prepare_model(self, model: Any, peft_config: PeftConfig | None, changed: list[str]) -> nn.Module:
        self.task.configure(model, self.args)
        if isinstance(model, PeftModel):
            if peft_config is not None:
                raise InputError("The model is an adapter already. Leave out the PEFT settings to train it further.")
            model = adopt_adapter(model)
        elif peft_config is not None:
            model = add_adapter(model, peft_config, changed)
        if (dtype := self._trained_dtype()) is not None:
            for weight in model.parameters():
                if weight.requires_grad and weight.dtype != torch.float64 and not hasattr(weight, "ds_id"):
                    weight.data = weight.data.to(dtype)
        prepared: nn.Module = model
        return prepared

    def _trained_dtype(self) -> torch.dtype | None:
        if self.args.deepspeed_plugin is not None:  # it keeps float32 copies of its own, and uses no autocast
            return torch.bfloat16 if self.args.bf16 else None
        # Updates of 1e-5 vanish in half-precision weights.
        return None if "dtype" in (self.args.model_init_kwargs or {}) else torch.float32

    def _prepare(self, dataset: Any, split: str) -> Any:
        if isinstance(dataset, dict):
            return {name: self._prepare(part, split) for name, part in dataset.items()}
        if dataset is None or isinstance(dataset, str):
            return dataset
        with self.args.main_process_first():
            return self.task.prepare(dataset, self.processing_class, self.args, split)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Trainer's optimiser, with the head's weights in groups of their own."""
        given = self.optimizer is not None
        optimizer: torch.optim.Optimizer = super().create_optimizer(model)
        rate = self.args.head_learning_rate
        rate = self.scl_model.new_modules_learning_rate() if rate is None else rate
        if given or rate is None:
            return optimizer
        new = {id(p) for name in self.scl_model.new_modules() for p in self.scl_model.get_submodule(name).parameters()}
        for group in list(optimizer.param_groups):
            if moved := [weight for weight in group["params"] if id(weight) in new]:
                group["params"] = [weight for weight in group["params"] if id(weight) not in new]
                optimizer.add_param_group({**group, "params": moved, "lr": rate})
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        return optimizer

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> TrainOutput:
        self._meter, self._seconds, self._run_seconds, self._run_units = Meter(), 0.0, 0.0, 0.0
        with reusing_memory(self.args.device), self.task.while_training(self.scl_model):
            return super().train(resume_from_checkpoint, **kwargs)

    def begin_epoch(self, epoch: int) -> None:
        if hasattr(self.train_dataset, "set_epoch"):  # accelerate tells a data set the epoch only on a single rank
            self.train_dataset.set_epoch(epoch)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._step_start = time.perf_counter()
        return super().get_batch_samples(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        # The rate counts steps from fetching their data on, but not evaluation and saving.
        if self._step_start:
            self._seconds, self._step_start = self._seconds + time.perf_counter() - self._step_start, 0.0
        super()._maybe_log_save_evaluate(*args, **kwargs)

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
            self._require_finite("loss", loss.item())  # before the backward pass, in which DeepSpeed also steps
            self._meter.add(outputs["totals"])
        else:
            # One row an example, so that the repeats which fill the last batch of each rank are dropped.
            self._eval_meter.add(self.accelerator.gather_for_metrics(outputs["totals"]))
        return (loss, outputs) if return_outputs else loss

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Trainer's estimate, without counting the weights again at every step."""
        main_input = inputs.get(self.model.main_input_name)
        return 0 if main_input is None else int(6 * main_input.numel() * self._weight_count)

    @cached_property
    def _weight_count(self) -> int:
        return int(self.model.num_parameters(exclude_embeddings=True))

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm = super()._get_grad_norm(*args, **kwargs)
        if norm is not None and self.accelerator.mixed_precision != "fp16":  # its loss scaler expects overflows
            self._require_finite("gradient", float(norm))
        return norm

    def _require_finite(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            raise DivergenceError(
                f"The {name} is not finite ({value}) at step {self.state.global_step + 1}, so training has stopped. "
                "Lower learning_rate or head_learning_rate, or use bf16 in place of fp16."
            )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        rate = f"{self.task.unit}_per_second"
        if self._meter.sums and ("loss" in logs or "train_loss" in logs):
            sums = self._meter.across_ranks(self.accelerator)
            units = sums[self.task.unit].item()
            if "loss" in logs:
                logs |= mean_losses(sums) | self.task.metrics(sums) | {rate: units / self._seconds}
            self._run_units, self._run_seconds = self._run_units + units, self._run_seconds + self._seconds
            self._meter, self._seconds = Meter(), 0.0
        if "train_loss" in logs and self._run_seconds:
            logs[f"train_{rate}"] = self._run_units / self._run_seconds
        super().log(logs, start_time)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics: dict[str, float] = super().evaluate(self._prepare(eval_dataset, "eval"), *args, **kwargs)
        return metrics

    def scores(self, examples: Any) -> dict[str, float]:
        """The hint-free loss and the task's metrics, unlogged."""
        loader = self.get_test_dataloader(self._prepare(examples, "test"))
        metrics = self.evaluation_loop(loader, description="Scoring", prediction_loss_only=True).metrics
        return {name.removeprefix("eval_"): value for name, value in metrics.items() if not name.endswith("_time")}

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self._prepare(test_dataset, "test"), *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        inputs = {**inputs, "loss_only": prediction_loss_only}
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        """Report the loss per label over the whole set. Trainer's mean of batch means depends on the batching."""
        self._eval_meter = Meter()
        self._share_batch_statistics()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if sums := self._eval_meter.sums:
            metrics = {"loss": mean_losses(sums)["label_loss"], **self.task.metrics(sums)}
            output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def _share_batch_statistics(self) -> None:
        """Each rank's BatchNorm sees its own batches. The first rank's statistics are saved, so all use those."""
        norms = [module for module in self.model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
        broadcast([buffer for norm in norms for buffer in norm.buffers()])


def _converted(args: TrainingArguments | None, kind: type[SCLTrainingArguments]) -> SCLTrainingArguments:
    if args is None or isinstance(args, kind):
        return args or kind()
    # Also takes the keys that we share with a subclass, such as TRL's `max_length`, where they were set.
    stock = {field.name for field in fields(TrainingArguments)}
    given = {field.name for field in fields(args) if field.name in stock or getattr(args, field.name) != field.default}
    shared = given & {field.name for field in fields(kind) if field.init} - {"remove_unused_columns"}
    return kind(**{name: getattr(args, name) for name in shared})

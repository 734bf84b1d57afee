"""The Hugging Face Trainer with a task, whatever the method of training."""

import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import broadcast
from peft import PeftConfig
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from scl_hf.errors import DivergenceError, InputError
from scl_hf.training.allocator import reusing_memory
from scl_hf.training.arguments import BaseTrainingArguments
from scl_hf.training.dealing import Dealer, deal
from scl_hf.training.meter import Meter, mean_losses
from scl_hf.training.saving import SavingTrainer
from scl_hf.training.task import Task


class StepTimer(TrainerCallback):
    """The time of the steps from fetching their data on, without evaluation and saving."""

    started = seconds = 0.0

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds += time.perf_counter() - self.started


class TaskTrainer(SavingTrainer):
    """Has its task prepare the model and the data, and logs metrics that are summed over batches and ranks.

    A subclass is a method of training. It supplies `compute_loss`, which adds to the meters, and the first three
    methods below.
    """

    optimizer: Any

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        args: TrainingArguments | None,
        data_collator: Callable[[list[Any]], Any] | None,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        *,
        peft_config: PeftConfig | None,
        task: Task,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("compute_loss_func") is not None:
            raise InputError("compute_loss_func cannot replace this trainer's own loss. Leave it out.")
        if kwargs.get("model_init") is not None:
            raise InputError("model_init is not supported, since the model is fitted to the data once. Pass a model.")
        self.task, self.args = task, converted_arguments(args, task.arguments_class)
        self.meter, self.eval_meter, self._timer = Meter(), Meter(), StepTimer()
        self._run_seconds = self._run_units = 0.0
        self._step_losses: list[Tensor] = []
        self._dealer: Dealer | None = None

        set_seed(self.args.seed)  # an adapter starts from random weights
        self.model, self.processing_class = task.prepare_model(
            model, processing_class, train_dataset, self.args, peft_config
        )
        self.cast_trained_weights()
        super().__init__(
            model=self.model,
            args=self.args,
            data_collator=data_collator or task.collator(self.processing_class),
            train_dataset=self.prepare_dataset(train_dataset, "train"),
            eval_dataset=self.prepare_dataset(eval_dataset, "eval"),
            processing_class=self.processing_class,
            **kwargs,
        )
        self.add_callback(self._timer)

    def method(self) -> tuple[str, str]:
        """How the model is trained, for its card: as a tag, and in words."""
        return "supervised", "plain supervised learning"

    def settings(self) -> dict[str, Any]:
        """The method's settings that are in force."""
        return {}

    @staticmethod
    def held_out_outputs(model: Any, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        """The output of a model in evaluation mode, with `totals` that have one row an example."""
        raise NotImplementedError

    def cast_trained_weights(self) -> None:
        if self.args.deepspeed_plugin is not None:  # it keeps float32 copies of its own, and uses no autocast
            dtype = torch.bfloat16 if self.args.bf16 else None
        else:  # updates of 1e-5 vanish in half-precision weights
            dtype = None if self.args.keeps_dtype else torch.float32
        for weight in self.model.parameters() if dtype else ():
            if weight.requires_grad and weight.dtype != torch.float64 and not hasattr(weight, "ds_id"):
                weight.data = weight.data.to(dtype)

    def prepare_dataset(self, dataset: Any, split: str) -> Any:
        if isinstance(dataset, dict):
            return {name: self.prepare_dataset(part, split) for name, part in dataset.items()}
        if dataset is None or isinstance(dataset, str):
            return dataset
        with self.args.main_process_first():
            return self.task.prepare(dataset, self.scl_model, self.processing_class, self.args, split)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self.meter, self._timer.seconds, self._run_seconds, self._run_units = Meter(), 0.0, 0.0, 0.0
        self._step_losses.clear()
        with reusing_memory(self.args.device):
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if self.args.world_size > 1 and (balance := self.task.balancer(self.train_dataset)):
            self._dealer = deal(loader, self.args.gradient_accumulation_steps, balance)
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        # On several ranks, the loader that skips does not pass the epoch on, and would shuffle as in the first.
        dataloader.set_epoch(int(self.state.epoch))
        if self._dealer is not None:
            self._dealer.skipped = num_batches
        return super().get_resumed_dataloader(dataloader, num_batches)

    def begin_epoch(self, epoch: int) -> None:
        if hasattr(self.train_dataset, "set_epoch"):  # accelerate tells a data set the epoch only on a single rank
            self.train_dataset.set_epoch(epoch)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._timer.started = time.perf_counter()
        return super().get_batch_samples(*args, **kwargs)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Trainer's estimate, without counting the weights again at every step."""
        main_input = inputs.get(self.model.main_input_name)
        return 0 if main_input is None else int(6 * main_input.numel() * self._num_weights)

    @cached_property
    def _num_weights(self) -> int:
        return int(self.model.num_parameters(exclude_embeddings=True))

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self._step_losses.append(super().training_step(*args, **kwargs))
        return self._step_losses[-1]

    def check_gradient_norm(self, norm: Tensor | float | None) -> None:
        """The one time that a step waits for the device. It reads the losses too, and nothing is saved before it."""
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        values, self._step_losses = self._step_losses, []
        if isinstance(norm, Tensor):
            *losses, norm = torch.stack([*values, norm.to(values[0].device).squeeze()]).tolist()
        else:
            losses = torch.stack(values).tolist()
        self._require_finite("loss", sum(losses))
        if norm is not None and self.accelerator.mixed_precision != "fp16":  # its loss scaler expects overflows
            self._require_finite("gradient", float(norm))

    def _require_finite(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            raise DivergenceError(
                f"The {name} is not finite ({value}) at step {self.state.global_step + 1}, so training has stopped. "
                "Lower learning_rate or head_learning_rate, or use bf16 in place of fp16."
            )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        rate = f"{self.task.unit}_per_second"
        if self.meter.sums and ("loss" in logs or "train_loss" in logs):
            sums = self.meter.across_ranks(self.accelerator)
            units, seconds = sums[self.task.unit].item(), self._timer.seconds
            if "loss" in logs:
                logs |= mean_losses(sums) | self.task.metrics(sums) | {rate: units / seconds}
            self._run_units, self._run_seconds = self._run_units + units, self._run_seconds + seconds
            self.meter, self._timer.seconds = Meter(), 0.0
        if "train_loss" in logs and self._run_seconds:
            logs[f"train_{rate}"] = self._run_units / self._run_seconds
        super().log(logs, start_time)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics: dict[str, float] = super().evaluate(self.prepare_dataset(eval_dataset, "eval"), *args, **kwargs)
        return metrics

    def scores(self, examples: Any) -> dict[str, float]:
        """The loss and the task's metrics, unlogged. The totals behind them stay in `eval_meter`."""
        loader = self.get_test_dataloader(self.prepare_dataset(examples, "test"))
        metrics = self.evaluation_loop(loader, description="Scoring", prediction_loss_only=True).metrics
        return {name.removeprefix("eval_"): value for name, value in metrics.items() if not name.endswith("_time")}

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self.prepare_dataset(test_dataset, "test"), *args, **kwargs)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        """Report the loss per label over the whole set. Trainer's mean of batch means depends on the batching."""
        self.eval_meter = Meter()
        self.share_batch_statistics()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if sums := self.eval_meter.sums:
            metrics = {"loss": mean_losses(sums)["label_loss"], **self.task.metrics(sums)}
            output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output

    def share_batch_statistics(self) -> None:
        """Each rank's BatchNorm sees its own batches. The first rank's statistics are saved, so all use those."""
        norms = [module for module in self.model.modules() if getattr(module, "track_running_stats", False)]
        broadcast([buffer for norm in norms for buffer in norm.buffers()])


def converted_arguments(args: TrainingArguments | None, kind: type[BaseTrainingArguments]) -> Any:
    if args is None or isinstance(args, kind):
        return args or kind()
    # Also takes the keys that we share with another subclass, such as TRL's `max_length`, where they were set.
    stock = {field.name for field in fields(TrainingArguments)}
    given = {field.name for field in fields(args) if field.name in stock or getattr(args, field.name) != field.default}
    shared = given & {field.name for field in fields(kind) if field.init} - {"remove_unused_columns"}
    return kind(**{name: getattr(args, name) for name in shared})

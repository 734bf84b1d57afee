"""`SCLTrainer`: the trainer of SCL models, with the arguments that TRL's `SFTTrainer` adds for language models."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from scl_hf.data import as_rows
from scl_hf.data.columns import fold_name
from scl_hf.errors import InputError
from scl_hf.lm.adapters import CausalLMAdapter
from scl_hf.lm.arguments import SCLTrainingArguments
from scl_hf.lm.data import Collator
from scl_hf.lm.data.flags import FLAG_COLUMNS
from scl_hf.lm.fast.ordering import GroupedSteps, order_for_sharing
from scl_hf.lm.fast.packing import PackedBatch
from scl_hf.lm.model import SCLForCausalLM
from scl_hf.training.base import converted_arguments
from scl_hf.training.trainer import ConsistencyTrainer

_ONE_EXAMPLE = "It gets one example at a time, and must return its text or a list of chat messages."
_MARKS = FLAG_COLUMNS.keys() - {"chosen", "rejected"}  # those two may hold answers
_TRAINER_KEYWORDS = {*inspect.signature(Trainer).parameters, *inspect.signature(ConsistencyTrainer).parameters}


class SCLTrainer(ConsistencyTrainer):
    """Trains any SCL model on raw or prepared examples. Takes `Trainer`'s arguments, and:

    Args:
        model: an SCL model, a language model to wrap, or the name of either or of an adapter.
        peft_config: train an adapter, and with it the model's head.
        quantization_config: load the model that is given by name with this quantisation.
        formatting_func: turns each raw example into the text to train on, or into a list of chat messages.
        task: needed only for a task of your own that has a collator or metrics.
    """

    formatting_func: Callable[[Any], Any] | None = None
    _steps: GroupedSteps | None = None

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        args: TrainingArguments | None = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        quantization_config: Any = None,
        formatting_func: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        # Older releases of SFTTrainer took these here: tokenizer, and keys such as max_seq_length and packing.
        processing_class = kwargs.pop("tokenizer", processing_class)
        keys = {name: kwargs.pop(name) for name in kwargs.keys() - _TRAINER_KEYWORDS}
        if keys or quantization_config is not None:
            args = _with_keys(args, keys, model, quantization_config)
        column = getattr(args, "dataset_text_field", None) or "text"
        train, held_out = (_formatted(dataset, formatting_func, column) for dataset in (train_dataset, eval_dataset))
        super().__init__(model, args, data_collator, train, held_out, processing_class, **kwargs)
        self.formatting_func = formatting_func
        if self.is_fsdp_enabled and isinstance(self.model, CausalLMAdapter):
            self.model.prepare_for_fsdp(self.accelerator.state.fsdp_plugin)
        self.neftune_noise_alpha = None  # the model adds it: Trainer's hook would scale it by the whole batch's length
        if isinstance(self.task.collator(self.processing_class), Collator) and data_collator and self.train_dataset:
            _check_stock_collator(data_collator, list(islice(self.train_dataset, 8)))

    def prepare_dataset(self, dataset: Any, split: str) -> Any:
        column = getattr(self.args, "dataset_text_field", None) or "text"
        return super().prepare_dataset(_formatted(dataset, self.formatting_func, column), split)

    def get_train_dataloader(self) -> Any:
        loader, model = super().get_train_dataloader(), self.scl_model
        if isinstance(model, SCLForCausalLM):
            accumulation = self.args.gradient_accumulation_steps if self.args.world_size == 1 else 1
            # A run of format 1 goes on in the order in which it began.
            self._steps = order_for_sharing(loader, self.train_dataset, accumulation, model.config.format_version > 1)
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._steps is not None:
            self._steps.skipped = num_batches
        return super().get_resumed_dataloader(dataloader, num_batches)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if alpha := self.args.neftune_noise_alpha:
            inputs = {**inputs, "neftune_noise_alpha": alpha}
        return super().compute_loss(model, inputs, *args, **kwargs)


def _with_keys(args: Any, keys: dict[str, Any], model: Any, quantization_config: Any) -> SCLTrainingArguments:
    args = converted_arguments(args, SCLTrainingArguments)
    if quantization_config is not None:
        if isinstance(model, nn.Module):
            raise InputError("quantization_config cannot apply to a model that is already loaded. Pass its name.")
        loading = keys.get("model_init_kwargs", args.model_init_kwargs) or {}
        keys["model_init_kwargs"] = args.placement() | loading | {"quantization_config": quantization_config}
    return SCLTrainingArguments(
        **{field.name: getattr(args, field.name) for field in fields(args) if field.init} | keys
    )


@dataclass
class _FormattedStream:
    """Unlike a generator, it can be read once an epoch."""

    dataset: Iterable[Any]
    function: Callable[[Any], Any]
    column: str

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        for row in as_rows(self.dataset):
            try:
                result = self.function(row.values)
            except (IndexError, KeyError) as error:
                raise InputError(f"{row.place}: formatting_func failed with {error!r}. {_ONE_EXAMPLE}") from error
            is_chat = isinstance(result, list) and all(isinstance(turn, Mapping) for turn in result)
            if not (is_chat or isinstance(result, str)):
                raise InputError(f"{row.place}: formatting_func gave a {type(result).__name__}. {_ONE_EXAMPLE}")
            # The result replaces the example's content, but not the marks that say whether to learn it.
            kept = _MARKS | ({"tools", "chat_template_kwargs"} if is_chat else set())
            others = {name: value for name, value in row.values.items() if fold_name(name) in kept}
            yield others | {"messages" if is_chat else self.column: result}


def _formatted(dataset: Any, function: Callable[[Any], Any] | None, column: str) -> Any:
    if function is None or dataset is None or isinstance(dataset, str):
        return dataset
    if isinstance(dataset, dict):
        return {name: _formatted(part, function, column) for name, part in dataset.items()}
    if any("input_ids" in row.values for row in as_rows(dataset).head(1)):
        return dataset
    stream = _FormattedStream(dataset, function, column)
    return list(stream) if isinstance(dataset, Sized) else stream


def _check_stock_collator(collate: Any, examples: list[Any]) -> None:
    """One of the caller's own may change the labels on purpose. A library's does so by surprise."""
    if collate.__module__.partition(".")[0] not in ("transformers", "trl"):
        return
    name, advice = getattr(collate, "__name__", type(collate).__name__), "Leave out data_collator"
    try:
        learned = _learned_tokens(collate(examples))
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot batch examples that have labels and differ in length. {advice}.") from error
    if learned != _learned_tokens(Collator(0)(examples)):
        raise InputError(
            f"{name} would replace the labels, which say what is learned and where an answer ends. {advice}; "
            "to learn prompts too, set assistant_only_loss or completion_only_loss to False."
        )


def _learned_tokens(batch: Mapping[str, Any]) -> tuple[list[int], list[int]]:
    """The length of each document, and the labels that count."""
    labels = batch["labels"]
    layout = PackedBatch.of(batch.get("attention_mask", torch.ones_like(labels)), batch.get("position_ids"), labels)
    return layout.lengths, labels.flatten()[layout.label_index].tolist()

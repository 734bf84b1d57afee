"""`DrafterTrainer`: a drafter for any language model or adapter, from examples or from prompts alone."""

import os
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from scl_hf.data.options import option
from scl_hf.drafter.obstacles import obstacle_in_model
from scl_hf.drafter.teacher import Example, Teacher
from scl_hf.drafter.training import BlockTask, BlockTrainer, BlockTrainingArguments
from scl_hf.errors import InputError
from scl_hf.lm.backbone import stop_tokens
from scl_hf.lm.batch_generation import context_length
from scl_hf.lm.config import SCLConfig
from scl_hf.lm.data import TextOptions
from scl_hf.lm.drafting.examples import Source, own_answers, read_sources
from scl_hf.lm.inference import load_tokenizer
from scl_hf.lm.loading import wrap
from scl_hf.lm.model import SCLForCausalLM


@dataclass
class DrafterTrainingArguments(TextOptions, BlockTrainingArguments):
    """`TrainingArguments` with the defaults that suit a drafter, and the choice of what it learns from."""

    answers: Literal["both", "own", "data"] = option(
        "both", "Learn from the model's own answers, the data's, or both. A prompt alone gets the model's own."
    )
    max_new_tokens: int | None = option(
        None, "The longest own answer. Unset: the length of nine in ten of the data's answers, or 256 without any."
    )
    max_examples: int = option(20_000, "The most examples to learn from.")
    max_eval_prompts: int = option(64, "The most held-out prompts on which tokens a pass are counted.")
    model_init_kwargs: dict[str, Any] | None = option(None, "For `from_pretrained`, when the model is a name.")

    def __post_init__(self) -> None:
        if self.answers not in ("both", "own", "data"):
            raise InputError(f"answers must be both, own or data, not {self.answers!r}.")
        for name in ("max_new_tokens", "max_examples", "max_eval_prompts"):
            if (value := getattr(self, name)) is not None and value < 2:
                raise InputError(f"{name} must be 2 or more, not {value}.")
        super().__post_init__()


def split_sources(train: Any, held_out: Any, tokenizer: Any, args: Any) -> tuple[list[Source], list[Source]]:
    """Without held-out data, a tenth of the prompts is kept from the drafter, so that it can be scored."""
    sources = read_sources(train, tokenizer, args, "train", args.max_examples)
    if held_out is not None:
        return sources, read_sources(held_out, tokenizer, args, "eval", args.max_eval_prompts)
    if len(sources) < 2:
        raise InputError("A drafter needs at least two examples: one to learn from, and one to be scored on.")
    count = min(args.max_eval_prompts, max(1, len(sources) // 10))
    return sources[count:], sources[:count]


def training_examples(model: Any, sources: list[Source], args: DrafterTrainingArguments) -> list[Example]:
    asked = [source for source in sources if args.answers != "data" or not source.sequences]
    given = [sequence for source in sources for sequence in source.sequences if args.answers != "own"]
    fitting = [sequence for sequence in given if len(sequence["labels"]) <= context_length(model)]
    return fitting + own_answers(model, asked, _answer_limit(sources, args), args)


def _answer_limit(sources: list[Source], args: DrafterTrainingArguments) -> int:
    lengths = [source.answer_length for source in sources if source.answer_length]
    return args.max_new_tokens or (max(16, int(np.quantile(lengths, 0.9))) if lengths else 256)


class DrafterTrainer(BlockTrainer):
    """Trains a new drafter, and leaves the model as it is. Takes `Trainer`'s arguments.

    Args:
        model: a language model or an adapter, loaded or by name.
        train_dataset: examples in any format that a fine-tune takes, or prompts alone.
    """

    def __init__(
        self,
        model: Any,
        args: DrafterTrainingArguments,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        peft_config: None = None,
        task: BlockTask | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(args, DrafterTrainingArguments) or train_dataset is None:
            raise InputError("DrafterTrainer needs DrafterTrainingArguments and a train_dataset.")
        if data_collator is not None or peft_config is not None:
            raise InputError("A drafter is trained whole, with its own collator. Remove use_peft and data_collator.")
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else model.name_or_path
        self.language_model = model = _opened(model, args)
        if reason := obstacle_in_model(model.backbone):
            raise InputError(f"This model cannot use a drafter: {reason}.")
        tokenizer = processing_class or load_tokenizer(name)
        sources, self.eval_sources = split_sources(train_dataset, eval_dataset, tokenizer, args)

        self.max_new_tokens, examples = _answer_limit(sources, args), training_examples(model, sources, args)
        answers = own_answers(model, self.eval_sources, self.max_new_tokens, args)
        if not examples or not answers:
            raise InputError(f"No example fits the model's context of {context_length(model)} tokens.")
        # A small model's endless loops would flatter any drafter.
        stops = stop_tokens(model.generation_config)
        self.ended_answers: list[Example] = [answer for answer in answers if answer["input_ids"][-1] in stops]
        self.num_answers = len(answers)
        super().__init__(Teacher(model.backbone), args, examples, self.ended_answers or answers, task=task, **kwargs)
        self.model.config.name_or_path = name  # the card's base model


def _opened(model: Any, args: DrafterTrainingArguments) -> SCLForCausalLM:
    """The model without PEFT's wrapper, whose layers are in it."""
    if isinstance(model, str | os.PathLike):
        defaults = {"dtype": torch.bfloat16 if args.bf16 else torch.float32, "device_map": {"": args.device}}
        model = SCLForCausalLM.from_pretrained(model, **defaults | (args.model_init_kwargs or {}), drafter=False)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    opened: SCLForCausalLM = model if isinstance(model.config, SCLConfig) else wrap(SCLForCausalLM, model)
    return opened.eval()

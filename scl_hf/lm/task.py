"""The language-model task."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import find_adapter_config_file

from scl_hf.data import digest, load_splits
from scl_hf.errors import InputError
from scl_hf.lm.adapters import CausalLMAdapter, add_adapter, adopt_adapter
from scl_hf.lm.arguments import SCLTrainingArguments
from scl_hf.lm.backbone import is_quantized, stop_tokens
from scl_hf.lm.chat import answer
from scl_hf.lm.config import SCLConfig
from scl_hf.lm.data import Collator, choose_format, preview, tokenize, wanted_columns
from scl_hf.lm.drafting.stage import stage_keys, train_drafter
from scl_hf.lm.evaluation.predictor import AnswerPredictor
from scl_hf.lm.evaluation.scorer import LanguageModelScorer
from scl_hf.lm.fast.balancing import balancer
from scl_hf.lm.fast.packing import layout
from scl_hf.lm.loading import HUB_ARGUMENTS, auto_class, checksum
from scl_hf.lm.model import SCLForCausalLM
from scl_hf.lm.options import CausalLMOptions
from scl_hf.lm.taught_tokens import teach_tokens
from scl_hf.lm.trainer import SCLTrainer
from scl_hf.lm.trl_keys import translate_recipe
from scl_hf.training.adapters import refuse_second_adapter
from scl_hf.training.checkpoints import locate
from scl_hf.training.config import settings_of
from scl_hf.training.dealing import Balance
from scl_hf.training.keys import Given
from scl_hf.training.task import Setup, Task

USAGE = """\
from {package} import {loader}
from transformers import AutoTokenizer

name = {name!r}
tokenizer = AutoTokenizer.from_pretrained(name)
model = {loader}.from_pretrained(name)
messages = [{{"role": "user", "content": "Name a primary colour."}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=64)[0], skip_special_tokens=True))"""


class CausalLMTask(Task):
    options = CausalLMOptions
    arguments_class = SCLTrainingArguments
    trainer_class = SCLTrainer
    scorer = LanguageModelScorer(lambda options, args: _open(options, args)[2])
    predictor = AnswerPredictor()
    unit = "tokens"

    def translate_keys(self, given: Given) -> tuple[Given, list[str]]:
        return translate_recipe(given)

    def build(self, options: CausalLMOptions, args: SCLTrainingArguments) -> Setup:
        drafter_keys = stage_keys(options, args) if options.train_drafter else None
        tokenizer, train, held_out = _open(options, args)

        def after_training(trainer: Any) -> Iterator[str]:
            yield from _sample_generations(options.sample_prompts, trainer)
            yield from train_drafter(drafter_keys, trainer) if drafter_keys else ()

        def load_model() -> str:
            args.model_init_kwargs = options.loading_arguments(args) | _loading_arguments(args)
            return options.model_name_or_path

        return Setup(
            load_model=load_model,
            train_dataset=self.prepare(train, None, tokenizer, args, "train"),
            eval_dataset=None if held_out is None else self.prepare(held_out, None, tokenizer, args, "eval"),
            processing_class=tokenizer,
            fingerprint=digest,
            after_training=after_training,
        )

    def preview(self, options: CausalLMOptions, args: SCLTrainingArguments) -> str:
        tokenizer, train, held_out = _open(options, args)
        return preview(train, held_out, tokenizer, args, color=os.isatty(1) and "NO_COLOR" not in os.environ)

    def prepare_model(self, model: Any, processor: Any, train: Any, args: Any, peft_config: Any) -> tuple[Any, Any]:
        model, processor = _wrap(model, processor, args, adapter=peft_config is not None)
        refuse_second_adapter(model, peft_config)
        model.drafter = None  # it is for the weights as they were
        _check_trainable(model, peft_config is not None)
        if args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = False
        if processor is not None:  # tokenised examples need none
            _fit_to_tokenizer(model, processor, train, args)
        model.config.update(settings_of(args))
        if args.router_aux_loss_coef is not None:
            model.config.set_router_weight(args.router_aux_loss_coef)
        model.set_objective(model.config.objective)
        if isinstance(model, PeftModel):
            model = adopt_adapter(model)
        elif peft_config is not None:
            model = add_adapter(model, peft_config)
        if isinstance(model, CausalLMAdapter):
            examples = None if train is None else partial(tokenize, train, processor, args, log=False)
            teach_tokens(model, processor, examples, **_hub_arguments(args))
        return model, processor

    def prepare(self, dataset: Any, model: Any, processor: Any, args: SCLTrainingArguments, split: str) -> Any:
        if processor is not None:
            return tokenize(dataset, processor, args, name=split, pack=args.packing and split == "train")
        if not {"input_ids", "labels"} <= next(iter(dataset)).keys():
            raise InputError("Raw examples need a tokenizer. Pass processing_class, or give input_ids and labels.")
        return dataset

    def collator(self, processor: Any) -> Collator:
        return Collator(getattr(processor, "pad_token_id", None) or 0)

    def layout(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        return layout(batch)

    def balancer(self, dataset: Any) -> Balance | None:
        return balancer(dataset)

    def metrics(self, totals: Mapping[str, Tensor]) -> dict[str, float]:
        count = totals["num_unhinted_tokens"].item()
        return {"mean_token_accuracy": totals["correct"].item() / count} if count else {}

    def card(self, model: Any, repo_id: str) -> tuple[dict[str, Any], str]:
        package, loader = "transformers", auto_class(model.backbone.config, repo_id).__name__
        has_tokens = hasattr(model.get_input_embeddings(), "token_adapter") or model.origin.keeps_embeddings
        if model.config.format_version == 1 or has_tokens:  # the base's embeddings may have to grow
            package, loader = "scl_hf", "SCLForCausalLM"
        return {"pipeline_tag": "text-generation"}, USAGE.format(name=repo_id, package=package, loader=loader)


def _wrap(model: Any, tokenizer: Any, args: SCLTrainingArguments, *, adapter: bool) -> tuple[Any, Any]:
    """An `SCLForCausalLM`, or an adapter around one, and its tokenizer if it has one."""
    if isinstance(model, str | os.PathLike):
        arguments, hub = _loading_arguments(args), _hub_arguments(args)
        if tokenizer is None:
            tokenizer = AutoTokenizer.from_pretrained(locate(model), trust_remote_code=False, **hub)
        frozen = adapter or find_adapter_config_file(locate(model), **hub)
        if args.bf16 and (frozen or args.deepspeed_plugin is not None):
            # Frozen weights gain nothing from float32, and DeepSpeed would cast the rest anyway.
            arguments = {"dtype": torch.bfloat16} | arguments
        model = SCLForCausalLM.from_backbone(model, **arguments)
    elif not isinstance(getattr(model, "config", None), SCLConfig):
        model = SCLForCausalLM.from_backbone(model)
    if tokenizer is None and model.name_or_path:
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    return model, tokenizer


def _fit_to_tokenizer(model: Any, tokenizer: Any, train: Any, args: SCLTrainingArguments) -> None:
    """Give the model the data's stop tokens and room for new tokens."""
    stops = choose_format(tokenizer, train, args) if train is not None else []
    generation = model.generation_config
    generation.eos_token_id = list(dict.fromkeys([*stops, *stop_tokens(generation)])) or None
    generation.pad_token_id = tokenizer.pad_token_id
    generation.use_cache = model.config.get_text_config().use_cache = True
    if len(tokenizer) <= model.config.vocab_size:
        return
    if isinstance(model, PeftModel):
        raise InputError(
            "The tokenizer has more tokens than the model under this adapter. Call resize_token_embeddings "
            "before adding the adapter, or merge it with `scl export` and start a new one."
        )
    model.resize_token_embeddings(len(tokenizer))


def _open(options: CausalLMOptions, args: SCLTrainingArguments) -> tuple[PreTrainedTokenizerBase, Any, Any]:
    """The tokenizer, fitted to the data's format, and the raw examples to train and to evaluate on."""
    name, hub = locate(options.model_name_or_path), options.hub_arguments()
    if not find_adapter_config_file(name, revision=options.model_revision):
        config = AutoConfig.from_pretrained(name, **hub)
        auto_class(config.text_config if isinstance(config, SCLConfig) else config, name)  # before the data is read
    tokenizer = AutoTokenizer.from_pretrained(name, **hub)
    train, held_out = load_splits(
        options, args.seed_for_data, wanted_columns(args), selecting=args.load_best_model_at_end
    )
    choose_format(tokenizer, train, args)
    return tokenizer, train, held_out


def _sample_generations(prompts: list[str], trainer: Any) -> Iterator[str]:
    model, tokenizer = trainer.model.eval(), trainer.processing_class
    for prompt in prompts:
        reply = answer(model, tokenizer, [{"role": "user", "content": prompt}], max_new_tokens=64, do_sample=False)
        yield f"> {prompt}\n{reply['content'].strip()}"


def _check_trainable(model: Any, adapter: bool) -> None:
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise InputError("A model spread by device_map cannot be trained. Use accelerate launch with ZeRO-3 or FSDP2.")
    if (getattr(model.backbone, "tp_size", None) or 1) > 1:
        raise InputError("Tensor parallelism is not supported. Load the model without it, and use ZeRO-3 or FSDP2.")
    if isinstance(model, PeftModel):
        return
    if is_quantized(model) and not adapter:
        raise InputError("A quantised model can be trained only through an adapter. Set use_peft: true.")
    if adapter and len({model.config.backbone_checksum, checksum(model)} - {None}) > 1:
        raise InputError(
            "The model's weights have changed since it was loaded, so an adapter could not find them again. "
            "Save the model, and pass its folder."
        )


def _hub_arguments(args: SCLTrainingArguments) -> dict[str, Any]:
    return {key: value for key, value in _loading_arguments(args).items() if key in HUB_ARGUMENTS}


def _loading_arguments(args: SCLTrainingArguments) -> dict[str, Any]:
    return dict(args.model_init_kwargs) if isinstance(args.model_init_kwargs, dict) else {}

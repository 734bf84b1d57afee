"""The task of the recipe `drafter`."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from scl_hf.data import load_splits
from scl_hf.data.hashing import hash_values
from scl_hf.drafter import FOLDER, Drafter
from scl_hf.drafter.replay import DRAFT_TOKENS, answer_length, answer_start
from scl_hf.drafter.training import BlockTask
from scl_hf.errors import InputError
from scl_hf.lm.data import wanted_columns
from scl_hf.lm.drafting.trainer import DrafterTrainer, DrafterTrainingArguments, split_sources
from scl_hf.lm.inference import load_tokenizer
from scl_hf.lm.options import LoadingOptions
from scl_hf.training.keys import Given
from scl_hf.training.task import Setup

TIMED_TOKENS = 120
USAGE = """\
from scl_hf import Drafter, SCLForCausalLM

model = SCLForCausalLM.from_pretrained(MODEL)  # the one that this drafter was trained for
model.drafter = Drafter.from_pretrained({name!r})"""


class DrafterTask(BlockTask):
    options = LoadingOptions
    arguments_class = DrafterTrainingArguments
    trainer_class = DrafterTrainer

    def translate_keys(self, given: Given) -> tuple[Given, list[str]]:
        """Unless `output_dir` is chosen, the drafter of a local model goes where that model looks for it."""
        model, (output, place) = str(given.get("model_name_or_path", ("",))[0]), given["output_dir"]
        if model and Path(model).expanduser().is_dir() and output == f"runs/{Path(place).stem}":
            given = given | {"output_dir": (str(Path(model, FOLDER)), place)}
        return given, []

    def build(self, options: LoadingOptions, args: DrafterTrainingArguments) -> Setup:
        name = options.model_name_or_path
        if Path(name).expanduser().resolve() == Path(str(args.output_dir)).resolve():
            raise InputError(f"A drafter would replace the model in {name}. Use --output_dir {Path(name, FOLDER)}.")
        tokenizer = load_tokenizer(name, **options.hub_arguments())
        wanted = [*wanted_columns(args), ("prompt",), ("instruction",)]
        train, held_out = split_sources(*load_splits(options, args.seed_for_data, wanted), tokenizer, args)

        def load_model() -> str:
            args.model_init_kwargs = options.loading_arguments(args) | (args.model_init_kwargs or {})
            return name

        return Setup(
            load_model=load_model,
            train_dataset=train,
            eval_dataset=held_out,
            processing_class=tokenizer,
            fingerprint=hash_values,
            after_training=_report,
        )

    def preview(self, options: LoadingOptions, args: DrafterTrainingArguments) -> str:
        setup = self.build(options, args)
        answered = sum(bool(source.sequences) for source in setup.train_dataset)
        prompt = setup.processing_class.decode(setup.train_dataset[0].prompt)
        return f"{len(setup.train_dataset)} prompts, {answered} of them with answers. The first: {prompt!r}"

    def open_model(self, name: str) -> tuple[Any, Any]:
        raise InputError(f"{name} is a drafter, which gives no output of its own. Give its model's folder.")

    def card(self, model: Drafter, repo_id: str) -> tuple[dict[str, Any], str]:
        return {"pipeline_tag": "text-generation"}, USAGE.format(name=repo_id)


def _report(trainer: DrafterTrainer) -> Iterator[str]:
    if not trainer.is_world_process_zero():
        return
    scores = next(entry for entry in reversed(trainer.state.log_history) if "eval_tokens_per_pass" in entry)
    ended, count = len(trainer.ended_answers), trainer.num_answers
    counted = (
        f"the {ended} of {count} held-out answers that end"
        if ended
        else f"{count} held-out answers, none of which ends"
    )
    plain, drafted = _speeds(trainer)
    trainer.save_metrics("speed", {"tokens_per_second": drafted, "plain_tokens_per_second": plain}, combined=False)
    yield (
        f"Tokens a pass, with {DRAFT_TOKENS} drafts, over {counted} within {trainer.max_new_tokens} tokens: "
        f"{scores['eval_tokens_per_pass']:.2f} with the drafter, {scores['eval_lookup_tokens_per_pass']:.2f} with "
        f"prompt lookup.\nTokens a second, in a short trial: {drafted:.1f} with the drafter, {plain:.1f} without."
        + (" Where drafts lose time, `generate` goes on without them by itself." if drafted < plain else "")
    )


def _speeds(trainer: DrafterTrainer) -> tuple[float, float]:
    model, tokens, seconds = trainer.language_model, [0, 0], [0.0, 0.0]
    for number, answer in enumerate(trainer.eval_dataset):
        prompt = torch.tensor([answer["input_ids"][: answer_start(answer)]], device=model.device)
        settings: dict[str, Any] = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "denoising_steps": 1}
        settings["max_new_tokens"] = min(answer_length(answer), TIMED_TOKENS)
        if not number:  # the first call finds out what a pass costs
            model.generate(prompt, **settings, drafter=trainer.model)
        for side, drafter in enumerate((False, trainer.model)):
            start = time.perf_counter()
            tokens[side] += model.generate(prompt, **settings, drafter=drafter).shape[1] - prompt.shape[1]
            seconds[side] += time.perf_counter() - start
        if tokens[0] >= TIMED_TOKENS:
            break
    return tokens[0] / seconds[0], tokens[1] / seconds[1]

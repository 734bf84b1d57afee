"""A model's answers to a user's examples: the prompt format, the generated answers and the references' likelihood."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from scl_hf.data import Row
from scl_hf.data.cache import code_version
from scl_hf.data.hashing import hash_values
from scl_hf.data.splits import load_one_split
from scl_hf.errors import InputError
from scl_hf.lm.backbone import stop_tokens
from scl_hf.lm.batch_generation import context_length, generate_all
from scl_hf.lm.batching import similar_lengths
from scl_hf.lm.data import Collator, Prompt, PromptEncoder, TextOptions, templates, wanted_columns
from scl_hf.lm.data.encoding import added_bos
from scl_hf.lm.data.examples import IGNORE, Chat, Message
from scl_hf.lm.data.recognition import located
from scl_hf.lm.data.template_info import MARK, QUESTION, REPLY, THOUGHT
from scl_hf.lm.evaluation.answer_cache import AnswerCache
from scl_hf.lm.evaluation.identity import model_hash
from scl_hf.lm.evaluation.options import COLUMN_KEYS, AnswerOptions
from scl_hf.lm.inference import denoising_steps
from scl_hf.training.keys import parse_options
from scl_hf.training.trained import stored_keys

NLL_BATCH, NLL_PADDING = 8, 64  # sequences, and tokens of padding
TEXT_WINDOW = 2048  # tokens; a longer plain text is scored in pieces
STOP_WINDOW = 24  # the last tokens, which are searched for the start of another turn


class Reply(NamedTuple):
    message: Message
    stopped: bool


def read_examples(
    name: str, model: str, options: AnswerOptions, config: str | None = None, split: str | None = None
) -> tuple[list[Row], TextOptions]:
    """The examples, and how to read them: by the column names in `options`, or by those that `model` trained on."""
    columns = {key: getattr(options, key) for key in COLUMN_KEYS}
    if not any(columns.values()):
        trained = parse_options(AnswerOptions, {k: v for k, v in stored_keys(model).items() if k in COLUMN_KEYS})
        columns = {key: getattr(trained, key) for key in COLUMN_KEYS}
    text = TextOptions(**columns, chat_template_kwargs=options.chat_template_kwargs)
    wanted = wanted_columns(text)
    wanted += [names[:1] for names in wanted if len(names) > 1]  # prompts alone
    return list(load_one_split(name, config, split, wanted)), text


class Answerer:
    """A model with no chat template takes `template`, if that is given, or else the one that training would choose."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        options: AnswerOptions,
        examples: Sequence[Row],
        text: TextOptions,
        template: tuple[str, Any] | None = None,  # its owner's name, and the template
    ) -> None:
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.steps = denoising_steps(model, options.denoising_steps)
        self.prompt_format, self.turn_starts = "in its own chat template", list[str]()
        if not tokenizer.chat_template:
            self._adopt_template(template, examples, text)
        self.encoder = PromptEncoder(tokenizer, text)
        ends = self.encoder.renderer.info.stop_tokens if self.encoder.renderer else [tokenizer.eos_token]
        stops = [*stop_tokens(model.generation_config), *tokenizer.convert_tokens_to_ids([t for t in ends if t])]
        model.generation_config.eos_token_id = self.stops = sorted(set(stops))
        self.prompts = [self.encoder.read(row) for row in examples]  # for each example, one a turn

    def _adopt_template(self, template: tuple[str, Any] | None, examples: Sequence[Row], text: TextOptions) -> None:
        tokenizer = self.tokenizer
        if template and template[1] and not templates.is_plain(template[1]):
            self.prompt_format, tokenizer.chat_template = f"in the chat template of {template[0]}", template[1]
        elif not template and _has_chats(PromptEncoder(tokenizer, text), examples):
            self.prompt_format = "in the template `instruction`"
            tokenizer.chat_template = templates.BOS * bool(added_bos(tokenizer)) + templates.INSTRUCTION
        else:
            self.prompt_format = "with plain text to continue"
            return
        # It has never learned to end a turn, and would be blamed for all that it goes on to write.
        renderer = PromptEncoder(tokenizer, text).renderer
        assert renderer is not None
        chat = renderer.info.probe(QUESTION, REPLY, {"role": "user", "content": THOUGHT}, prompt=True)
        for between in chat.partition(MARK)[2].split(THOUGHT):
            self.turn_starts += between.replace(renderer.info.eos, "\n").strip().splitlines()[:1]
        self.prompt_format += ", since it has none, and its answers end where it begins another turn"

    @cached_property
    def model_hash(self) -> str:
        return model_hash(self.model, self.tokenizer, self.steps, with_template=True)

    def cache(self, folder: Path, rank: int = 0) -> AnswerCache:
        code = [code_version(Path(__file__).parents[2] / name) for name in ("core", "lm", "lm/fast")]
        libraries = [version(name) for name in ("peft", "torch", "transformers")]
        settings = [self.options.new_tokens, self.turn_starts, self.model.device.type]
        return AnswerCache(folder, hash_values(self.model_hash, settings, code, libraries), rank)

    def fits(self, prompt: Prompt) -> bool:
        return len(prompt.input_ids) < context_length(self.model)

    def check_length(self, prompt: Prompt, row: Row) -> None:
        if not self.fits(prompt):
            raise InputError(
                f"{row.place}: the prompt has {len(prompt.input_ids):,} tokens, and this model takes at most "
                f"{context_length(self.model) - 1:,}. Shorten or remove it."
            )

    def replies(self, prompts: Sequence[Prompt], cache: AnswerCache) -> list[Reply]:
        """Only a prompt's `input_ids` reach the model. One that does not fit gets an empty answer."""

        def generate(inputs: list[list[int]]) -> Iterator[tuple[int, list[int]]]:
            options, is_over = self.options, self._has_begun_turn if self.turn_starts else None
            return generate_all(
                self.model, inputs, options.new_tokens, options.batch_size, denoising_steps=self.steps, is_over=is_over
            )

        answers = iter(cache.get("Answering", [prompt.input_ids for prompt in prompts if self.fits(prompt)], generate))
        return [self._reply(prompt, next(answers) if self.fits(prompt) else []) for prompt in prompts]

    def _has_begun_turn(self, tokens: list[int]) -> bool:
        tail = self.tokenizer.decode(tokens[-STOP_WINDOW:])
        return any(start in tail for start in self.turn_starts)

    def _reply(self, prompt: Prompt, tokens: list[int]) -> Reply:
        if self.turn_starts and self._has_begun_turn(tokens):
            text = self.tokenizer.decode(tokens)
            end = min((text.find(start) for start in self.turn_starts if start in text), default=len(text))
            tokens = [
                *self.tokenizer.encode(text[:end].rstrip(), add_special_tokens=False),
                self.tokenizer.eos_token_id,
            ]
        return Reply(self.encoder.parse(prompt, tokens), bool(tokens) and tokens[-1] in self.stops)

    def likelihoods(self, prompts: Sequence[Prompt], cache: AnswerCache) -> list[tuple[float, int]]:
        """The summed NLL of each prompt's reference or, if it has none, of its own text; and the count of tokens."""
        limit = context_length(self.model)
        pieces: list[list[tuple[list[int], int]]] = []  # tokens, and how many of the first are not scored
        for prompt in prompts:
            ids, window = prompt.input_ids, min(limit, TEXT_WINDOW)
            if prompt.reference:
                pieces.append([((ids + prompt.reference_ids)[:limit], len(ids))] if self.fits(prompt) else [])
            else:
                pieces.append([(ids[start : start + window], 1) for start in range(0, len(ids) - 1, window - 1)])
        losses = iter(cache.get("Scoring", [piece for each in pieces for piece in each], self._losses))
        return [(sum(next(losses) for _ in each), sum(len(ids) - given for ids, given in each)) for each in pieces]

    @torch.no_grad()
    def _losses(self, pieces: list[tuple[list[int], int]]) -> Iterator[tuple[int, float]]:
        size = min(self.options.batch_size or NLL_BATCH, NLL_BATCH)
        for batch in similar_lengths([len(ids) for ids, _ in pieces], size, NLL_PADDING):
            chosen = (pieces[index] for index in batch)
            inputs = Collator(0)([{"input_ids": ids, "labels": [IGNORE] * n + ids[n:]} for ids, n in chosen])
            output = self.model(**{name: value.to(self.model.device) for name, value in inputs.items()}, loss_only=True)
            yield from zip(batch, output.totals["label_loss"].tolist(), strict=True)


def _has_chats(encoder: PromptEncoder, examples: Sequence[Row]) -> bool:
    for row in examples:
        with located(row):
            example = encoder.recognize(row.values).example
        if isinstance(example, Chat) and not example.is_pair:
            return True
    return False

"""Prompts for generation, in the very tokens that training put before an answer."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from scl_hf.data import Row
from scl_hf.errors import InputError
from scl_hf.lm.data import templates
from scl_hf.lm.data.dataset_formats import read_template_kwargs
from scl_hf.lm.data.encoding import Encoder
from scl_hf.lm.data.examples import IGNORE, Chat, Draft, Exchange, Message, TokenSequence, says_something
from scl_hf.lm.data.messages import read_chat
from scl_hf.lm.data.options import TextOptions
from scl_hf.lm.data.pretokenized import check_vocabulary
from scl_hf.lm.data.recognition import Reading, Recognizer, located
from scl_hf.lm.data.rendering import Renderer
from scl_hf.lm.data.responses import response_template
from scl_hf.lm.data.tools import Tool, as_json, read_calls, read_tools
from scl_hf.lm.data.turns import split_reasoning

# For each column that can hold a prompt alone, the empty answer that completes a format.
_NO_ANSWER = {"prompt": "completion", "instruction": "output"}


@dataclass
class Prompt:
    input_ids: list[int]
    # Plain text and tokenised examples have none.
    messages: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    # The data's answer: `content`, and perhaps `reasoning_content` and `tool_calls`.
    reference: Message | None = None
    # That answer as training labels it, with its end token.
    reference_ids: list[int] = field(default_factory=list)


class PromptEncoder:
    """Needs no `choose_format`, and leaves the tokenizer as it is. Without a template, a prompt is text to continue."""

    def __init__(self, tokenizer: Any, options: TextOptions | None = None) -> None:
        self.tokenizer = tokenizer
        self.options = options or TextOptions()
        self.recognizer = Recognizer(self.options)
        self.encoder = Encoder(tokenizer)
        self.renderer = Renderer(tokenizer, lambda _: False, {}) if tokenizer.chat_template else None

    def encode(self, chat: Chat) -> list[int]:
        if not chat.messages:
            raise InputError("A prompt needs at least one message.")
        renderer, first = self.renderer, chat.messages[0]["content"]
        if renderer is None:
            return list(self.tokenizer.encode("".join(message["content"] for message in chat.messages)))
        is_literal = len(chat.messages) == 1 and (renderer.plain or chat.is_pair) and renderer.is_literal(first)
        # Models of format 1 were trained without the space after the BOS, and their template says so.
        lacks_space = renderer.info.template == templates.BOS + templates.PLAIN and not first.startswith(renderer.bos)
        if is_literal and not lacks_space:
            bos = self.encoder.bos_ids if renderer.literal(Exchange(first, "")).add_bos else []
            return bos + self.encoder.encode([first])[0]
        chat = chat if renderer.plain else renderer.control_tokens.protect(chat)[0]
        text = renderer.info.render(chat.messages, chat, prompt=True)
        text.encode()
        return self.encoder.encode([text])[0]

    def read(self, row: Row | dict[str, Any]) -> list[Prompt]:
        """A prompt for each answer that training would learn, and one more if the example does not end with one.

        An example that is marked as bad gives its prompt alone. Given a `Row`, an error names its place.
        """
        if isinstance(row, Row):
            with located(row):
                return self.read(row.values)
        _, _, example, is_bad = self.recognize(row)
        if isinstance(example, str):
            prompts = [Prompt(self.tokenizer.encode(example))]
        elif isinstance(example, Chat):
            prompts = list(self._from_chat(replace(example, answers=[]) if is_bad else example))
        else:
            prompts = [prompt for sequence in example for prompt in self._from_tokens(sequence, is_bad)]
        if not all(prompt.input_ids for prompt in prompts):
            raise InputError("the prompt is empty.")
        return prompts

    def parse(self, prompt: Prompt, new_ids: list[int]) -> Message:
        """What a model wrote after `prompt`: `content`, and perhaps `reasoning_content` and `tool_calls`."""
        if self._response_template:
            # A model may write a call that is not valid, which then stays text.
            with suppress(ValueError, KeyError, TypeError):
                parsed = self.tokenizer.parse_response(
                    list(new_ids), self._response_template, prefix=prompt.input_ids, tools=prompt.tools or None
                )
                calls = read_calls([_with_text_arguments(call) for call in parsed.get("tool_calls", [])], [])
                return {"role": "assistant", "content": "", **parsed} | ({"tool_calls": calls} if calls else {})
        return split_reasoning(
            {"role": "assistant", "content": self.tokenizer.decode(new_ids, skip_special_tokens=True)}
        )

    @cached_property
    def _response_template(self) -> dict[str, Any] | None:
        if self.tokenizer.response_template or not self.renderer or self.renderer.plain:
            return self.tokenizer.response_template
        return response_template(self.tokenizer, self.renderer.info)

    def recognize(self, row: dict[str, Any]) -> Reading:
        values = self.recognizer.standardize(row)
        if self.recognizer.find_format(values) is None:
            values |= {answer: "" for question, answer in _NO_ANSWER.items() if question in values}
        form = self.recognizer.find_format(values)
        return self.recognizer.read_as(form, values) if form else self.recognizer.read(row)

    def _from_chat(self, chat: Chat) -> Iterator[Prompt]:
        messages = chat.messages
        chat.template_kwargs = (self.options.chat_template_kwargs or {}) | chat.template_kwargs
        for message in messages:
            if self.renderer and message["role"] == "assistant":
                message["content"] = self.renderer.trim(message["content"])
        answers = [index for index in chat.answers if index and says_something(messages[index])]
        is_answered = bool(messages) and messages[-1]["role"] == "assistant"
        last = [] if len(messages) - 1 in answers else [len(messages) - is_answered]
        for index in answers + last:
            prompt = Prompt(self.encode(replace(chat, messages=messages[:index])), messages[:index], chat.tools)
            if index in answers:
                prompt.reference = split_reasoning(messages[index])
                prompt.reference_ids = self._answer_ids(replace(chat, messages=messages[: index + 1], answers=[index]))
            yield prompt

    def _answer_ids(self, chat: Chat) -> list[int]:
        renderer, chat = self.renderer, replace(chat, learn_all=False, learn_between=False)
        if renderer is None or (renderer.plain and not chat.is_pair):
            *history, answer = (message["content"] for message in chat.messages)
            drafts = [Draft([Exchange("".join(history), answer + (self.tokenizer.eos_token or ""))])]
        elif pair := renderer.pair(chat):
            drafts = [pair]
        else:
            switch = renderer.info.thinking_switch
            if switch and not chat.template_kwargs.get(switch, renderer.info.thinks_by_default):
                # The prompt must not depend on the reference, and it leaves no room for reasoning.
                last = {k: v for k, v in split_reasoning(chat.messages[-1]).items() if k != "reasoning_content"}
                chat.messages[-1] = last
            drafts = renderer.chat(renderer.control_tokens.protect(chat)[0])
        ((sequence,),) = self.encoder.sequences(drafts, ())
        return list(sequence.labels[sequence.labels != IGNORE].tolist())

    def _from_tokens(self, sequence: TokenSequence, is_bad: bool) -> Iterator[Prompt]:
        """Each run of labels is an answer. Tokens that are all learned are plain text."""
        check_vocabulary(sequence, len(self.tokenizer))
        ids, learned = sequence.input_ids.tolist(), sequence.labels != IGNORE
        edges = np.flatnonzero(np.diff(learned, prepend=False, append=False))
        spans = [(start, end) for start, end in edges.reshape(-1, 2) if start > 1]
        if is_bad or not spans:
            yield Prompt(ids[: spans[-1][0]] if spans else ids)
            return
        for start, end in spans:
            answer = sequence.labels[start:end].tolist()
            yield Prompt(ids[:start], reference=self.parse(Prompt(ids[:start]), answer), reference_ids=answer)


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """As text, the nulls that a model wrote are kept."""
    function = call["function"]
    return {"name": function["name"], "arguments": as_json(function["arguments"])}


def encode_prompt(
    tokenizer: Any, messages: list[Message], tools: Any = None, chat_template_kwargs: dict[str, Any] | None = None
) -> list[int]:
    """The tokens that training put before the answer to these messages. For many prompts, keep a `PromptEncoder`."""
    chat = read_chat(messages, read_tools(tools))
    chat.template_kwargs = read_template_kwargs(chat_template_kwargs)
    return PromptEncoder(tokenizer).encode(chat)

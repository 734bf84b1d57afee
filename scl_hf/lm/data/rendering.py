"""From a chat or a text to drafts: what the model is given, and what it learns to write."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from scl_hf.errors import InputError
from scl_hf.lm.data import templates
from scl_hf.lm.data.affixes import common_start
from scl_hf.lm.data.completeness import CompletenessCheck, check_text
from scl_hf.lm.data.control_tokens import ControlTokens, mark
from scl_hf.lm.data.encoding import added_bos
from scl_hf.lm.data.examples import Chat, Draft, Exchange
from scl_hf.lm.data.extensions import extended
from scl_hf.lm.data.report import THINKING
from scl_hf.lm.data.template_info import MARK, any_of, template_info
from scl_hf.lm.data.turns import TurnRenderer, has_reasoning, without_empty_thought

# Data written for GPT-2 and GPT-3 ends its answers with this, whatever model reads it now.
_TYPED_END = "<|endoftext|>"
_MENTIONS_TYPED_END = re.compile(rf"[\w:] {re.escape(_TYPED_END)}\Z")
_THINKING_TAIL = re.compile(r"(\s|</?think>)*\Z")


class Renderer:
    def __init__(self, tokenizer: Any, fills_sequence: Callable[[str], bool], recipe_kwargs: dict[str, Any]) -> None:
        self.info = template_info(tokenizer, extended(tokenizer))
        self.plain = templates.is_plain(self.info.template)
        self.bos = added_bos(tokenizer)
        self.fills_sequence = fills_sequence
        self.recipe_kwargs = recipe_kwargs
        self.control_tokens = ControlTokens(tokenizer, self.info)
        self._markers = tuple(set(self.info.tokens.findall(self.info.sample)))
        self._turn = TurnRenderer(self.info)
        self._check = CompletenessCheck(self._turn)

    def trim(self, answer: str) -> str:
        """Remove an end token that was typed into the data, since every answer is given the right one."""
        text = answer.rstrip()
        for token in self.info.stop_tokens:
            if text.endswith(token):
                return text.removesuffix(token)
        is_ended = text.endswith(_TYPED_END) and not _MENTIONS_TYPED_END.search(text[-32:])
        return text.removesuffix(_TYPED_END) if is_ended else answer

    def literal(self, exchange: Exchange) -> Draft:
        return Draft([exchange], add_bos=not (exchange.context or exchange.answer).startswith(self.bos))

    def text(self, text: str) -> Draft:
        is_ended = text.rstrip().endswith(self.info.stop_tokens)
        return self.literal(Exchange("", text if is_ended else self.trim(text) + self.info.eos))

    def is_literal(self, prompt: str) -> bool:
        """Whether a string prompt is given to the model as it is, rather than as a user's turn."""
        if self.plain or prompt.lstrip().startswith(self._markers):
            return True
        header = self.info.answer_header.strip()
        return header != "" and header in prompt and bool(_THINKING_TAIL.match(prompt.rpartition(header)[2]))

    def pair(self, chat: Chat) -> Draft | None:
        """A prompt and completion that need no template."""
        if not chat.is_pair or not self.is_literal(prompt := chat.messages[0]["content"]):
            return None
        answer = chat.messages[1]["content"]
        if self.plain:
            answer = mark(answer, any_of(self.info.stop_tokens))
        return self.literal(Exchange(prompt, answer + self.info.reply_ending.token, 0 if chat.learn_all else None))

    def _matched_to_thinking(self, chat: Chat) -> Chat:
        """Where thinking is off, the prompt has the empty block already, and no room for reasoning."""
        switch = self.info.thinking_switch
        if not switch or chat.template_kwargs.get(switch, self.info.thinks_by_default):
            return chat
        if not any(has_reasoning(chat.messages[index]) for index in chat.answers):
            for index in chat.answers:
                chat.messages[index]["content"] = without_empty_thought(chat.messages[index]["content"])
            return chat
        if switch in self.recipe_kwargs | chat.template_kwargs:
            raise InputError(f"an answer has reasoning, but chat_template_kwargs turns {switch} off. Remove either.")
        chat.events.append(THINKING)
        return replace(chat, template_kwargs=chat.template_kwargs | self.info.thinking_on)

    def chat(self, chat: Chat) -> list[Draft]:
        """One sequence, unless the template rewrites earlier turns, as those that drop old reasoning do.

        Then each rewrite starts a new sequence, so that every answer follows the very prompt that it would in use.
        """
        if self.plain:
            raise InputError(
                "this example is a chat, but the prompt format is plain text. Set chat_template_path: instruction."
            )
        chat = self._matched_to_thinking(chat)
        turns = chat.answers
        if chat.learn_all or chat.learn_between:
            # Answers that are not to be learned must be told apart from the context, which is.
            among = range(len(chat.messages)) if chat.learn_all else range(turns[0], turns[-1] + 1)
            turns = [index for index in among if chat.messages[index]["role"] == "assistant"]
        drafts: list[Draft] = []
        shown: list[int] = []
        answers: list[str] = []
        written = ""

        def add(text: str, answer: str, end: int) -> None:
            learns_context = chat.learn_all or (chat.learn_between and bool(shown))
            if not (drafts and text.startswith(written)):
                start = self._new_text(chat, shown, end, text) if learns_context else None
                drafts.append(Draft([Exchange(text, answer, start, end in learned)]))
            else:
                exchange = Exchange(text[len(written) :], answer, 0 if learns_context else None, end in learned)
                drafts[-1].exchanges.append(exchange)

        learned = set(chat.answers)
        is_cut = False
        for index in turns:
            prompt, answer = self._turn(chat, index)
            answers.append(answer)
            add(prompt, answer, index)
            shown.append(index)
            written = prompt + answer
            if is_cut := index != turns[-1] and self.fills_sequence(prompt):
                # Rendering each later turn would take quadratic time. The rest is kept only to be measured.
                drafts[-1].exchanges.append(Exchange("".join(self._turn(chat, turns[-1]))[len(written) :], ""))
                break
        with_tail = chat.learn_all and not is_cut
        if with_tail:
            whole = self.info.render(chat.messages, chat)
            if whole.startswith(written) or chat.messages[-1]["role"] != "assistant":
                add(whole, "", len(chat.messages))
        self._check(chat, shown, with_tail)
        for index, answer in zip(shown, answers, strict=True):
            check_text(index, chat.messages[index], answer)
        return drafts

    def _new_text(self, chat: Chat, shown: list[int], end: int, text: str) -> int:
        """Where, in the rewritten text of the turns before `end`, those after the last answer begin."""
        if not shown:
            return 0
        *earlier, answer = chat.messages[: shown[-1] + 1]
        later = chat.messages[shown[-1] + 1 : end]
        marked = [turn if turn["role"] == "system" else {**turn, "content": MARK + turn["content"]} for turn in later]
        variants = [[*earlier, answer, *marked]]
        if "tool_calls" in answer and answer["content"].strip():
            # Gemma 4 moves the text beside a call to after its result.
            variants.append([*earlier, {**answer, "content": answer["content"] + MARK}, *later])
        texts = [self.info.render(variant, chat, prompt=end < len(chat.messages)) for variant in variants]
        return max((len(common_start(text, other)) for other in texts if other != text), default=len(text))

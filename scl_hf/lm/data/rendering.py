"""From a chat or a text to exchanges: what the model is given, and what it learns to write."""

import re
from collections.abc import Callable
from typing import Any

from scl_hf.errors import InputError
from scl_hf.lm.data import templates
from scl_hf.lm.data.dialect import MARK, Dialect, Ending, common_start
from scl_hf.lm.data.examples import Chat, Exchange, Message

# Data written for GPT-2 and GPT-3 ends its answers with this, whatever model reads it now.
_TYPED_END = "<|endoftext|>"
_OPEN_TAG = re.compile(r"<[^<>\s]*$")


def added_bos(tokenizer: Any) -> str:
    """The token that the tokenizer puts before a text, if any."""
    with_special, without = (tokenizer.encode("a", add_special_tokens=flag) for flag in (True, False))
    return tokenizer.bos_token if with_special[:1] == [tokenizer.bos_token_id] != without[:1] else ""


class Renderer:
    def __init__(self, tokenizer: Any, fills_row: Callable[[str], bool]) -> None:
        self.dialect = Dialect(tokenizer)
        self.plain = templates.is_plain(tokenizer.chat_template)
        self.bos = added_bos(tokenizer)
        self.fills_row = fills_row
        self.markers = tuple(set(self.dialect.special.findall(self.dialect.sample)))

    def trim(self, answer: str) -> str:
        """Remove an end token that was typed into the data, since every answer is given the right one."""
        for token in (_TYPED_END, *self.dialect.stop_tokens):
            if answer.rstrip().endswith(token):
                return answer.rstrip().removesuffix(token)
        return answer

    def _opening(self, text: str) -> str:
        return "" if text.startswith(self.bos) else self.bos

    def text(self, text: str) -> list[Exchange]:
        is_ended = text.rstrip().endswith(self.dialect.stop_tokens)
        return [Exchange("", self._opening(text) + (text if is_ended else self.trim(text) + self.dialect.eos))]

    def is_literal(self, prompt: str) -> bool:
        """Whether a string prompt is given to the model as it is, rather than as a user's turn."""
        header = self.dialect.answer_header
        is_rendered = prompt.lstrip().startswith(self.markers) or (header != "" and prompt.rstrip().endswith(header))
        return self.plain or is_rendered

    def literal(self, prompt: str) -> str:
        return self._opening(prompt) + prompt

    def chat(self, chat: Chat) -> list[list[Exchange]]:
        """One document, unless the template rewrites earlier turns, as those that drop old reasoning do.

        Then each rewrite starts a new document, so that every answer follows the very prompt that it would in use.
        """
        if chat.is_pair and self.is_literal(prompt := chat.messages[0]["content"]):
            answer = chat.messages[1]["content"] + self.dialect.reply_ending.token
            return [[Exchange(self.literal(prompt), answer, chat.learn_all)]]
        if self.plain:
            raise InputError(
                "this row is a chat, but the prompt format is plain text. Set chat_template_path: instruction."
            )
        self.dialect.adapt(chat)
        if chat.learn_all:
            text, ending = self.dialect.render(chat.messages, chat), self._ending(chat.messages[-1])
            is_ended = chat.messages[-1]["role"] != "assistant" or text.endswith("".join(ending))
            return [[Exchange("", text if is_ended else _ended(text, ending))]]
        documents: list[list[Exchange]] = []
        written = ""
        for index in chat.answers:
            prompt, answer = self._turn(chat, index)
            is_past_the_cut = self.fills_row(prompt)
            if is_past_the_cut:
                # Rendering each later turn would take quadratic time. The rest is kept only to be measured.
                prompt, answer = "".join(self._turn(chat, chat.answers[-1])), ""
            if documents and prompt.startswith(written):
                documents[-1].append(Exchange(prompt[len(written) :], answer, chat.learn_between))
            else:
                documents.append([Exchange(prompt, answer)])
            written = prompt + answer
            if is_past_the_cut:
                break
        return documents

    def _turn(self, chat: Chat, index: int) -> tuple[str, str]:
        """The generation prompt before an assistant's turn, and that turn up to its end token."""
        message = chat.messages[index]
        whole = self.dialect.render(chat.messages[: index + 1], chat)
        if index:
            prompt = self.dialect.render(chat.messages[:index], chat, prompt=True)
        else:
            prompt = whole[: self._content_start(chat, index, whole)]
        start = len(prompt) if whole.startswith(prompt) else self._answer_start(chat, index, prompt, whole)
        return prompt, _with_thought(_ended(whole[start:], self._ending(message)), message["content"], prompt)

    def _ending(self, message: Message) -> Ending:
        return self.dialect.call_ending if "tool_calls" in message else self.dialect.reply_ending

    def _content_start(self, chat: Chat, index: int, whole: str) -> int:
        marked = self.dialect.render([*chat.messages[:index], {"role": "assistant", "content": MARK}], chat)
        return _shared_length(marked[: marked.rfind(MARK)], whole)

    def _answer_start(self, chat: Chat, index: int, prompt: str, whole: str) -> int:
        """Where the answer starts if the template writes the prompt differently once an answer follows it."""
        shared = _shared_length(prompt, whole)
        if shared >= len(common_start(prompt, self.dialect.render(chat.messages[:index], chat))):
            # Only the turn's header differs: the prompt opens a thinking block, say.
            return shared
        # Earlier text differs, so find the end of the prompt again, just before the content.
        before = whole[: self._content_start(chat, index, whole)]
        for length in range(min(32, len(prompt)), 0, -1):
            if (found := before.rfind(prompt[-length:], max(0, len(before) - 128))) >= 0:
                return found + length
        return len(before)


def _shared_length(first: str, second: str) -> int:
    """The length of the common start, which does not end in the middle of a tag: <think> is not </think>."""
    return len(_OPEN_TAG.sub("", common_start(first, second)))


def _ended(answer: str, ending: Ending) -> str:
    answer = answer.removesuffix(ending.trailer)
    return answer if answer.endswith(ending.token) else answer + ending.token


def _with_thought(answer: str, content: str, prompt: str) -> str:
    """Put back the reasoning that some templates strip even from the turn being learned."""
    thought, closing, _ = content.rpartition("</think>")
    if not closing or thought.replace("<think>", "").strip()[:100] in answer:
        return answer
    if prompt.rstrip().endswith("<think>"):
        thought = thought.lstrip().removeprefix("<think>").lstrip("\n")
    return thought + closing + answer.removeprefix(closing)

"""Checking that a template shows every part of a chat.

A template may escape or trim text, so the check renders the chat's outline, with a numbered mark for each part.
"""

import re
from dataclasses import replace

from scl_hf.errors import InputError
from scl_hf.lm.data.examples import Chat, Message
from scl_hf.lm.data.template_info import FIX, TOOLS, tool_call
from scl_hf.lm.data.turns import TurnRenderer

_MARK = re.compile(r"PART7c1f(\d+)x")
_WORD = re.compile(r"\w+")
_OUTLINES_KEPT = 10_000


def _refusal(index: int, part: str) -> InputError:
    return InputError(f"turn {index + 1}: the chat template cannot hold {part}. Change the turn, or {FIX}.")


def _outline(message: Message) -> tuple[str, bool, bool, int]:
    calls = len(message.get("tool_calls", ()))
    return message["role"], bool(message["content"].strip()), "reasoning_content" in message, calls


class CompletenessCheck:
    def __init__(self, turns: TurnRenderer) -> None:
        self.turns = turns
        self._passed: set[int] = set()

    def __call__(self, chat: Chat, shown: list[int], with_tail: bool) -> None:
        """`shown` are the assistant's turns that are rendered as answers. `with_tail` adds the turns after them."""
        messages = chat.messages if with_tail else chat.messages[: shown[-1] + 1]
        key = hash((*map(_outline, messages), *shown, bool(chat.tools), repr(chat.template_kwargs)))
        if key not in self._passed:
            self._check(replace(chat, messages=messages), shown, with_tail)
            if len(self._passed) < _OUTLINES_KEPT:
                self._passed.add(key)

    def _check(self, chat: Chat, shown: list[int], with_tail: bool) -> None:
        parts: list[tuple[int, str]] = []

        def mark(index: int, part: str) -> str:
            parts.append((index, part))
            return f"PART7c1f{len(parts) - 1}x"

        def outlined(index: int, message: Message) -> Message:
            role, has_text, has_reasoning, calls = _outline(message)
            text = "text beside a tool call" if calls else f"this {role} turn"
            message = {**message, "content": mark(index, text) if has_text else ""}
            if has_reasoning:
                message["reasoning_content"] = mark(index, "its reasoning")
            if calls:
                message["tool_calls"] = [
                    tool_call({"word": mark(index, f"call {number} of {calls}")}, identifier=call["id"])
                    for number, call in enumerate(message["tool_calls"], 1)
                ]
            return message

        messages = [outlined(index, message) for index, message in enumerate(chat.messages)]
        outline = replace(chat, messages=messages, tools=TOOLS if chat.tools else [])
        seen = self.turns.info.render(messages, outline) if with_tail else ""
        found = set(map(int, _MARK.findall(seen)))
        for index in shown:
            prompt, answer = self.turns(outline, index)
            in_answer = set(map(int, _MARK.findall(answer)))
            if wrong := in_answer ^ {number for number, (turn, _) in enumerate(parts) if turn == index}:
                turn, part = parts[min(wrong)]
                raise _refusal(index, part if turn == index else f"this answer apart from turn {turn + 1}")
            if chat.tools and "Looks up." not in prompt:
                raise _refusal(index, "the tools before this answer")
            found |= in_answer | set(map(int, _MARK.findall(prompt)))
        for number, (index, part) in enumerate(parts):
            # A template may drop earlier reasoning, as it does in use.
            if number not in found and part != "its reasoning":
                raise _refusal(index, part)


def check_text(index: int, message: Message, answer: str) -> None:
    """Some templates cut a turn at what looks like their own markup, which no outline shows."""
    if message["content"].strip() not in answer:
        words = (word for word in _WORD.findall(message["content"]) if word != "think")
        position = 0
        for word in words:
            if (position := answer.find(word, position)) < 0:
                raise _refusal(index, f"the text around {word!r:.40}")

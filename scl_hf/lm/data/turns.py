"""One answer as a template renders it: the generation prompt before it, and its own text up to its end token."""

import re

from scl_hf.errors import InputError
from scl_hf.lm.data.affixes import common_start
from scl_hf.lm.data.control_tokens import markers
from scl_hf.lm.data.examples import Chat, Message
from scl_hf.lm.data.template_info import FIX, MARK, THOUGHT, ChatTemplateInfo, any_of, think_block

_CLOSE = "</think>"
# Stands in for that tag where the template must not cut a turn at it.
_SHIELD = "CLOSE7c1f"
_OPEN_TAG = re.compile(r"<[^<>\s]*$")
_EMPTY_THOUGHT = re.compile(r"\A\s*<think>\s*</think>\s*")


def _has_typed_reasoning(content: str) -> bool:
    return _CLOSE in content and (content.lstrip().startswith("<think>") or f"\n{_CLOSE}" in content)


def has_reasoning(message: Message) -> bool:
    content = message["content"]
    return "reasoning_content" in message or (_has_typed_reasoning(content) and not _EMPTY_THOUGHT.match(content))


def without_empty_thought(text: str) -> str:
    return _EMPTY_THOUGHT.sub("", text)


def split_reasoning(message: Message) -> Message:
    """Move reasoning that is typed into the content to `reasoning_content`."""
    if "reasoning_content" in message or not _has_typed_reasoning(message["content"]):
        return message
    reasoning, _, content = message["content"].partition(_CLOSE)
    reasoning = reasoning.strip().removeprefix("<think>").strip()
    return {**message, "content": content.lstrip(), "reasoning_content": reasoning}


def _shared_length(first: str, second: str) -> int:
    """The length of the common start, which does not end in the middle of a tag: <think> is not </think>."""
    return len(_OPEN_TAG.sub("", common_start(first, second)))


class TurnRenderer:
    def __init__(self, info: ChatTemplateInfo) -> None:
        self.info = info
        self._stop = re.compile(f"(?<!{markers()[0]})(?:{any_of(info.stop_tokens).pattern})")

    def __call__(self, chat: Chat, index: int) -> tuple[str, str]:
        history, message = chat.messages[:index], chat.messages[index]
        whole = self._whole(chat, index, message)
        prompt = self.info.render(history, chat, prompt=True) if index else whole[: self._content_start(chat, 0, whole)]
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            answer = self._closing_the_thought(chat, index, prompt) or whole[self._start(chat, index, prompt, whole) :]
        if not self.info.thinking_switch and _CLOSE not in message["content"]:
            answer = without_empty_thought(answer)
        if prompt.rstrip().endswith("<think>"):
            # The block is opened once and closed once, also where the template would do otherwise.
            answer = answer.removeprefix("<think>")
            answer = answer if _CLOSE in answer else _CLOSE + answer
        return prompt, self._ended(answer, message)

    def _whole(self, chat: Chat, index: int, message: Message) -> str:
        """The chat up to this answer, whose reasoning goes where this template can show it."""
        info, message, content = self.info, dict(message), message["content"]
        is_typed = _has_typed_reasoning(content) and "reasoning_content" not in message
        if info.strips_reasoning:
            if "reasoning_content" in message:
                content = think_block(message.pop("reasoning_content")) + content
        elif is_typed and info.typed_reasoned_reply != info.reasoned_reply:
            message = split_reasoning(message)
            content, is_typed = message["content"], False
        kept = content.index(_CLOSE) + len(_CLOSE) if is_typed and not info.strips_reasoning else 0
        message["content"] = content[:kept] + content[kept:].replace(_CLOSE, _SHIELD)
        return info.render([*chat.messages[:index], message], chat).replace(_SHIELD, _CLOSE)

    def _closing_the_thought(self, chat: Chat, index: int, prompt: str) -> str:
        """If the prompt opens a thinking block that this answer has no use for, the answer after closing it."""
        message = chat.messages[index]
        if "reasoning_content" in message or _has_typed_reasoning(message["content"]):
            return ""
        try:
            whole = self._whole(chat, index, {**message, "reasoning_content": THOUGHT})
        except InputError:
            return ""
        before, found, after = whole.partition(THOUGHT)
        return before[len(prompt) :] + after if found and before.startswith(prompt) else ""

    def _content_start(self, chat: Chat, index: int, whole: str) -> int:
        marked = self.info.render([*chat.messages[:index], {"role": "assistant", "content": MARK}], chat)
        return _shared_length(marked[: marked.rfind(MARK)], whole)

    def _start(self, chat: Chat, index: int, prompt: str, whole: str) -> int:
        """Where the answer starts if the template writes the prompt differently once an answer follows it."""
        shared = _shared_length(prompt, whole)
        if shared >= len(common_start(prompt, self.info.render(chat.messages[:index], chat))):
            # Only the turn's header differs.
            return shared
        # Earlier text differs, so find the end of the prompt again, just before the content.
        before = whole[: self._content_start(chat, index, whole)]
        for length in range(min(32, len(prompt)), 3, -1):
            if (found := before.rfind(prompt[-length:], max(0, len(before) - 128))) >= 0:
                return found + length
        return len(before)

    def _ended(self, answer: str, message: Message) -> str:
        if stop := self._stop.search(answer):
            return answer[: stop.end()]
        ending = self.info.call_endings[0] if "tool_calls" in message else self.info.reply_ending
        if ending.trailer is None:
            raise InputError(
                f"the chat template ends this answer with {answer[-20:]!r}, at which generation would not stop. "
                f"Set this example's chat_template_kwargs in the recipe, or {FIX}."
            )
        return answer.removesuffix(ending.trailer) + ending.token

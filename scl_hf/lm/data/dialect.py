"""What a chat template can express and how it ends a turn, found by rendering small chats with it."""

import json
import re
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from scl_hf.errors import InputError
from scl_hf.lm.data.examples import Chat, Message

MARK = "MARK7c1f"

_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)

_QUESTION = {"role": "user", "content": "question"}
_REPLY = {"role": "assistant", "content": MARK}
_FUNCTION = {"name": "look_up", "description": "Looks up.", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": {"word": MARK}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "result7c1f", "tool_call_id": "call00001", "name": "look_up"}


class Ending(NamedTuple):
    """The token that ends a turn, and what the template writes after it at the end of a chat."""

    token: str
    trailer: str = ""


def common_start(first: str, second: str) -> str:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return first[: next(differences, len(second))]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


class Dialect:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError("The tokenizer has no chat template, so the prompt format is unknown.")
        templates = tokenizer.chat_template
        template = templates if isinstance(templates, str) else tokenizer.get_chat_template()
        # A template that prints today's date would give other tokens each day, and a run could not resume.
        self.template = _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), template)
        self.variables = dict(tokenizer.special_tokens_map)
        self.eos: str = tokenizer.eos_token
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special and token.content.strip()} | {self.eos}
        self.special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))))

    def render(self, messages: list[Message], chat: Chat | None = None, *, prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = {**self.variables, **(chat.variables if chat else {})}
        tools = chat.tools or None if chat else None
        try:
            (text,), _ = render_jinja_template(
                [messages], tools, chat_template=self.template, add_generation_prompt=prompt, **variables
            )
        # A template is a program, and may fail in any way.
        except Exception as error:
            raise InputError(
                f"the chat template fails ({str(error).rstrip('.')}). "
                "Correct the chat, or choose another template with chat_template_path."
            ) from error
        return text

    def _probe(self, *messages: Message, tools: list[dict[str, Any]] | None = None, prompt: bool = False) -> str:
        try:
            return self.render(list(messages), Chat([], [], tools or []), prompt=prompt)
        except InputError:
            return ""

    @cached_property
    def sample(self) -> str:
        """A chat with every kind of turn that the template accepts."""
        system = self._probe({"role": "system", "content": "rules"}, _QUESTION, prompt=True)
        return self.render([_QUESTION, _REPLY]) + system + self._probe(_QUESTION, _CALLING, _RESULT, tools=_TOOLS)

    @cached_property
    def answer_header(self) -> str:
        """What a generation prompt has after the user's text."""
        return self._probe({"role": "user", "content": MARK}, prompt=True).partition(MARK)[2].strip()

    @cached_property
    def has_system(self) -> bool:
        return MARK in self._probe({"role": "system", "content": MARK}, _QUESTION, prompt=True)

    @cached_property
    def has_tools(self) -> bool:
        return "Looks up." in self._probe(_QUESTION, tools=_TOOLS, prompt=True)

    @cached_property
    def has_calls(self) -> bool:
        answered = self._probe(_QUESTION, _CALLING, _RESULT, tools=_TOOLS, prompt=True)
        return MARK in self._probe(_QUESTION, _CALLING, tools=_TOOLS) and "result7c1f" in answered

    @cached_property
    def has_text_beside_calls(self) -> bool:
        return "aside7c1f" in self._probe(_QUESTION, {**_CALLING, "content": "aside7c1f"}, tools=_TOOLS)

    @cached_property
    def has_reasoning(self) -> bool:
        return MARK in self._probe(_QUESTION, {"role": "assistant", "content": "reply", "reasoning_content": MARK})

    @cached_property
    def reply_ending(self) -> Ending:
        _, found, last = self.render([_QUESTION, _REPLY]).partition(MARK)
        if not found:
            raise InputError("The chat template leaves out the assistant's text. Set chat_template_path to another.")
        followed = self._probe(_QUESTION, _REPLY, _QUESTION, prompt=True).partition(MARK)[2]
        if self.eos in common_start(last, followed):
            return Ending(self.eos, last.partition(self.eos)[2])
        if token := self.special.search(last):
            return Ending(token[0], last[token.end() :])
        # With no end token of its own, a turn ends at the token that opens the next, or else at an EOS that we add.
        token = self.special.match(followed.removeprefix(last))
        return Ending(token[0]) if token else Ending(self.eos, last)

    @cached_property
    def call_ending(self) -> Ending:
        last = self._probe(_QUESTION, _CALLING, tools=_TOOLS).partition(MARK)[2]
        if not self.has_calls or last.endswith("".join(self.reply_ending)):
            return self.reply_ending
        for token in self.special.finditer(last):
            if not last[token.end() :].strip():
                return Ending(token[0], last[token.end() :])
        followed = self._probe(_QUESTION, _CALLING, _RESULT, tools=_TOOLS).partition(MARK)[2]
        opening = self.special.match(followed.removeprefix(last))
        return Ending(opening[0]) if opening else self.reply_ending

    @cached_property
    def stop_tokens(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.reply_ending.token, self.call_ending.token, self.eos]))

    def adapt(self, chat: Chat) -> None:
        """Rewrite as ordinary text whatever the template would leave out or refuse. Every answer stays one turn."""
        answers, messages = set(chat.answers), chat.messages
        system = messages[0]["content"] if messages[0]["role"] == "system" else None
        turns = [(message, index in answers) for index, message in enumerate(messages)][system is not None :]
        if chat.tools and not self.has_tools:
            system, chat.tools = _paragraphs(system or "", "Tools:\n" + "\n".join(map(_json, chat.tools))), []
        adapted: list[tuple[Message, bool]] = []
        previous = None
        for message, learned in turns:
            spelled = self._spelled_out(message)
            if previous == message["role"] == "tool" and not self.has_calls:
                adapted[-1][0]["content"] += "\n" + spelled["content"]
            else:
                adapted.append((spelled, learned))
            previous = message["role"]
        if system is not None and self.has_system:
            adapted.insert(0, ({"role": "system", "content": system}, False))
        elif system and adapted and adapted[0][0]["role"] == "user":
            adapted[0] = ({**adapted[0][0], "content": _paragraphs(system, adapted[0][0]["content"])}, False)
        elif system:
            adapted.insert(0, ({"role": "user", "content": system}, False))
        chat.messages = [message for message, _ in adapted]
        chat.answers = [index for index, (_, learned) in enumerate(adapted) if learned]

    def _spelled_out(self, message: Message) -> Message:
        if message["role"] == "tool" and not self.has_calls:
            return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        message = dict(message)
        if "reasoning_content" in message and not self.has_reasoning:
            message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
        if "tool_calls" in message and not self.has_calls:
            calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.pop("tool_calls")]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if "tool_calls" in message and message["content"].strip() and not self.has_text_beside_calls:
            raise InputError(
                "the chat template cannot show text and a tool call in one turn. "
                "Remove the text, or choose another template with chat_template_path."
            )
        return message

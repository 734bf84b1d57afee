"""What a chat template can express and how it ends a turn, found by rendering small chats with it."""

import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from scl_hf.errors import InputError
from scl_hf.lm.data.affixes import common_start
from scl_hf.lm.data.examples import Chat, Message

MARK, THOUGHT, RESULT = "MARK7c1f", "THOUGHT7c1f", "RESULT7c1f"
FIX = "choose another template with chat_template_path"
# Data often has these typed into its turns, where they mean what the template means by them.
INLINE_TAG = re.compile(r"</?(think|tools|tool_call|tool_response)>|\[/?THINK\]")

QUESTION: Message = {"role": "user", "content": "question"}
REPLY: Message = {"role": "assistant", "content": MARK}
SYSTEM = {"role": "system", "content": "rules"}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks up.", "parameters": _PARAMETERS}}]


def tool_call(arguments: Any, name: str = "look_up", identifier: str = "call00001") -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


CALL = tool_call({"word": MARK})
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
TOOL_RESULT: Message = {"role": "tool", "content": RESULT, "tool_call_id": "call00001", "name": "look_up"}


def think_block(reasoning: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n\n"


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=lambda name: (-len(name), name)))) or "(?!)")


class Ending(NamedTuple):
    """The token that ends a turn. If the template does not write it, what it writes there at the end of a chat."""

    token: str
    trailer: str | None = None


class ChatTemplateInfo:
    def __init__(self, template: str, named_tokens: tuple[tuple[str, str], ...], tokens: frozenset[str]) -> None:
        self.template = template
        self.named_tokens = dict(named_tokens)
        self.eos = self.named_tokens["eos_token"]
        self.tokens = any_of(tokens | {self.eos})

    def render(self, messages: list[Message], chat: Chat | None = None, *, prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        kwargs = {**self.named_tokens, **(chat.template_kwargs if chat else {})}
        tools = chat.tools or None if chat else None
        try:
            (text,), _ = render_jinja_template(
                [messages], tools, chat_template=self.template, add_generation_prompt=prompt, **kwargs
            )
        # A template is a program, and may fail in any way.
        except Exception as error:
            raise InputError(
                f"the chat template fails ({str(error).rstrip('.')}). Correct the chat, or {FIX}."
            ) from error
        return text

    def probe(self, *messages: Message, tools: Any = None, prompt: bool = False, **kwargs: Any) -> str:
        """As `render`, but empty if the template refuses."""
        try:
            return self.render(list(messages), Chat([], [], tools or [], kwargs), prompt=prompt)
        except InputError:
            return ""

    @cached_property
    def plain_sample(self) -> str:
        return self.render([QUESTION, REPLY]) + self.probe(SYSTEM, QUESTION, REPLY, QUESTION, prompt=True)

    @cached_property
    def sample(self) -> str:
        """Chats with every kind of turn that the template accepts."""
        calls = (self.probe(QUESTION, CALLING, tools=TOOLS, **kwargs) for kwargs in _CALL_SETTINGS)
        result = self.probe(QUESTION, CALLING, TOOL_RESULT, tools=TOOLS)
        return "".join([self.plain_sample, *calls, result, self.reasoned_reply])

    @cached_property
    def answer_header(self) -> str:
        """What a generation prompt has after the user's text, short of a thinking block."""
        header = self.probe({"role": "user", "content": MARK}, prompt=True).partition(MARK)[2]
        return INLINE_TAG.split(header)[0]

    @cached_property
    def thinking_switch(self) -> str | None:
        """The variable that turns thinking on and off, if the template has one."""
        for name in ("enable_thinking", "thinking"):
            on, off = (self.prompt_under({name: value}) for value in (True, False))
            if on and off and on != off:
                return name
        return None

    @property
    def thinking_on(self) -> dict[str, Any]:
        return {self.thinking_switch: True} if self.thinking_switch else {}

    def prompt_under(self, template_kwargs: dict[str, Any]) -> str:
        return self.probe(QUESTION, prompt=True, **template_kwargs)

    @cached_property
    def thinks_by_default(self) -> bool:
        return self.prompt_under({}) != self.prompt_under(dict.fromkeys(self.thinking_on, False))

    @cached_property
    def reasoned_reply(self) -> str:
        return self.probe(QUESTION, {**REPLY, "reasoning_content": THOUGHT}, **self.thinking_on)

    @cached_property
    def typed_reasoned_reply(self) -> str:
        """The same reply, with its reasoning typed into the content."""
        return self.probe(QUESTION, {**REPLY, "content": think_block(THOUGHT) + MARK}, **self.thinking_on)

    @cached_property
    def strips_reasoning(self) -> bool:
        """Whether even the last turn loses its reasoning, however that is given."""
        return THOUGHT not in self.reasoned_reply + self.typed_reasoned_reply

    def _first_end(self, text: str, inside: str) -> str | None:
        """The first token of `text` that does not also stand inside an answer."""
        return next((token for token in self.tokens.findall(text) if token not in inside), None)

    @cached_property
    def reply_ending(self) -> Ending:
        _, found, last = self.render([QUESTION, REPLY]).partition(MARK)
        if not found:
            raise InputError("The chat template leaves out the assistant's text. Set chat_template_path to another.")
        followed = self.probe(QUESTION, REPLY, QUESTION, prompt=True).partition(MARK)[2]
        if self.eos in common_start(last, followed):
            return Ending(self.eos)
        if token := self._first_end(last, inside=self.reasoned_reply.partition(THOUGHT)[2].partition(MARK)[0]):
            return Ending(token)
        # With no end token of its own, a turn ends at the token that opens the next, or else at an EOS that we add.
        opening = self.tokens.match(followed.removeprefix(last))
        return Ending(opening[0], "") if opening else Ending(self.eos, last)

    def _call_ending(self, kwargs: dict[str, Any]) -> Ending:
        last = self.probe(QUESTION, CALLING, tools=TOOLS, **kwargs).partition(MARK)[2]
        if not last or self.reply_ending.token in last:
            return self.reply_ending
        two = self.probe(QUESTION, {**CALLING, "tool_calls": [CALL, CALL]}, tools=TOOLS, **kwargs)
        between = two.partition(MARK)[2].rpartition(MARK)[0]
        for token in self.tokens.finditer(last):
            if not last[token.end() :].strip() and token[0] not in between:
                return Ending(token[0])
        followed = self.probe(QUESTION, CALLING, TOOL_RESULT, tools=TOOLS, **kwargs).partition(MARK)[2]
        opening = self.tokens.match(followed.removeprefix(last))
        return Ending(opening[0], "") if opening else self.reply_ending

    @cached_property
    def call_endings(self) -> list[Ending]:
        return [self._call_ending(kwargs) for kwargs in _CALL_SETTINGS]

    @cached_property
    def stop_tokens(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.reply_ending.token, *(end.token for end in self.call_endings), self.eos]))


# Llama 3.1 ends a call with another token once this variable is defined.
_CALL_SETTINGS: tuple[dict[str, Any], ...] = ({}, {"builtin_tools": []})
_remembered = lru_cache(16)(ChatTemplateInfo)


def is_marker(token: Any) -> bool:
    """Whether an added token could frame a turn. Some tokenizers do not call such tokens special."""
    is_tag = token.special or token.content.startswith(("<", "["))
    return bool(is_tag and token.content.strip() and not INLINE_TAG.fullmatch(token.content))


def template_info(tokenizer: Any, template: str) -> ChatTemplateInfo:
    tokens = frozenset(token.content for token in tokenizer.added_tokens_decoder.values() if is_marker(token))
    return _remembered(template, tuple(tokenizer.special_tokens_map.items()), tokens)

"""Keeping the names of control tokens as text inside messages, just as the saved tokenizer will.

Transformers does that for `sanitize_control_tokens`, by wrapping each name in two private-use characters.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from scl_hf.errors import InputError
from scl_hf.lm.data.examples import Chat
from scl_hf.lm.data.template_info import ChatTemplateInfo, any_of, is_marker

# A model may stop at these although its template never writes them.
_END_OF_TEXT = re.compile(r"</?s>|\W+((end|begin).?of.?(text|turn|sentence)|im_(start|end)|[be]os|eo[tm](_id)?)\W+")


def mark(value: Any, names: re.Pattern[str]) -> Any:
    from transformers.utils.chat_template_utils import mark_control_tokens

    return mark_control_tokens(value, names)


@cache
def markers() -> tuple[str, str]:
    """The characters that open and close a marked name."""
    opening, _, closing = mark("a", re.compile("a"))
    return opening, closing


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


class ControlTokens:
    """The tokens that frame turns or end answers. Other added tokens, such as the user's own, stay tokens."""

    def __init__(self, tokenizer: Any, info: ChatTemplateInfo) -> None:
        added = list(tokenizer.added_tokens_decoder.values())
        named = {*info.named_tokens.values(), *info.stop_tokens, *(tokenizer.chat_control_tokens or ())}
        self.names = sorted(
            token.content
            for token in filter(is_marker, added)
            if token.content in named
            or token.content in (info.template + info.sample if token.special else info.plain_sample)
            or (token.special and _END_OF_TEXT.fullmatch(token.content))
        )
        self._other_special = {token.content for token in added if token.special}.difference(self.names)
        self._pattern = any_of(self.names)
        self._any = any_of([*self.names, *self._other_special, *markers()])

    def protect(self, chat: Chat) -> tuple[Chat, set[str]]:
        """Return the chat with the names marked, and the other special tokens that it uses."""
        parts = [chat.messages, chat.tools, chat.template_kwargs]
        if not (found := self._any.findall("\0".join(_strings(parts)))):
            return chat, set()
        messages, tools, kwargs = parts = mark(parts, self._pattern)
        if name := re.search(f"(?<!{markers()[0]})(?:{self._pattern.pattern})", "\0".join(_strings(parts))):
            raise InputError(f"the key of an object holds {name[0]}, which cannot be kept as text there. Rename it.")
        return replace(chat, messages=messages, tools=tools, template_kwargs=kwargs), self._other_special & {*found}


def protect_when_served(tokenizer: Any, info: ChatTemplateInfo) -> None:
    tokenizer.chat_control_tokens = ControlTokens(tokenizer, info).names
    tokenizer.sanitize_control_tokens = True


def keep_as_tokens(tokenizer: Any, names: Iterable[str]) -> None:
    """Transformers spells out every special token in a message, so those that the data teaches cease to be special."""
    from tokenizers import AddedToken

    if not (taught := set(names)):
        return
    tokenizer.extra_special_tokens = [token for token in tokenizer.extra_special_tokens if str(token) not in taught]
    tokenizer.backend_tokenizer.add_tokens(
        [
            AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, single_word=t.single_word, normalized=t.normalized)
            for t in tokenizer.added_tokens_decoder.values()
            if t.content in taught
        ]
    )

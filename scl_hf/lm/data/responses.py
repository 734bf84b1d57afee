"""Describing how to parse a model's answers, for `tokenizer.parse_response` and `transformers serve`.

The description is read off answers that the template renders, and is kept only if it parses those answers back.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from scl_hf.errors import InputError
from scl_hf.lm.data.affixes import common_end, common_start
from scl_hf.lm.data.examples import Chat, Message
from scl_hf.lm.data.template_info import (
    CALLING,
    MARK,
    QUESTION,
    REPLY,
    RESULT,
    THOUGHT,
    TOOL_RESULT,
    TOOLS,
    ChatTemplateInfo,
    any_of,
    tool_call,
)
from scl_hf.lm.data.tools import as_json
from scl_hf.lm.data.turns import TurnRenderer

Field = dict[str, Any]

_NAME = "name7c1f"
_ARGUMENTS = {"key7c1fa": "value7c1fa", "key7c1fb": "value7c1fb"}
_CALL = tool_call(_ARGUMENTS, _NAME)
_ONE_CALL = {**CALLING, "tool_calls": [_CALL]}
_TWO_CALLS = {**CALLING, "tool_calls": [_CALL, tool_call({"word": {"nested": [1]}})]}
_REASONED = {**REPLY, "reasoning_content": THOUGHT}
_THINK_TAG = re.compile("</?think>")
_LAST_TAG = re.compile(r"(<[^<>]*>|\[[^][]*\])[^][<>]*\Z")
_AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _pattern(text: str) -> str:
    """Some tokenizers decode a space after each control token."""
    return r"\s*".join(map(re.escape, re.sub(r"(?<=>)", " ", text).split()))


def _call_fields(call: str, stop: str) -> Iterator[Field]:
    """The ways in which `call`, the text of one call, may be meant."""
    before, _, rest = call.partition(_NAME)
    opening = rf"\s*{_pattern(before)}\s*(?P<name>[\w.:/-]+)"
    head, is_json, tail = call.partition(as_json(_CALL["function"]))
    if is_json and head.strip() and tail.strip():
        transform: Field = {"type": "function", "function": "{content}"}
        yield {"open_pattern": rf"\s*{_pattern(head)}", "close_pattern": _pattern(tail), "transform": transform}
    if listed := re.fullmatch(rf'(.*\S)\s*\[(\{{"name"|{_NAME}\().*\](.*)', call, re.DOTALL):
        transform = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
        each = {"transform": transform, "transform_each": True, "repeats": False}
        each["content"] = "python-call-list" if listed[2].startswith(_NAME) else "json"
        closing = _pattern(listed[3]) or f"(?={stop})"
        yield {"open_pattern": rf"\s*{_pattern(listed[1])}", "close_pattern": closing, **each}
    between, is_json, tail = rest.partition(as_json(_ARGUMENTS))
    if is_json:
        between = _pattern(between).replace(_NAME, r"[\w.:/-]+")
        closing = rf"{_pattern(tail)}(?={stop}|\s*{_pattern(before)})"
        yield {"open_pattern": opening + between, "close_pattern": closing, "transform": _AS_CALL}
    elif len(pieces := re.split("(?:key|value)7c1f[ab]", rest)) == 5:
        # Each argument stands between tags of its own.
        first, middle, separator, _, last = pieces
        key_tag = common_end(first, separator)
        value_end = common_start(separator, last)
        value_end = value_end[: value_end.find(">") + 1]
        key_tag = key_tag[key_tag.find("<") :]
        tags = rf"{_pattern(key_tag)}(?P<key>[^<>\n]+?){re.escape(middle)}(?P<value>.*?){re.escape(value_end)}"
        yield {
            "open_pattern": opening + _pattern(first.removesuffix(key_tag)),
            "close_pattern": _pattern(last.removeprefix(value_end)),
            "content": "xml-inline",
            "content_args": {"tag_pattern": tags, "value_parser": {"name": "text", "args": {"strip": False}}},
            "transform": _AS_CALL,
        }


def _parses_back(tokenizer: Any, description: Field, message: Message, prompt: str, answer: str) -> bool:
    try:
        parsed = tokenizer.parse_response(answer, description, prefix=prompt)
    except (ValueError, KeyError):
        return False
    if message is _TWO_CALLS:  # Some formats need the tool's schema to tell an object from its text.
        return [call["function"]["name"] for call in parsed.get("tool_calls", [])] == [_NAME, "look_up"]
    calls = [[call["function"] for call in turn.get("tool_calls", [])] for turn in (parsed, message)]
    return calls[0] == calls[1] and all(
        parsed.get(k, "") == message.get(k, "") for k in ("content", "reasoning_content")
    )


def _samples(info: ChatTemplateInfo) -> Iterator[tuple[Message, str, str]]:
    """Answers with their prompts and their texts. Those that the template cannot hold are left out."""
    render = TurnRenderer(info)
    chats = [[QUESTION, message] for message in (REPLY, _REASONED, _ONE_CALL, _TWO_CALLS)]
    for messages in (*chats, [QUESTION, CALLING, TOOL_RESULT, REPLY]):
        kwargs = dict.fromkeys(info.thinking_on, messages[-1] is _REASONED)
        with suppress(InputError):
            prompt, answer = render(Chat(messages, [], TOOLS, kwargs), len(messages) - 1)
            if messages[-1] is not _TWO_CALLS or "nested" in answer:
                yield messages[-1], prompt, answer


def _header(prompt: str) -> str:
    """The end of a prompt, from its last tag on and short of a thinking block."""
    text = _THINK_TAG.split(re.split(f"{QUESTION['content']}|{RESULT}", prompt)[-1])[0]
    return (last[0] if (last := _LAST_TAG.search(text)) else text).strip()


def response_template(tokenizer: Any, info: ChatTemplateInfo) -> Field | None:
    """None if the template writes its calls in a way that this cannot describe."""
    samples = list(_samples(info))
    headers = dict.fromkeys(_header(prompt) for _, prompt, _ in samples)
    if [message for message, _, _ in samples[:3]] != [REPLY, _REASONED, _ONE_CALL] or "" in headers:
        return None
    stop = any_of(info.stop_tokens).pattern
    reply, reasoned, call = (re.sub(f"(?:{stop})$", "", answer) for _, _, answer in samples[:3])
    thinking_prompt = samples[1][1]
    opening, _, rest = (thinking_prompt.rpartition(_header(thinking_prompt))[2] + reasoned).partition(THOUGHT)
    closing = rest.partition(MARK)[0]
    before_text, _, after_text = reply.partition(MARK)
    fields = {"content": {"close_pattern": r"\s*".join(["", *filter(None, [_pattern(after_text)]), f"(?:{stop})"])}}
    if _THINK_TAG.search(before_text):
        # A thinking block that the answer only closes is no part of the call.
        call = call.removeprefix(before_text)
    elif before_text.strip():
        # The text has a channel of its own.
        fields["content"]["open_pattern"] = _pattern(before_text)
        closing = closing.removesuffix(before_text)
    if opening.strip() and closing.strip():
        # Without thinking, some templates write only the closing tag.
        opens = _pattern(opening) + (f"|(?={_pattern(closing)})" if _THINK_TAG.search(closing) else "")
        fields["reasoning_content"] = {"open_pattern": opens, "close_pattern": _pattern(closing)}
    for field in _call_fields(call, stop):
        description = {
            "defaults": {"role": "assistant"},
            "start_anchor_pattern": "|".join(map(_pattern, headers)),
            "fields": fields | {"tool_calls": {"content": "json", "repeats": True} | field},
        }
        if all(_parses_back(tokenizer, description, *sample) for sample in samples):
            return description
    return None

"""Turns in any known spelling, rewritten in the one form that chat templates expect."""

from typing import Any

from scl_hf.errors import InputError
from scl_hf.lm.data.cells import as_text, first_value, with_folded_keys
from scl_hf.lm.data.content import Content, read_content, result_text
from scl_hf.lm.data.examples import Chat, Message
from scl_hf.lm.data.flags import is_learned
from scl_hf.lm.data.report import SKIPPED_TURNS
from scl_hf.lm.data.tools import Tool, link_results, read_calls

MAX_TURNS = 2_000

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_CONTENT_KEYS = ("content", "value", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def _read_content(turn: dict[str, Any], speaker: str, tools: list[Tool]) -> Content:
    value = first_value(turn, *_CONTENT_KEYS)
    if speaker in ("function_call", "tool_call"):
        return Content(calls=read_calls(value, tools))
    if _ROLES[speaker] == "tool" and turn.get("parts") is None:
        return Content(result_text(value))
    return read_content(value, tools)


def _read_turn(item: Any, tools: list[Tool]) -> tuple[list[Message], bool]:
    """Return a turn's messages, and whether its flags let it be learned."""
    if isinstance(item, str) and not item.lstrip().startswith("{"):
        raise InputError('it is bare text, with no speaker. Write it as {"role": "user", "content": ...}.')
    turn = with_folded_keys(item, "it")
    speaker = first_value(turn, "role", "from") or ("user" if "parts" in turn else None)
    if speaker is None or turn.keys().isdisjoint((*_CONTENT_KEYS, "tool_calls", "function_call")):
        raise InputError(f"it needs role and content (or from and value), but has {', '.join(turn) or 'no keys'}.")
    speaker = str(speaker).strip().lower()
    if speaker not in _ROLES:
        raise InputError(f"the role {speaker!r} is unknown. Use system, user, assistant or tool.")
    content = _read_content(turn, speaker, tools)
    message: Message = {"role": _ROLES[speaker], "content": content.text}
    if reasoning := content.reasoning or as_text(first_value(turn, *_REASONING_KEYS), "the reasoning"):
        message["reasoning_content"] = reasoning
    if calls := content.calls + read_calls(first_value(turn, "tool_calls", "function_call"), tools):
        message["tool_calls"] = calls
    message |= {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key) is not None}
    if message["role"] != "assistant":
        if calls or reasoning:
            raise InputError(f"only the assistant reasons and calls tools, but this is the {speaker}'s turn.")
        return [*content.results, message] if content.text or not content.results else content.results, True
    if content.results:
        raise InputError("a tool's result stands in the assistant's turn. Give it a turn of its own.")
    return [message], all(map(is_learned, [turn, *content.parts]))


def read_chat(turns: list[Any], tools: list[Tool], first_answer: int = 0) -> Chat:
    """The assistant's turns from `first_answer` on are the answers, unless they are flagged."""
    if len(turns) > MAX_TURNS:
        raise InputError(f"a chat may have at most {MAX_TURNS:,} turns, and this has {len(turns):,}. Split it.")
    chat = Chat([], [], tools)
    for index, item in enumerate(turns):
        try:
            messages, learned = _read_turn(item, tools)
        except InputError as error:
            raise InputError(f"turn {index + 1}: {error}") from None
        if messages[-1]["role"] == "assistant" and index >= first_answer:
            if learned:
                chat.answers.append(len(chat.messages))
            else:
                chat.events = [SKIPPED_TURNS]
        chat.messages += messages
    link_results(chat.messages)
    return chat

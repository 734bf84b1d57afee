"""OpenAI and ShareGPT turns, rewritten in the one form that chat templates expect."""

import json
from collections import deque
from typing import Any

from scl_hf.errors import InputError
from scl_hf.lm.data.cells import as_list, as_object, as_structure, as_text, is_missing
from scl_hf.lm.data.examples import Message

MAX_TURNS = 2_000

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def _first(values: dict[str, Any], *keys: str) -> Any:
    return next((values[key] for key in keys if values.get(key) is not None), None)


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = [as_object(tool, "a tool") for tool in as_list(value, "tools")]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _read_calls(value: Any) -> list[dict[str, Any]]:
    value = None if is_missing(value) else as_structure(value, "a tool call")
    calls = []
    for item in [value] if isinstance(value, dict) else as_list(value, "tool_calls"):
        call = as_object(item, "a tool call")
        function = as_object(call.get("function", call), "a tool call")
        if not (name := as_text(function.get("name"), "a tool's name")):
            raise InputError("a tool call has no name. Add one.")
        arguments = as_object(_first(function, "arguments", "parameters"), f"the argument list of {name}")
        calls.append({"id": call.get("id"), "type": "function", "function": {"name": name, "arguments": arguments}})
    return calls


def _read_content(content: Any) -> tuple[str, str, list[dict[str, Any]]]:
    """Return a turn's text, reasoning and tool calls."""
    if not isinstance(content, list | tuple):
        return as_text(content, "the content"), "", []
    text, reasoning, calls = "", "", []
    for item in content:
        part = item if isinstance(item, dict) else {"text": item}
        kind = part.get("type", "text")
        value = _first(part, "text", "value", "content", str(kind))
        if kind in _TEXT_PARTS and value is not None:
            text += as_text(value, "a text part")
        elif kind in ("reasoning", "thinking"):
            reasoning += as_text(value, "a reasoning part")
        elif kind == "tool_call":
            calls += _read_calls(value)
        else:
            raise InputError(f"a content part of type {kind!r} holds no text, and only text is learned. Remove it.")
    return text, reasoning, calls


def _result_as_content(result: Any) -> Any:
    """A tool may return an object or a list, which is not a list of content parts."""
    is_parts = isinstance(result, list) and result and all(isinstance(p, dict) and "type" in p for p in result)
    return json.dumps(result, ensure_ascii=False) if isinstance(result, dict | list) and not is_parts else result


def _read_turn(turn: dict[str, Any]) -> Message:
    speaker = _first(turn, "role", "from")
    if speaker is None or not turn.keys() & {"content", "value", "tool_calls", "function_call", "refusal"}:
        raise InputError(f"it needs role and content (or from and value), but has {', '.join(turn) or 'no keys'}.")
    speaker = str(speaker).strip().lower()
    if speaker not in _ROLES:
        raise InputError(f"the role {speaker!r} is unknown. Use system, user, assistant or tool.")
    content = _first(turn, "content", "value", "refusal")
    if speaker in ("function_call", "tool_call"):
        text, reasoning, calls = "", "", _read_calls(content)
    else:
        text, reasoning, calls = _read_content(_result_as_content(content) if _ROLES[speaker] == "tool" else content)
    message: Message = {"role": _ROLES[speaker], "content": text}
    if reasoning := reasoning or as_text(_first(turn, "reasoning_content", "reasoning", "thinking"), "the reasoning"):
        message["reasoning_content"] = reasoning
    if calls := calls + _read_calls(_first(turn, "tool_calls", "function_call")):
        message["tool_calls"] = calls
    return message | {key: turn[key] for key in ("name", "tool_call_id") if turn.get(key) is not None}


def _is_learned(turn: dict[str, Any]) -> bool:
    weight = _first(turn, "weight", "loss_weight", "loss", "train")
    if weight not in (None, 0, 1):
        raise InputError(f"the weight is {weight!r}. Use 1 to learn a turn and 0 to skip it.")
    return weight != 0


def _link_results(messages: list[Message]) -> None:
    """Some templates need each call's id, and the id and name again on its result; ShareGPT has neither."""
    waiting: deque[dict[str, Any]] = deque()
    count = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = deque(message["tool_calls"])
            for call in waiting:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def read_messages(turns: list[Any]) -> tuple[list[Message], list[int]]:
    """Return the messages, and the positions of the assistant's that carry weight."""
    if len(turns) > MAX_TURNS:
        raise InputError(f"a chat may have at most {MAX_TURNS:,} turns, and this has {len(turns):,}. Split it.")
    messages, answers = [], []
    for index, item in enumerate(turns):
        try:
            if isinstance(item, str) and not item.lstrip().startswith("{"):
                raise InputError('it is bare text, with no speaker. Write it as {"role": "user", "content": ...}.')
            turn = {str(key).strip().lower(): value for key, value in as_object(item, "it").items()}
            messages.append(_read_turn(turn))
            if messages[-1]["role"] == "assistant" and _is_learned(turn):
                answers.append(index)
        except InputError as error:
            raise InputError(f"turn {index + 1}: {error}") from None
    _link_results(messages)
    return messages, answers

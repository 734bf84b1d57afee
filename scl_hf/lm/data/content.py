"""A turn's content, which may be a list of parts as OpenAI, Anthropic, Gemini or Bedrock write them."""

from dataclasses import dataclass, field
from typing import Any

from scl_hf.errors import InputError
from scl_hf.lm.data.cells import as_object, as_text, first_value, with_folded_keys
from scl_hf.lm.data.examples import Message
from scl_hf.lm.data.tools import Tool, as_json, read_calls

# By a part's type, or its only key, without underscores.
_KINDS = {
    "text": ("text", "inputtext", "outputtext", "refusal"),
    "json": ("json",),
    "reasoning": ("reasoning", "thinking", "reasoningcontent"),
    "call": ("toolcall", "tooluse", "functioncall"),
    "result": ("toolresult", "functionresponse"),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    # Some formats put the results of tools inside the user's turn.
    results: list[Message] = field(default_factory=list)
    # With folded keys, for their flags.
    parts: list[dict[str, Any]] = field(default_factory=list)


def _is_part(item: Any) -> bool:
    kind = str(item.get("type")).replace("_", "") if isinstance(item, dict) else ""
    return kind in (*_KINDS["text"], "image", "imageurl", "inputimage")


def result_text(result: Any) -> str:
    """A tool may return an object or a list, which is not a list of parts."""
    if isinstance(result, dict) or (isinstance(result, list) and not (result and all(map(_is_part, result)))):
        return as_json(result)
    return read_content(result, []).text


def _read_result(result: dict[str, Any]) -> Message:
    is_bedrock = "tooluseid" in result
    value = first_value(result, "response", "content")
    message = {"role": "tool", "content": read_content(value, []).text if is_bedrock else result_text(value)}
    names = {"tool_call_id": first_value(result, "tooluseid", "tool_use_id", "id"), "name": result.get("name")}
    return message | {key: name for key, name in names.items() if name is not None}


def _add_part(content: Content, part: dict[str, Any], tools: list[Tool]) -> None:
    keys = [key for key, value in part.items() if value is not None]
    name = str(part.get("type") or next((key for key in keys if key.replace("_", "") in _KIND_OF), ", ".join(keys)))
    kind, value = _KIND_OF.get(name.replace("_", "")), first_value(part, name, "text", "value", "content")
    if kind == "reasoning" or (kind == "text" and part.get("thought") is True):
        if isinstance(value, dict):
            value = as_object(value.get("reasoningText"), "reasoningText").get("text")
        content.reasoning += as_text(value, "a reasoning part")
    elif kind == "text" and value is not None:
        content.text += as_text(value, "a text part")
    elif kind == "json":
        content.text += as_json(value)
    elif kind == "call":
        content.calls += read_calls(value or part, tools)
    elif kind == "result":
        content.results.append(_read_result(with_folded_keys(part.get(name), "a tool's result") or part))
    else:
        raise InputError(f"a content part of type {name!r} holds no text, and only text is learned. Remove it.")


def read_content(value: Any, tools: list[Tool]) -> Content:
    if not isinstance(value, list | tuple):
        return Content(as_text(value, "the content"))
    content = Content()
    for item in value:
        content.parts.append(with_folded_keys(item, "a part") if isinstance(item, dict) else {"text": item})
        _add_part(content, content.parts[-1], tools)
    return content

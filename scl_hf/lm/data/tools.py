"""Tools and calls as OpenAI, Anthropic, Gemini and Bedrock write them, in the form that chat templates expect."""

import json
from collections import deque
from itertools import chain
from typing import Any

from scl_hf.errors import InputError
from scl_hf.lm.data.cells import as_list, as_object, as_structure, as_text, first_value, is_missing
from scl_hf.lm.data.examples import Message

Tool = dict[str, Any]


def _without_nulls(schema: Any, are_names: bool = False) -> Any:
    """A table gives each tool the parameters of all the others, as nulls."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_nulls(value, key == "properties" and not are_names)
        for key, value in schema.items()
        if value is not None or (key in ("default", "const") and not are_names)
    }


def _function(declaration: dict[str, Any]) -> Tool:
    function = {key: value for key, value in declaration.items() if key not in ("type", "inputSchema", "input_schema")}
    if schema := as_object(first_value(declaration, "inputSchema", "input_schema"), "a tool's schema"):
        function["parameters"] = schema.get("json", schema)
    return {"type": "function", "function": function}


def read_tools(value: Any) -> list[Tool]:
    tools = []
    for item in as_list(value, "tools"):
        tool = _without_nulls(as_object(item, "a tool"))
        if "function" in tool:
            tools.append(tool)
        else:
            declarations = first_value(tool, "functionDeclarations", "function_declarations")
            declarations = as_list(declarations, "functionDeclarations") or [tool.get("toolSpec", tool)]
            tools += [_function(as_object(declaration, "a tool")) for declaration in declarations]
    return tools


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _is_nullable(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    choices = [choice for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for choice in schema[key]]
    by_type = schema.get("nullable") is True or "null" in str(schema.get("type")).lower()
    return (
        by_type or (isinstance(schema.get("enum"), list) and None in schema["enum"]) or any(map(_is_nullable, choices))
    )


def _declared(value: Any, schema: Any) -> Any:
    """A table also gives each call the arguments of all the others. A null stays only where the tool declares it.

    An optional argument that a call left out is a null too, and must not be learned as one that its type forbids.
    """
    if isinstance(value, list):
        return [_declared(item, _member(schema, "items")) for item in value]
    if not isinstance(value, dict):
        return value
    schemas = {key: _member(_member(schema, "properties"), key) for key in value}
    required = _member(schema, "required")
    meant = [key for key in value if _is_nullable(schemas[key]) or (isinstance(required, list) and key in required)]
    return {key: _declared(item, schemas[key]) for key, item in value.items() if item is not None or key in meant}


def _read_arguments(value: Any, name: str, tools: list[Tool]) -> dict[str, Any]:
    place = f"the argument list of {name}"
    if isinstance(value, str):
        if value and isinstance(inner := as_structure(value, place), str) and inner.lstrip().startswith("{"):
            raise InputError(f"{place} is encoded as JSON twice: {value:.60}. Call json.dumps on it once.")
        return as_object(value, place)
    functions = (tool["function"] for tool in tools if _member(tool["function"], "name") == name)
    return dict(_declared(as_object(value, place), _member(next(functions, None), "parameters")))


def read_calls(value: Any, tools: list[Tool]) -> list[dict[str, Any]]:
    value = None if is_missing(value) else as_structure(value, "a tool call")
    calls = []
    for item in [value] if isinstance(value, dict) else as_list(value, "tool_calls"):
        call = as_object(item, "a tool call")
        function = as_object(call.get("function") or call, "a tool call")
        if not (name := as_text(function.get("name"), "a tool's name")):
            raise InputError("a tool call has no name. Add one.")
        arguments = _read_arguments(first_value(function, "arguments", "parameters", "args", "input"), name, tools)
        identifier = as_text(first_value(call, "id", "toolUseId"), "a call's id")
        calls.append({"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}})
    return calls


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def link_results(messages: list[Message]) -> None:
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
            by_id = (call for call in waiting if call["id"] == message.get("tool_call_id"))
            by_name = (call for call in waiting if call["function"]["name"] == message.get("name"))
            call = next(chain(by_id, by_name, waiting))
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])

"""Turning what people type into the type that a recipe key has."""

import math
from collections import Counter
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class RecipeLoader(yaml.SafeLoader):
    """Leaves the top level's scalars as typed, since YAML would read `no` as false and `1.10` as 1.1."""

    def construct_document(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            counts = Counter(str(key.value) for key, _ in node.value)
            for key, value in reversed(node.value):
                if counts[str(key.value)] > 1:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if item.tag.rpartition(":")[2] in ("bool", "int", "float", "timestamp"):
                        item.tag = "tag:yaml.org,2002:str"
        return super().construct_document(node)


def convert(value: Any, kind: Any) -> Any:
    """Give `value` the type `kind`, or raise a ValueError that names what was expected."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        if NoneType in arguments and (value is None or value in ("null", "None")):
            return None
        expected = []
        # Text is the last resort, except that a word stays a word where a list is allowed too.
        listed = isinstance(value, list) or str(value).startswith("[")
        for choice in sorted(arguments, key=lambda x: (get_origin(x) is list and not listed, x is str)):
            try:
                return convert(value, choice)
            except ValueError as error:
                expected += [] if choice is NoneType else [str(error)]
        raise ValueError(" or ".join(expected))
    if origin in (list, dict):
        return _convert_collection(value, origin, arguments)
    if origin is Literal or (isinstance(kind, type) and issubclass(kind, Enum)):
        choices = arguments or [member.value for member in kind]
        if value not in choices:
            raise ValueError(f"one of {', '.join(map(str, choices))}")
        return value
    return value if kind is Any else _convert_scalar(value, kind)


def _convert_collection(value: Any, origin: type, arguments: tuple[Any, ...]) -> Any:
    expected = "a list" if origin is list else "a mapping such as {key: value}"
    if isinstance(value, str) and value.startswith("[" if origin is list else "{"):
        try:
            value = yaml.safe_load(value)
        except yaml.YAMLError:
            raise ValueError(expected) from None
    if origin is list and value is not None:
        items = value if isinstance(value, list) else [value]
        return [convert(item, arguments[0] if arguments else Any) for item in items]
    if not isinstance(value, origin):
        raise ValueError(expected)
    return {key: _number_if_scientific(item) for key, item in value.items()}  # type: ignore[attr-defined]


def _number_if_scientific(value: Any) -> Any:
    """YAML takes 1e-6, with no decimal point, for text."""
    try:
        return float(value) if isinstance(value, str) and "e-" in value.lower() else value
    except ValueError:
        return value


def _convert_scalar(value: Any, kind: type) -> Any:
    text = str(value).strip().lower()
    if kind is bool:
        if text not in BOOLEANS:
            raise ValueError("true or false")
        return BOOLEANS[text]
    if kind in (int, float):
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            raise ValueError("a whole number" if kind is int else "a number")
        return kind(number)
    if kind is not str or not isinstance(value, str | int | float):
        raise ValueError("text" if kind is str else f"a {kind.__name__}, which only Python can pass")
    return str(value)

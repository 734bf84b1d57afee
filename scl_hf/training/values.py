"""Turning what people type into the type that a key has."""

import functools
import operator
from collections import Counter
from contextlib import suppress
from enum import Enum
from itertools import chain
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

NULLS = ("null", "None")
MAX_DEPTH, MAX_VALUES = 20, 100_000
_TOO_DEEP = f"a value is nested more than {MAX_DEPTH} levels deep"
_LAX = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True, coerce_numbers_to_str=True, use_enum_values=True)
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


class TooLargeError(yaml.MarkedYAMLError):
    pass


class BoundedLoader(yaml.SafeLoader):
    """Refuses what is nested too deeply to work on, also by way of aliases, which can loop or multiply."""

    def get_single_node(self) -> yaml.Node | None:
        try:
            root = super().get_single_node()
        except RecursionError:
            raise TooLargeError(problem=_TOO_DEEP, problem_mark=self.get_mark()) from None
        pending = [(root, 0)] if root else []
        for node, depth in pending:
            if depth > MAX_DEPTH or len(pending) > MAX_VALUES:
                problem = _TOO_DEEP if depth > MAX_DEPTH else f"it holds more than {MAX_VALUES:,} values"
                raise TooLargeError(problem=problem, problem_mark=node.start_mark)
            if isinstance(node, yaml.CollectionNode):
                children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
                pending += [(child, depth + 1) for child in children]
        return root


class RecipeLoader(BoundedLoader):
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


def alternatives(kind: Any) -> dict[Any, Any]:
    """The types that `kind` allows, by their bare type: `list[str] | None` gives the keys `list` and `NoneType`."""
    choices = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    return {get_origin(choice) if get_origin(choice) in (list, dict) else choice: choice for choice in choices}


def convert(value: Any, kind: Any) -> Any:
    """Give `value` the type `kind`, or raise a ValueError that names what was expected."""
    choices = alternatives(kind)
    if any(map(_is_enum, choices)):
        choices.pop(str, None)  # Trainer takes text there only as the name of a member
    if NoneType in choices and value in NULLS:
        return None
    if isinstance(value, str) and {"[": list, "{": dict}.get(value[:1]) in choices:
        try:
            value = yaml.load(value, BoundedLoader)
        except TooLargeError as error:
            raise ValueError(f"simpler: {error.problem}") from None
        except yaml.YAMLError:
            pass  # text may begin with a bracket too
    if isinstance(value, dict):  # YAML takes 1e-6, with no decimal point, for text
        value = {key: _number(item) if "e-" in str(item).lower() else item for key, item in value.items()}
    # Text is the last resort. A single value stands for a list of one, and 1e3 for a whole number.
    ordered = functools.reduce(operator.or_, sorted(choices.values(), key=lambda choice: choice is str))
    if len(choices.keys() - {NoneType}) > 1:
        ordered = Annotated[ordered, Field(union_mode="left_to_right")]
    adapter = TypeAdapter(ordered, config=_LAX)
    for reading in (value, [value], _number(value)):
        with suppress(ValidationError):
            return adapter.validate_python(reading)
    raise ValueError(" or ".join(_described(choice) for choice in choices if choice is not NoneType))


def _is_enum(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Enum)


def _number(value: Any) -> Any:
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def _described(kind: Any) -> str:
    if get_origin(kind) is Literal or _is_enum(kind):
        return f"one of {', '.join(map(str, get_args(kind) or [member.value for member in kind]))}"
    return _NAMES.get(kind, "a mapping such as {key: value}" if kind is dict else "an object that only Python can pass")

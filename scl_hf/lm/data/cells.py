"""Reading one value of an example as text, as a list or as an object."""

import json
import math
from typing import Any

from scl_hf.data.columns import fold_name
from scl_hf.errors import InputError


def is_missing(value: Any) -> bool:
    """Null, or what pandas and CSV files put in its place."""
    return value is None or (isinstance(value, float) and math.isnan(value)) or (isinstance(value, str) and not value)


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, dict) and "0" in value:
        raise InputError(f"{name} holds a whole column. Save an array of rows, as pandas does with orient='records'.")
    if hasattr(value, "__len__"):
        raise InputError(f"{name} is a {type(value).__name__}, not text. Write it as one string.")
    return str(value)


def as_structure(value: Any, name: str) -> Any:
    """A table's cell holds lists and objects as JSON text."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        is_python = value.lstrip("[{").startswith("'")
        fix = "This is how Python prints it; write it with json.dumps." if is_python else "Correct it."
        raise InputError(f"{name} is not valid JSON: {value[:60]!r}. {fix}") from None


def as_list(value: Any, name: str) -> list[Any]:
    value = None if is_missing(value) else as_structure(value, name)
    if value is not None and not isinstance(value, list | tuple):
        raise InputError(f"{name} must be a list, but is {str(value)[:60]!r}.")
    return list(value or ())


def as_object(value: Any, name: str) -> dict[str, Any]:
    value = None if is_missing(value) else as_structure(value, name)
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{name} must be an object, {{...}}, but is {str(value)[:60]!r}.")
    return value or {}


def first_value(values: dict[str, Any], *keys: str) -> Any:
    return next((values[key] for key in keys if values.get(key) is not None), None)


def with_folded_keys(value: Any, name: str) -> dict[str, Any]:
    return {fold_name(str(key)): item for key, item in as_object(value, name).items()}

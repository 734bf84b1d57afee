"""What two texts, or two lists, share at either end."""

from typing import Any, TypeVar

Items = TypeVar("Items", str, list[Any])


def common_start(first: Items, second: Items) -> Items:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return first[: next(differences, len(second))]


def common_end(first: str, second: str) -> str:
    return common_start(first[::-1], second[::-1])[::-1]

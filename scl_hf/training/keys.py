"""Flat keys, from a recipe or from `--key value` words, and the dataclasses that they fill."""

import difflib
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from types import NoneType
from typing import Any, get_type_hints

from scl_hf.errors import InputError
from scl_hf.training.paths import expand
from scl_hf.training.values import NULLS, alternatives, convert

Given = dict[str, tuple[Any, str]]
"""Each key, with its value as it was typed and the place where it was."""

COMMAND_LINE = "the command line"
# Older names in transformers and datasets, and today's.
RENAMED = {
    "dataset_config_name": "dataset_config",
    "evaluation_strategy": "eval_strategy",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "test_split_size": "eval_size",
    "warmup_ratio": "warmup_steps",
}


def key_types(groups: Iterable[type]) -> dict[str, Any]:
    return {field.name: hints[field.name] for g in groups for hints in [get_type_hints(g)] for field in fields(g)}


def given_at(entries: Mapping[Any, Any], place: str) -> Given:
    names = (str(key).replace("-", "_") for key in entries)
    return {RENAMED.get(name, name): (value, place) for name, value in zip(names, entries.values(), strict=True)}


def split_words(words: Sequence[str], groups: Iterable[type] = ()) -> tuple[list[str], Given]:
    """The words that follow no key, and the keys: `--key value`, `--key=value`, `--key one two`, or a bare `--key`.

    A key of the dataclasses `groups` takes no more words than its type can hold.
    """
    types, free, entries = key_types(groups), list[str](), dict[str, list[str]]()
    key, values = "", free
    for word in words:
        if word.startswith("--"):
            key, *values = word.removeprefix("--").split("=", 1)
            entries[key := key.replace("-", "_")] = values
        else:
            (values if key not in types or _takes(types[key], values, word) else free).append(word)
    typed = {key: rest[0] if len(rest) == 1 else rest or "true" for key, rest in entries.items()}
    return free, given_at(typed, COMMAND_LINE)


def _takes(kind: Any, taken: list[str], word: str) -> bool:
    choices = alternatives(kind).keys() - {NoneType}
    return list in choices or (not taken and (choices != {bool} or word.lower() in ("true", "false")))


def command_line_keys(words: Sequence[str]) -> Given:
    free, given = split_words(words)
    if free:
        raise InputError(f"{free[0]} follows no key. Give it after its --key.")
    return given


def convert_keys(
    given: Given, groups: Sequence[type], folder: Path, kind: str, advice: str, problems: Iterable[str] = ()
) -> dict[str, Any]:
    """Give each value the type of its field in `groups`, or name every problem at once, after the known `problems`.

    `kind` and `advice` are for unknown keys, and `folder` is what `{recipe_dir}` stands for.
    """
    types, values, problems = key_types(groups), {}, list(problems)
    for key, (value, place) in given.items():
        if key not in types:
            known = [*types, *(old for old, new in RENAMED.items() if new in types)]
            close = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.7)
            hint = f"Did you mean {RENAMED.get(close[0], close[0])}?" if close else advice
            problems.append(f"{place}: {key} is not {kind}. {hint}".strip())
        elif value not in NULLS or NoneType in alternatives(types[key]):  # else null asks for the default
            try:
                # Trainer's `_kwargs` keys take text too, but only to read it as JSON.
                expected = dict[str, Any] | None if key.endswith("_kwargs") else types[key]
                values[key] = expand(convert(value, expected), folder)
            except ValueError as error:
                problems.append(f"{place}: {key} is {value!r:.100}, but must be {error}.")
    required = [f.name for g in groups for f in fields(g) if f.default is MISSING and f.default_factory is MISSING]
    unset = [name for name in required if given.get(name, (None,))[0] in NULLS or name not in given]
    refuse([*problems, *(f"{name} is missing. Add it, or pass --{name}." for name in unset)])
    return values


def refuse(problems: Sequence[str]) -> None:
    if problems:
        listed = "".join(f"\n- {problem}" for problem in problems)
        raise InputError(problems[0] if len(problems) == 1 else f"There are {len(problems)} problems:{listed}")


def build(group: Any, values: Mapping[str, Any]) -> Any:
    return group(**{field.name: values[field.name] for field in fields(group) if field.name in values})


def parse_options(group: type, given: Given) -> Any:
    """An instance of the dataclass `group`, from a command's keys."""
    return build(group, convert_keys(given, [group], Path(), "an option for this model", "--help lists them."))


def describe(*groups: type) -> str:
    """The keys of `groups`, as `--help` lists them."""
    lines = []
    for field in (field for group in groups for field in fields(group)):
        shown = isinstance(field.default, int | float | str) and not isinstance(field.default, bool)
        text = f"{field.metadata.get('help', '')} {f'Default: {field.default}.' * shown}".strip()
        lines.append(textwrap.fill(f"  --{field.name:<24} {text}", 110, subsequent_indent=" " * 29))
    return "\n".join(lines)

"""Reading a recipe: flat keys from a YAML file and from the command line."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, get_type_hints

import yaml
from peft import LoraConfig

from scl_hf.errors import InputError
from scl_hf.training.arguments import SCLTrainingArguments
from scl_hf.training.paths import expand
from scl_hf.training.registry import DEFAULT_TASK, get_task
from scl_hf.training.shipped import find_recipe
from scl_hf.training.task import Task
from scl_hf.training.values import RecipeLoader, convert

Given = dict[str, tuple[Any, str]]
"""Our name for each key, with its value and where it was given."""

# Older and TRL names, and ours.
RENAMED = {
    "dataset_config_name": "dataset_config",
    "evaluation_strategy": "eval_strategy",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "max_seq_length": "max_length",
    "streaming": "dataset_streaming",
    "test_split_size": "eval_size",
    "torch_dtype": "dtype",
    "warmup_ratio": "warmup_steps",
}
# TRL's keys for what is not a choice here, each with the values that ask for nothing else. None stands for any.
SETTLED: dict[str, tuple[str, ...] | None] = {
    "activation_offloading": ("false",),
    "dataset_kwargs": ("null", "none", "{}"),
    "eval_packing": None,
    "ignore_bias_buffers": ("false",),
    "lora_target_parameters": ("null", "none"),
    "lora_task_type": ("causal_lm",),
    "loss_type": ("nll", "chunked_nll"),
    "packing_strategy": ("bfd",),
    "pad_to_multiple_of": None,
    "pad_token": None,
    "padding_free": None,
    "remove_unused_columns": None,
    "router_aux_loss_coef": None,
    "shuffle_dataset": None,
    "truncation_mode": ("keep_start",),
}


@dataclass(kw_only=True)
class RunOptions:
    task: str = DEFAULT_TASK
    dry_run: bool = False
    overwrite_output_dir: bool = False


@dataclass(kw_only=True)
class PeftOptions:
    use_peft: bool = False
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.05
    lora_target_modules: list[str] | None = None  # every linear layer of the backbone
    lora_modules_to_save: list[str] | None = None
    use_rslora: bool = False
    use_dora: bool = False

    def config(self) -> LoraConfig | None:
        if not self.use_peft:
            return None
        targets = self.lora_target_modules
        pattern = targets is not None and len(targets) == 1 and not re.fullmatch(r"[\w.]+", targets[0])
        return LoraConfig(
            r=self.lora_r,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            target_modules=targets[0] if targets and pattern else targets,  # all-linear, or a regular expression
            modules_to_save=self.lora_modules_to_save,
            use_rslora=self.use_rslora,
            use_dora=self.use_dora,
        )


@dataclass
class Recipe:
    values: dict[str, Any]  # the keys that were given, with their values converted
    run: RunOptions
    task: Task
    options: Any  # the task's own
    peft: PeftOptions
    args: SCLTrainingArguments


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a path or a shipped recipe's name, then apply `--key value` words over it."""
    path = find_recipe(name)
    given = read_keys(path) | command_line_keys(overrides)
    given.setdefault("output_dir", (f"runs/{path.stem}", str(path)))
    task = get_task(str(given.get("task", (DEFAULT_TASK,))[0]))
    groups = (RunOptions, task.options, PeftOptions, task.arguments_class())
    values = convert_keys(given, groups, path.parent, "a recipe key", "`scl train --help` lists them.")
    try:
        run, options, peft, args = (build(group, values) for group in groups)
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from error
    if "use_peft" not in values and (stray := sorted(values.keys() & {field.name for field in fields(PeftOptions)})):
        raise InputError(f"{path}: {stray[0]} is set, but use_peft is not. Add use_peft: true, or false.")
    return Recipe(values, run, task, options, peft, args)


def read_keys(path: Path) -> Given:
    return _normalise(_read(path), str(path))


def command_line_keys(words: Sequence[str]) -> Given:
    return _normalise(_parse_overrides(words), "the command line")


def convert_keys(given: Given, groups: Sequence[type], folder: Path, kind: str, advice: str) -> dict[str, Any]:
    """Give each value the type of its field in the dataclasses `groups`. `kind` and `advice` are for unknown keys."""
    types = {field.name: hints[field.name] for g in groups for hints in [get_type_hints(g)] for field in fields(g)}
    values = {}
    for key, (value, place) in given.items():
        if key not in types:
            known = [*types, *(old for old, new in RENAMED.items() if new in types)]
            if close := difflib.get_close_matches(key.lower(), known, n=1):
                advice = f"Did you mean {RENAMED.get(close[0], close[0])}?"
            raise InputError(f"{place}: {key} is not {kind}. {advice}")
        try:
            values[key] = expand(convert(value, types[key]), folder)
        except ValueError as error:
            raise InputError(f"{place}: {key} is {value!r}, but must be {error}.") from None
    return values


def build(group: Any, values: dict[str, Any]) -> Any:
    for field in fields(group):
        if field.default is MISSING and field.default_factory is MISSING and values.get(field.name) is None:
            raise InputError(f"{field.name} is missing. Add it, or pass --{field.name}.")
    return group(**{field.name: values[field.name] for field in fields(group) if field.name in values})


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), RecipeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or "it is not UTF-8 text"
        raise InputError(f"{place}: {problem}. A recipe is YAML, one `key: value` a line.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no keys. A recipe is YAML, one `key: value` a line.")
    return content


def _parse_overrides(words: Sequence[str]) -> dict[str, Any]:
    """`--key value`, `--key=value`, `--key one two` for a list, and a bare `--key` for true."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            groups.append(word.removeprefix("--").split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise InputError(f"{word} follows no key. Give one recipe, then --key value.")
    return {key: rest[0] if len(rest) == 1 else rest or "true" for key, *rest in groups}


def _normalise(entries: dict[str, Any], place: str) -> Given:
    result = {}
    for key, value in entries.items():
        key = str(key).replace("-", "_")
        if key not in SETTLED:
            result[RENAMED.get(key, key)] = (value, place)
        elif (allowed := SETTLED[key]) and str(value).lower() not in allowed:
            raise InputError(f"{place}: {key} can only be {allowed[0]} here, not {value}. Remove it.")
    return result

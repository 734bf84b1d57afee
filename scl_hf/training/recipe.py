"""Reading a recipe: flat keys from a YAML file and from the command line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml
from peft import LoraConfig

from scl_hf.errors import InputError
from scl_hf.training.arguments import BaseTrainingArguments
from scl_hf.training.keys import Given, build, command_line_keys, convert_keys, given_at, key_types, refuse
from scl_hf.training.registry import default_task, get_task
from scl_hf.training.shipped import find_recipe
from scl_hf.training.task import Task
from scl_hf.training.values import RecipeLoader

# A run of format 1 stored these in its recipe, whether or not its task read them.
FORMAT_1_KEYS = {
    *("assistant_only_loss", "chat_template_path", "completion_only_loss", "dataset_columns", "dataset_num_proc"),
    *("dataset_text_field", "eos_token", "max_length", "model_init_kwargs", "packing", "denoising_steps"),
    *("head_learning_rate", "hint_dropout", "label_passes", "label_weight", "noise_schedule", "start_from_noise"),
}


@dataclass(kw_only=True)
class RunOptions:
    task: str = field(default_factory=default_task)
    dry_run: bool = False
    overwrite_output_dir: bool = False


@dataclass(kw_only=True)
class PeftOptions:
    use_peft: bool = False
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.05
    lora_target_modules: list[str] | None = None  # every linear layer of the backbone
    lora_target_parameters: list[str] | None = None  # with neither, also the stacked weights of experts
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
            target_parameters=self.lora_target_parameters,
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
    args: BaseTrainingArguments


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a path or a shipped recipe's name, then apply `--key value` words over it."""
    path = find_recipe(name)
    written, typed = read_keys(path), command_line_keys(overrides)
    task = get_task(str((written | typed).get("task", (default_task(),))[0]))
    groups = (RunOptions, task.options, PeftOptions, task.arguments_class)
    if written.keys() >= FORMAT_1_KEYS:
        written = {key: written[key] for key in written if key not in FORMAT_1_KEYS - key_types(groups).keys()}
    given, problems = task.translate_keys({"output_dir": (f"runs/{path.stem}", str(path))} | written | typed)
    if "use_peft" not in given and (stray := sorted(given.keys() & {field.name for field in fields(PeftOptions)})):
        problems.append(f"{path}: {stray[0]} is set, but use_peft is not. Add use_peft: true, or false.")
    values = convert_keys(given, groups, path.parent, "a recipe key", "`scl train --help` lists them.", problems)
    parts = []
    for group in groups:
        try:
            parts.append(build(group, values))
        except (ValueError, TypeError) as error:
            problems.append(f"{path}: {error}")
    refuse(problems)
    run, options, peft, args = parts
    return Recipe(values, run, task, options, peft, args)


def read_keys(path: Path) -> Given:
    try:
        content = yaml.load(path.read_bytes(), RecipeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or "it is not UTF-8 text"
        raise InputError(f"{place}: {problem}. A recipe is YAML, one `key: value` a line.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no keys. A recipe is YAML, one `key: value` a line.")
    return given_at(content, str(path))

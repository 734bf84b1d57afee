"""Finding out which task a trained model belongs to, and with which keys it was trained."""

import sys
from pathlib import Path

from transformers import CONFIG_MAPPING, MODEL_MAPPING, PreTrainedConfig
from transformers.utils import cached_file

from scl_hf.errors import InputError
from scl_hf.training.checkpoints import locate
from scl_hf.training.config import SCLModelConfig
from scl_hf.training.keys import Given
from scl_hf.training.output_folder import RECIPE
from scl_hf.training.recipe import read_keys
from scl_hf.training.registry import TASKS, default_task, get_task
from scl_hf.training.task import Task


def stored_keys(model: str) -> Given:
    """The recipe that `scl train` left with a model. A checkpoint has its run's."""
    folder = Path(name := locate(model))
    if folder.is_dir() and folder.name.startswith("checkpoint-") and (folder.parent / RECIPE).exists():
        name = str(folder.parent)
    path = cached_file(name, RECIPE, _raise_exceptions_for_missing_entries=False)
    if path is None:
        return {}
    keys, home = read_keys(Path(path)), Path(name if folder.is_dir() else Path(path).parent).resolve()
    module = str(keys.get("task", ("",))[0]).rpartition(":")[0]
    if module and any(Path(entry, *module.split(".")).resolve().is_relative_to(home) for entry in sys.path):
        raise InputError(f"{path} names the module {module} in the model's folder. If you trust it, move it out.")
    return keys


def open_task(model: str) -> Task:
    """The task of a folder or hub id."""
    name = stored_keys(model).get("task", (None,))[0] or _task_by_config(locate(model))
    return get_task(str(name or default_task()))


def _task_by_config(model: str) -> str | None:
    kind = PreTrainedConfig.get_config_dict(model)[0].get("model_type")
    if kind not in CONFIG_MAPPING:
        return None
    config = CONFIG_MAPPING[kind]
    if issubclass(config, SCLModelConfig) and config in MODEL_MAPPING:
        name: str | None = MODEL_MAPPING[config].task
        return name
    return next((name for name, entry in TASKS.items() if config in entry.stock_configs), None)

"""Understanding keys that were written for TRL, or for the scripts of alignment-handbook and open-r1 around it."""

import logging
import os
from importlib.util import find_spec
from typing import Any

from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from scl_hf.data.locations import listed
from scl_hf.training.keys import COMMAND_LINE, Given
from scl_hf.training.values import NULLS, convert

logger = logging.getLogger(__name__)

RENAMED_TRL_KEYS = {
    "hub_model_revision": "hub_revision",
    "max_seq_length": "max_length",
    "preprocessing_num_workers": "dataset_num_proc",
    "streaming": "dataset_streaming",
    "torch_dtype": "dtype",
}
# Keys for what is not a choice here, each with the values that ask for nothing else. None stands for any.
FIXED_TRL_KEYS: dict[str, tuple[str, ...] | None] = {
    "activation_offloading": ("false",),
    "dataset_kwargs": ("null", "none", "{}"),
    "ignore_bias_buffers": ("false",),
    "lora_task_type": ("causal_lm",),
    "loss_type": ("nll", "chunked_nll"),
    "pad_token": None,
    "remove_unused_columns": None,
    "save_safetensors": ("true",),
    "shuffle_dataset": None,
    "truncation_mode": ("keep_start",),
}
# They ask for a fused loss, less padding or a faster attention, all of which training has anyway.
SPEED_KEYS = (
    *("use_liger", "use_liger_kernel", "liger_kernel_config", "use_flash_attention_2"),
    *("padding_free", "pad_to_multiple_of", "eval_packing", "group_by_length"),
)
_FLASH = {"flash_attention_2": is_flash_attn_2_available, "flash_attention_3": is_flash_attn_3_available}
_MIXTURE_KEYS = {"datasets": "datasets", "test_split_size": "eval_size", "seed": "data_seed"}
_ENTRY_KEYS = {"id": "path", "config": "name"}
_LOGGER_MODULES = {"wandb": ["wandb"], "trackio": ["trackio"], "tensorboard": ["tensorboard", "tensorboardX"]}


def translate_arguments(given: Given) -> tuple[Given, list[str]]:
    """The keys under our names, and a message for each that asks for what we do not do."""
    ours, needless, problems = {}, [], []
    for key, (value, place) in given.items():
        if key in SPEED_KEYS or (key == "attn_implementation" and not _FLASH.get(str(value), lambda: True)()):
            needless += [] if str(value).lower() in ("false", "null", "none") else [key]
        elif key not in FIXED_TRL_KEYS:
            ours[RENAMED_TRL_KEYS.get(key, key)] = (value, place)
        elif (allowed := FIXED_TRL_KEYS[key]) and str(value).lower() not in allowed:
            problems.append(f"{place}: {key} can only be {allowed[0]} here, not {value}. Remove it.")
    if needless:
        logger.info("Not needed, since the loss is fused and attention has no padding: %s.", ", ".join(needless))
    return ours, problems


def translate_recipe(given: Given) -> tuple[Given, list[str]]:
    """As `translate_arguments`, for a recipe that was perhaps written for other data and another machine."""
    ours, problems = translate_arguments(given)
    mixture, place = ours.pop("dataset_mixture", (None, ""))
    name, name_place = ours.get("dataset_name", (None, ""))
    replaced = name_place == COMMAND_LINE != place and name not in NULLS
    if mixture is not None and mixture not in NULLS and not replaced:
        try:
            ours = {key: (value, place) for key, value in _mixture_keys(mixture).items()} | ours
        except ValueError:
            problems.append(
                f"{place}: dataset_mixture needs a list of datasets, each with an id. It may have a seed and a "
                "test_split_size too."
            )
    # A file has no configurations, so that key belongs to the data that it has replaced.
    if name and all(os.path.isfile(os.path.expanduser(str(path))) for path in listed(name)):
        ours.pop("dataset_config", None)
    if "report_to" in ours:
        ours["report_to"] = _installed_loggers(ours["report_to"][0]), ours["report_to"][1]
    return ours, problems


def _mixture_keys(typed: Any) -> dict[str, Any]:
    mixture = convert(typed, dict[str, Any])
    entries = convert(mixture.get("datasets"), list[dict[str, Any]])
    if mixture.keys() - _MIXTURE_KEYS.keys() or not all("id" in entry for entry in entries):
        raise ValueError
    mixture["datasets"] = [{_ENTRY_KEYS.get(key, key): value for key, value in entry.items()} for entry in entries]
    return {_MIXTURE_KEYS[key]: value for key, value in mixture.items()}


def _installed_loggers(typed: Any) -> Any:
    names = listed(typed)
    missing = [x for x in names if str(x) in _LOGGER_MODULES and not any(map(find_spec, _LOGGER_MODULES[x]))]
    if missing:
        logger.warning("Not installed, so the log goes to trainer_state.json and not to: %s.", ", ".join(missing))
    return [name for name in names if name not in missing] if missing else typed

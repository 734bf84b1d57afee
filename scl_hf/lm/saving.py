"""Format 2: a stock checkpoint or a plain adapter, with the head and its settings in the subfolder `scl/`.

Some servers load every safetensors file at the top of a folder, which is why the head is not there.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from scl_hf.compat.hub_files import find_file
from scl_hf.errors import InputError
from scl_hf.lm.backbone import is_multimodal, stop_tokens
from scl_hf.lm.config import SCLConfig
from scl_hf.training.config import SETTINGS

SETTINGS_FILE, HEAD_FILE = "scl/config.json", "scl/head.safetensors"
HEAD_PREFIX = "scl_head."
# What goes on with the head into further training.
HEAD_SETTINGS = (*SETTINGS, "hint_norm", "router_aux_loss_coef")
BASE_SETTINGS = ("backbone_name", "backbone_revision", "backbone_checksum")
PUSH_ARGUMENTS = {"repo_id", "commit_message", "create_pr", "private", "token"}
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass
class Origin:
    """What the backbone came with, and is saved with."""

    vocab_size: int
    pad_token_id: int | None
    stop_tokens: list[int]
    processor_files: dict[str, bytes] = field(default_factory=dict)
    keeps_embeddings: bool = False  # an adapter must hold them whole, since they have new rows that it does not train

    @classmethod
    def of(cls, backbone: PreTrainedModel) -> "Origin":
        text = backbone.config.get_text_config()
        return cls(text.vocab_size, getattr(text, "pad_token_id", None), stop_tokens(backbone.generation_config))


def processor_files(backbone: PreTrainedModel, **hub: Any) -> dict[str, bytes]:
    """No server opens a multimodal model without them."""
    if is_multimodal(backbone.config) and backbone.name_or_path:
        with suppress(OSError):  # a model that the caller built may have any name
            paths = (find_file(backbone.name_or_path, name, **hub) for name in PROCESSOR_FILES)
            return {path.name: path.read_bytes() for path in paths if path}
    return {}


def save_model(model: Any, folder: Path, state_dict: dict[str, Tensor], is_main_process: bool, **kwargs: Any) -> None:
    _record_special_tokens(model)
    weights = {name: weight for name, weight in state_dict.items() if not name.startswith(HEAD_PREFIX)}
    model.backbone.save_pretrained(folder, is_main_process, weights, **kwargs)
    if not is_main_process:
        return
    for name, content in model.origin.processor_files.items():
        (folder / name).write_bytes(content)
    if model.config.has_head:
        save_head(model, folder, state_dict)
    else:  # an earlier model's head would pass for this one's
        for name in (SETTINGS_FILE, HEAD_FILE):
            (folder / name).unlink(missing_ok=True)


def _record_special_tokens(model: Any) -> None:
    """Some servers read the stop tokens from `config.json` alone. Its `pad_token_id` freezes that token's embedding."""
    text, stops = model.config.get_text_config(), stop_tokens(model.generation_config)
    for config in (text, model.backbone.config):
        if stops and (config is text or stop_tokens(config)) and stop_tokens(config) != stops:
            config.eos_token_id = stops if len(stops) > 1 else stops[0]
    if getattr(text, "pad_token_id", None) in stops:
        text.pad_token_id = model.origin.pad_token_id


def save_head(model: Any, folder: Path, state_dict: dict[str, Tensor], **more: Any) -> None:
    """`state_dict` may be that of an adapter around the model. `more` is stored with the settings."""
    (folder / SETTINGS_FILE).parent.mkdir(parents=True, exist_ok=True)
    names = ("format_version", "has_head", *HEAD_SETTINGS, *BASE_SETTINGS)
    settings = {name: getattr(model.config, name) for name in names} | more
    (folder / SETTINGS_FILE).write_text(json.dumps(settings, indent=2) + "\n")
    if model.config.has_head:
        head = {name.rpartition(".")[2]: weight for name, weight in state_dict.items() if HEAD_PREFIX in name}
        save_file({name: weight.contiguous() for name, weight in head.items()}, folder / HEAD_FILE, {"format": "pt"})
    else:
        (folder / HEAD_FILE).unlink(missing_ok=True)


def stored_settings(name: str, **hub: Any) -> dict[str, Any] | None:
    """None for a model or an adapter that another tool wrote."""
    path = find_file(name, SETTINGS_FILE, **hub)
    if path is None:
        return None
    try:
        settings = dict(json.loads(path.read_bytes()))
        SCLConfig.check_format(settings["format_version"])
        missing = {"has_head", *HEAD_SETTINGS} - settings.keys()
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        missing = {"format_version"}
    if missing:
        raise InputError(f"{name}: {SETTINGS_FILE} is damaged, and lacks {min(missing)}. Copy or download it again.")
    return settings


def load_head(head: Any, name: str, **hub: Any) -> None:
    path = find_file(name, HEAD_FILE, **hub)
    if path is None:
        raise InputError(f"{name} has no {HEAD_FILE}. Copy or download it again, or use objective: supervised.")
    head.load_state_dict(load_file(path))


def load_checkpoint(model: Any, folder: Path) -> None:
    """Through `from_pretrained`, since the names and shapes of stored tensors are not always those in the model."""
    stored = type(model.backbone).from_pretrained(folder, dtype=model.backbone.dtype, use_safetensors=True)
    model.backbone.load_state_dict(stored.state_dict())
    if model.config.has_head:
        load_head(model.scl_head, str(folder))

"""Opening whatever a name points to (a stock model with or without a head, an adapter) as an `SCLForCausalLM`."""

import hashlib
import os
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_utils import is_fsdp_enabled, is_local_dist_rank_0
from transformers.utils import find_adapter_config_file

from scl_hf.drafter import Drafter
from scl_hf.errors import InputError
from scl_hf.lm import format1, saving
from scl_hf.lm.backbone import original
from scl_hf.lm.config import SCLConfig
from scl_hf.lm.kernels import enable_kernels
from scl_hf.training.checkpoints import locate
from scl_hf.training.config import settings_of
from scl_hf.training.paths import without_home
from scl_hf.training.sharding import gathered

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
OWN_FIELDS = {field.name for field in fields(SCLConfig)} - {field.name for field in fields(PreTrainedConfig)}
ADAPTER_SETTINGS = ("has_head", "backbone_checksum", "vocab_size", "dtype", "quantization_config")


def from_backbone(cls: Any, backbone: Any, **kwargs: Any) -> Any:
    settings = {name: kwargs.pop(name) for name in OWN_FIELDS & kwargs.keys()}
    if isinstance(backbone, str | os.PathLike):
        model = cls.from_pretrained(backbone, **{"dtype": torch.float32, "is_trainable": True, **kwargs})
    elif kwargs:
        raise InputError(f"{', '.join(kwargs)} cannot apply to a model that is already loaded. Pass its name instead.")
    elif isinstance(getattr(backbone, "config", None), SCLConfig):
        model = backbone
    elif isinstance(backbone, PreTrainedModel):
        if any(hasattr(type(module), "adapter_layer_names") for module in backbone.modules()):
            raise InputError("The model has adapter layers but is no PeftModel. Pass that, or the adapter's folder.")
        model = wrap(cls, backbone)
    elif hasattr(backbone, "get_base_model"):
        from scl_hf.lm.adapters import adopt_adapter  # serving a whole model does not import PEFT

        model = adopt_adapter(backbone, wrap(cls, backbone.get_base_model()))
    else:
        raise InputError(f"{type(backbone).__name__} is no model of transformers. Load it with AutoModelForCausalLM.")
    model.config.update(settings)
    settings_of(model.config)
    model.set_objective(model.config.objective)
    return model


def wrap(cls: Any, backbone: PreTrainedModel, **hub: Any) -> Any:
    """Put a loaded causal language model into `cls`, with no head yet, and record where its weights came from."""
    name = backbone.name_or_path
    model = cls(SCLConfig(has_head=False, name_or_path=name), backbone)
    model.origin.processor_files = saving.processor_files(backbone, **hub)
    model.config.backbone_name = (without_home(str(Path(name).resolve())) if os.path.isdir(name) else name) or None
    model.config.update({"backbone_revision": hub.get("revision"), "backbone_checksum": checksum(model)})
    # On CPUs with AVX-512 bf16, one evaluation would repack 4-bit weights, and every later gradient would be wrong.
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def from_pretrained(cls: Any, name: str | os.PathLike[str], **kwargs: Any) -> Any:
    name = os.fspath(name) if kwargs.get("subfolder") else locate(name)
    trainable, settings = kwargs.pop("is_trainable", False), {}
    with_drafter = kwargs.pop("drafter", not trainable)
    for set_by_auto_classes in ("adapter_kwargs", "_from_auto"):
        kwargs.pop(set_by_auto_classes, None)
    if isinstance(kwargs.get("config"), SCLConfig):  # an Auto class has read it, and put the caller's settings into it
        given = kwargs.pop("config")
        settings = {key: getattr(given, key) for key in saving.HEAD_SETTINGS}
        if not find_adapter_config_file(name, **_hub_arguments(kwargs)):
            kwargs["config"] = given.text_config
    settings |= {key: kwargs.pop(key) for key in saving.HEAD_SETTINGS if key in kwargs}
    kwargs.setdefault("use_safetensors", True)  # never unpickle unless asked
    hub = _hub_arguments(kwargs)
    if find_adapter_config_file(name, **hub):
        model = _from_adapter(cls, name, hub, trainable, {key: kwargs[key] for key in kwargs.keys() - hub.keys()})
    else:
        by_default = kwargs.get("use_kernels") is None and kwargs.get("kernel_config") is None
        model = _from_model(cls, name, hub, kwargs | ({"use_kernels": False} if by_default else {}))
        if by_default:
            enable_kernels(model.backbone)
    model.config.update(settings)
    settings_of(model.config)
    model.drafter = Drafter.of_model(name, **hub) if with_drafter else None
    return model


def _hub_arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in HUB_ARGUMENTS if kwargs.get(key) is not None}


def auto_class(config: PreTrainedConfig, name: str) -> Any:
    """A multimodal checkpoint loads whole, although `AutoModelForCausalLM` would take the text side of some."""
    if config.get_text_config() is not config and type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return AutoModelForMultimodalLM
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    raise InputError(f"{name} is a model of the type {config.model_type}, which is no causal language model.")


def _from_model(cls: Any, name: str, hub: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    kwargs = {"trust_remote_code": False} | kwargs
    if old := format1.stored_config(name, **hub):
        load = partial(AutoModelForCausalLM.from_pretrained, name, **{"config": old.text_config} | kwargs)
        model = wrap(cls, format1.load_backbone(load), **hub)
        format1.use_head(model, format1.head_weights(name, **hub))
        model.config.update({key: getattr(old, key) for key in saving.HEAD_SETTINGS})
        return model

    stored = saving.stored_settings(name, **hub)
    config = kwargs.get("config") or AutoConfig.from_pretrained(
        name, trust_remote_code=kwargs["trust_remote_code"], **hub
    )
    model = wrap(cls, auto_class(config, name).from_pretrained(name, **kwargs), **hub)
    _restore_head(model, stored, name, hub)
    return model


def _restore_head(model: Any, stored: dict[str, Any] | None, name: str, hub: dict[str, Any]) -> None:
    if stored is not None:
        model.config.update({key: stored[key] for key in saving.HEAD_SETTINGS})
    if model.config.format_version > 1:
        model.set_head(model.new_head() if stored and stored["has_head"] else None)
        if model.config.has_head:
            saving.load_head(model.scl_head, name, **hub)


def _from_adapter(cls: Any, name: str, hub: dict[str, Any], trainable: bool, kwargs: dict[str, Any]) -> Any:
    from peft import PeftConfig

    adapter = PeftConfig.from_pretrained(name, **hub)
    stored = saving.stored_settings(name, **hub)
    old = None if stored else format1.stored_config(name, **hub)
    base, revision = adapter.base_model_name_or_path, adapter.revision
    place = "base_model_name_or_path in its adapter_config.json"
    if old:
        stored = {key: getattr(old, key, None) for key in (*saving.HEAD_SETTINGS, *ADAPTER_SETTINGS)}
        base, revision, place = old.backbone_name, old.backbone_revision, "backbone_name in its config.json"
    if not base or (Path(base).expanduser().is_absolute() and not Path(base).expanduser().is_dir()):
        raise InputError(
            f"The adapter {name} needs its base model, {base or 'which has no name'}. "
            f"Set {place} to that model's folder or hub id."
        )
    kwargs = {key: value for key in ("dtype", "quantization_config") if stored and (value := stored.get(key))} | kwargs
    kwargs |= {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
    model = cls.from_pretrained(base, drafter=False, **kwargs, **({"revision": revision} if revision else {}))
    if stored:
        if len({stored.get("backbone_checksum"), model.config.backbone_checksum} - {None}) > 1:
            raise InputError(
                f"{base} no longer has the weights that the adapter {name} was trained on. "
                f"Set {place} to where they are."
            )
        if stored.get("vocab_size") not in (None, model.config.vocab_size):
            model.resize_token_embeddings(stored["vocab_size"], mean_resizing=False)  # the adapter holds their values
        model.origin.keeps_embeddings = bool(stored.get("keeps_embeddings"))
        model.generation_config = model.generation_config.from_pretrained(name, **hub)
    if old and old.has_head:
        format1.use_head(model)
    return _attach(model, adapter, stored, name, hub).train(trainable)


def _attach(model: Any, adapter: Any, stored: dict[str, Any] | None, name: str, hub: dict[str, Any]) -> Any:
    from scl_hf.lm.adapters import load_adapter

    _restore_head(model, stored, name, hub)
    if not model.config.has_head:
        model.config.objective = "supervised"
    return load_adapter(model, adapter, name, **hub)


def for_checkpoint(model: Any, folder: Path) -> Any:
    """A checkpoint of format 1 needs its own kind of head, and its own adapter. None if `model` fits as it is."""
    old = format1.stored_config(str(folder))
    if old is None or model.config.format_version == 1:
        return None
    stored = {key: getattr(old, key) for key in ("has_head", *saving.HEAD_SETTINGS)}
    is_adapter = hasattr(model, "peft_config")
    model = model.unload() if is_adapter else model
    if old.has_head:
        format1.use_head(model)
    model.config.update(stored)
    if not is_adapter:
        return model
    from peft import PeftConfig

    return _attach(model, PeftConfig.from_pretrained(str(folder)), stored, str(folder), {})


def checksum(model: Any) -> str | None:
    """A hash of a part of `lm_head`, which all training moves, and loading in bf16 or in 4 bits does not."""
    weight = original(model.get_output_embeddings()).weight
    exact = weight.dtype in (torch.bfloat16, torch.float32, torch.float64)
    if weight.is_meta or not exact or (is_fsdp_enabled() and not is_local_dist_rank_0()):
        return None
    with gathered(weight):
        return hashlib.sha256(weight.detach()[:256].bfloat16().float().cpu().numpy().tobytes()).hexdigest()[:16]

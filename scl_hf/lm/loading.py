"""Opening whatever a name points to (an SCL checkpoint, an adapter, a plain model) as an `SCLForCausalLM`."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import is_fsdp_enabled, is_local_dist_rank_0
from transformers.utils import CONFIG_NAME, cached_file, find_adapter_config_file

from scl_hf.errors import InputError
from scl_hf.lm.config import SCLConfig, check_architecture
from scl_hf.training.checkpoints import locate
from scl_hf.training.config import SETTINGS, settings_of
from scl_hf.training.paths import without_home
from scl_hf.training.sharding import gathered

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# What a quantised or dispatched backbone knows about itself, and Trainer and PEFT look for on the outermost model.
LOADING_ATTRIBUTES = (
    "generation_config",
    "hf_device_map",
    "hf_quantizer",
    "is_4bit_serializable",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "is_quantized",
    "quantization_method",
)
OWN_FIELDS = {field.name for field in fields(SCLConfig)} - {field.name for field in fields(PreTrainedConfig)}


def from_backbone(cls: Any, backbone: str | os.PathLike[str] | nn.Module, **kwargs: Any) -> Any:
    settings = {name: kwargs.pop(name) for name in OWN_FIELDS & kwargs.keys()}
    if not isinstance(backbone, nn.Module):
        model = cls.from_pretrained(backbone, **{"dtype": torch.float32, "is_trainable": True, **kwargs})
    elif kwargs:
        raise InputError(f"{', '.join(kwargs)} cannot apply to a model that is already loaded. Pass its name instead.")
    elif isinstance(getattr(backbone, "config", None), SCLConfig):
        model = backbone
    elif hasattr(backbone, "peft_config"):
        raise InputError(
            "The backbone already carries a PEFT adapter. Pass the plain model and give SCLTrainer a peft_config, "
            "or merge the adapter first."
        )
    else:
        model = wrap(cls, backbone)
    model.config.update(settings)
    settings_of(model.config)
    model.set_objective(model.config.objective)
    return model


def wrap(cls: Any, backbone: Any, revision: str | None = None) -> Any:
    """Put a loaded causal language model into `cls`, with no head yet."""
    text_config = backbone.config
    check_architecture(text_config)
    if not hasattr(backbone, "lm_head"):
        raise InputError(f"{type(backbone).__name__} has no lm_head. Load the model with AutoModelForCausalLM.")
    text_config.tie_word_embeddings = backbone.lm_head.weight is backbone.get_input_embeddings().weight
    config = SCLConfig(
        text_config=text_config,
        has_head=False,
        name_or_path=backbone.name_or_path,
        dtype=backbone.dtype,
        attn_implementation=text_config._attn_implementation,
    )
    if hasattr(text_config, "quantization_config"):
        config.quantization_config = text_config.quantization_config
    model = cls(config, backbone).train(backbone.training)
    for attribute in LOADING_ATTRIBUTES:
        if hasattr(backbone, attribute):
            setattr(model, attribute, getattr(backbone, attribute))
    _finish(model, backbone.name_or_path, revision)
    return model


def from_pretrained(
    cls: Any, load_checkpoint: Callable[..., Any], name: str | os.PathLike[str], **kwargs: Any
) -> PreTrainedModel:
    name = os.fspath(name) if kwargs.get("subfolder") else locate(name)
    trainable = kwargs.pop("is_trainable", False)
    for set_by_auto_classes in ("adapter_kwargs", "_from_auto"):
        kwargs.pop(set_by_auto_classes, None)
    kwargs.setdefault("use_safetensors", True)  # never unpickle unless asked
    hub = {key: kwargs[key] for key in HUB_ARGUMENTS if kwargs.get(key) is not None}
    if find_adapter_config_file(name, **hub):
        return _from_adapter(cls, name, hub, trainable, **{key: kwargs[key] for key in kwargs.keys() - hub.keys()})

    config = kwargs.get("config") or AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
    if not isinstance(config, SCLConfig):
        check_architecture(config)
        return wrap(cls, AutoModelForCausalLM.from_pretrained(name, **kwargs), hub.get("revision"))
    MODEL_MAPPING[type(config.text_config)]  # imported inside ZeRO-3's context, the class would stay patched
    loaded = load_checkpoint(name, **kwargs)
    _finish(loaded[0] if kwargs.get("output_loading_info") else loaded, name, hub.get("revision"))
    return loaded


def _from_adapter(cls: Any, name: str, hub: dict[str, Any], trainable: bool, **kwargs: Any) -> Any:
    from peft import PeftConfig

    from scl_hf.training.adapters import load_adapter

    adapter = PeftConfig.from_pretrained(name, **hub)
    saved = kwargs.pop("config", None)
    if not isinstance(saved, SCLConfig) and cached_file(
        name, CONFIG_NAME, _raise_exceptions_for_missing_entries=False, **hub
    ):
        saved = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
    if isinstance(saved, SCLConfig):
        base, revision = saved.backbone_name, saved.backbone_revision
        if quantization := getattr(saved, "quantization_config", None):
            kwargs.setdefault("quantization_config", quantization)
        kwargs.setdefault("dtype", saved.dtype)
    else:  # written by PEFT alone
        saved, base, revision = None, adapter.base_model_name_or_path, adapter.revision
    if not base or (Path(base).expanduser().is_absolute() and not Path(base).expanduser().is_dir()):
        raise InputError(
            f"The adapter {name} needs its base model, {base or 'which has no name'}. "
            "Set backbone_name in its config.json to that model's folder or hub id."
        )
    settings = {key: kwargs.pop(key) for key in SETTINGS.keys() & kwargs.keys()}
    shared = {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
    model = cls.from_pretrained(base, **shared, **kwargs, **({"revision": revision} if revision else {}))
    if "scl_head" in (adapter.modules_to_save or []):
        model.set_objective("scl")
    if not model.config.has_head:
        model.config.objective = "supervised"
    if saved is not None:
        if len({saved.backbone_checksum, model.config.backbone_checksum} - {None}) > 1:
            raise InputError(
                f"{base} no longer has the weights that the adapter {name} was trained on. "
                "Set backbone_name or backbone_revision in the adapter's config.json to where they are."
            )
        if saved.vocab_size != model.config.vocab_size:
            model.resize_token_embeddings(saved.vocab_size, mean_resizing=False)  # the adapter holds their values
        model.config.update({key: getattr(saved, key) for key in (*SETTINGS, "hint_norm")})
        model.generation_config = model.generation_config.from_pretrained(name, **hub)
    model.config.update(settings)
    return load_adapter(model, adapter, name, trainable=trainable, **hub)


def checksum(model: Any) -> str | None:
    """A hash of a part of `lm_head`, which all training moves, and loading in bf16 or in 4 bits does not."""
    weight = model.lm_head.weight
    if weight.is_meta or weight.dtype == torch.float16 or (is_fsdp_enabled() and not is_local_dist_rank_0()):
        return None
    with gathered(weight):
        return hashlib.sha256(weight.detach()[:256].bfloat16().float().cpu().numpy().tobytes()).hexdigest()[:16]


def _finish(model: Any, name: str, revision: str | None) -> None:
    """Record where the weights came from."""
    name = without_home(str(Path(name).resolve())) if name and os.path.isdir(name) else name
    origin = {"backbone_name": name or None, "backbone_revision": revision, "backbone_checksum": checksum(model)}
    model.config.update(origin)
    # On CPUs with AVX-512 bf16, one evaluation would repack 4-bit weights, and every later gradient would be wrong.
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False

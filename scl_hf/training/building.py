"""The model of a recipe whose keys are those of the model's config."""

from dataclasses import dataclass, fields
from typing import Any

from scl_hf.data.options import option
from scl_hf.errors import InputError
from scl_hf.training.checkpoints import locate


@dataclass(kw_only=True)
class ModelOptions:
    """A subclass's keys that the config has too go into the config, unless they are None."""

    model_name_or_path: str | None = option(None, "A trained model to go on from. Unset: a new one.")


def build_model(model_class: Any, options: ModelOptions, architecture: tuple[str, ...], **more: Any) -> Any:
    """`architecture` names the keys that a trained model cannot change. `more` is for a new model's config."""
    config_class = model_class.config_class
    names = {field.name for field in fields(options)} & {field.name for field in fields(config_class)}
    given = {name: value for name in sorted(names) if (value := getattr(options, name)) is not None}
    config = config_class(**given | more)
    if options.model_name_or_path is None:
        return model_class(config)
    source = locate(options.model_name_or_path)
    stored, _ = config_class.get_config_dict(source)
    if stored.get("model_type") != config.model_type:
        raise InputError(f"model_name_or_path: {source} is no {model_class.__name__}. Give one, or leave the key out.")
    for name in architecture:
        if name in given and given[name] != stored[name]:
            raise InputError(f"{name} is {given[name]}, but {source} has {stored[name]}. Pass --{name} null.")
    return model_class.from_pretrained(source, use_safetensors=True, **given)

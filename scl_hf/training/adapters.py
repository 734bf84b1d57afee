"""PEFT adapters that carry an SCL model's new modules and its config."""

import copy
import os
from collections.abc import Sequence
from typing import Any, Self

import torch
from huggingface_hub import create_repo
from peft import PeftConfig, PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME, ModulesToSaveWrapper
from torch import nn

from scl_hf.compat.hub_files import find_file
from scl_hf.compat.modules import view
from scl_hf.errors import InputError
from scl_hf.training.model import SCLPreTrainedModel
from scl_hf.training.paths import without_home

# Auto classes follow an adapter's base name, and would load the base without its new modules. So that name is the
# adapter's own repository, whose config.json leads to us, or else this, which fails with advice.
NO_PLAIN_BASE = "an SCL adapter: load it with scl_hf"


class SCLPeftModel(PeftModel):
    """A `PeftModel` that also saves the settings of the model inside it."""

    hub_model_id: str | None = None
    ties: Sequence[tuple[str, str]] = ()

    def record_ties(self) -> Self:
        """Note which weights are one. The model's own `tie_weights` does not know what PEFT has wrapped or copied."""
        first: dict[nn.Parameter, str] = {}
        names = [
            (name, first.setdefault(weight, name)) for name, weight in self.named_parameters(remove_duplicate=False)
        ]
        self.ties = [(name, source) for name, source in names if name != source]
        return self

    def tie_weights(self) -> None:
        for name, source in self.ties:
            module, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(module), attribute, self.get_parameter(source))

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        model, config = self.get_base_model(), self.active_peft_config
        kwargs.setdefault("save_embedding_layers", False)  # PEFT's own test for them asks the Hub at every save
        plain_base = without_home(model.name_or_path)
        config.base_model_name_or_path = (self.hub_model_id or NO_PLAIN_BASE) if model.new_modules() else plain_base
        super().save_pretrained(str(save_directory), **kwargs)
        if kwargs.get("is_main_process", True):
            model.config.save_pretrained(save_directory)
            if model.can_generate():
                model.generation_config.save_pretrained(save_directory)

    def create_or_update_model_card(self, output_dir: str) -> None:
        """Leave the card to the trainer. PEFT's is an empty form, and may name a local folder as the base."""

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, token: str | None = None, **kwargs: Any) -> Any:
        self.hub_model_id = create_repo(repo_id, private=private, token=token, exist_ok=True).repo_id
        return super().push_to_hub(self.hub_model_id, token=token, **kwargs)


def with_adapter(model: Any, config: PeftConfig | None) -> Any:
    """The model to train: with a new adapter if there is a `config`, else as it is."""
    refuse_second_adapter(model, config)
    if isinstance(model, PeftModel):
        return adopt_adapter(model)
    return model if config is None else add_adapter(model, config)


def refuse_second_adapter(model: Any, config: PeftConfig | None) -> None:
    if isinstance(model, PeftModel) and config is not None:
        raise InputError("The model is an adapter already. Leave out the PEFT settings to train it further.")


def refuse_virtual_tokens(config: PeftConfig) -> None:
    if config.is_prompt_learning:
        raise InputError(f"{type(config).__name__} adds virtual tokens, which the loss cannot place. Use LoRA.")


def require_safetensors(name: str, **hub: Any) -> None:
    if not find_file(name, SAFETENSORS_WEIGHTS_NAME, **hub):
        raise InputError(f"{name} has no {SAFETENSORS_WEIGHTS_NAME}, and pickled weights are not loaded. Convert them.")


def add_adapter(model: SCLPreTrainedModel, config: PeftConfig) -> SCLPeftModel:
    """Attach a new adapter. The model's new modules are trained whole and saved in it."""
    config = copy.deepcopy(config)
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or []), *model.new_modules()]))
    if hasattr(config, "target_modules") and not config.target_modules:
        config.target_modules = "all-linear"
    return attach_adapter(model, config)


def load_adapter(model: SCLPreTrainedModel, config: PeftConfig, name: str, *, trainable: bool, **hub: Any) -> Any:
    require_safetensors(name, **hub)
    config.inference_mode = False  # so that `requires_grad` marks the adapter, and it can be trained further
    adapted = attach_adapter(model, config)
    adapted.load_adapter(name, adapted.active_adapter, is_trainable=True, **hub)
    return adapted.train(trainable)


def adopt_adapter(adapted: PeftModel) -> SCLPeftModel:
    """Accept a PEFT model that the caller built, if it will save everything that training changes."""
    model = adapted.get_base_model()
    for name in model.new_modules():
        if not isinstance(model.get_submodule(name), ModulesToSaveWrapper):
            raise InputError(
                f"This adapter would neither train nor save {name}. Add it to modules_to_save, or give SCLTrainer "
                "the model without an adapter and a peft_config."
            )
    ours: SCLPeftModel = adapted if isinstance(adapted, SCLPeftModel) else view(adapted, {}, SCLPeftModel)
    return ours.record_ties()


def new_peft_model(model: nn.Module, config: PeftConfig) -> PeftModel:
    refuse_virtual_tokens(config)
    config.base_model_name_or_path = model.name_or_path or None
    try:
        return PeftModel(model, config)
    except ValueError as error:
        targets = getattr(config, "target_modules", None)
        raise InputError(f"An adapter on {targets} does not fit this model: {error}") from error


def attach_adapter(model: SCLPreTrainedModel, config: PeftConfig) -> SCLPeftModel:
    adapted = adopt_adapter(new_peft_model(model, config))
    for name in model.new_modules():
        model.get_submodule(name).modules_to_save.to(torch.promote_types(model.dtype, torch.float32))
    return adapted

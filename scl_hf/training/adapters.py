"""PEFT adapters that carry an SCL model's new modules and its config."""

import copy
import os
from typing import Any

import torch
from huggingface_hub import create_repo
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME, ModulesToSaveWrapper
from transformers.utils import cached_file

from scl_hf.errors import InputError
from scl_hf.training.model import SCLPreTrainedModel
from scl_hf.training.paths import without_home

# Auto classes follow an adapter's base name, and would load the backbone without the head. So that name is the
# adapter's own repository, whose config.json leads to us, or else this, which fails with advice.
NO_PLAIN_BASE = "an SCL adapter: load it with scl_hf.SCLForCausalLM"


class SCLPeftModel(PeftModel):
    """A `PeftModel` that also saves the settings of the model inside it."""

    hub_model_id: str | None = None

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        model, config = self.get_base_model(), self.active_peft_config
        # Embeddings that changed are in `modules_to_save`. PEFT's own test for them asks the Hub at every save.
        kwargs.setdefault("save_embedding_layers", False)
        plain_base = without_home(model.name_or_path)
        config.base_model_name_or_path = (self.hub_model_id or NO_PLAIN_BASE) if model.new_modules() else plain_base
        super().save_pretrained(str(save_directory), **kwargs)
        if kwargs.get("is_main_process", True):
            model.config.save_pretrained(save_directory, adapter=True)
            if model.can_generate():
                model.generation_config.save_pretrained(save_directory)

    def create_or_update_model_card(self, output_dir: str) -> None:
        """Leave the card to the trainer. PEFT's is an empty form, and may name a local folder as the base."""

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, token: str | None = None, **kwargs: Any) -> Any:
        self.hub_model_id = create_repo(repo_id, private=private, token=token, exist_ok=True).repo_id
        return super().push_to_hub(self.hub_model_id, token=token, **kwargs)


def with_adapter(model: Any, config: PeftConfig | None, also_train: list[str] | None = None) -> Any:
    """The model to train: with a new adapter if there is a `config`, else as it is."""
    if not isinstance(model, PeftModel):
        return model if config is None else add_adapter(model, config, also_train or [])
    if config is not None:
        raise InputError("The model is an adapter already. Leave out the PEFT settings to train it further.")
    return adopt_adapter(model)


def add_adapter(model: SCLPreTrainedModel, config: PeftConfig, also_train: list[str]) -> SCLPeftModel:
    """Attach a new adapter. The model's new modules, and those in `also_train`, are trained whole and saved in it."""
    if config.is_prompt_learning:
        raise InputError(
            f"{type(config).__name__} adds virtual tokens, which the padding-free loss cannot place. Use LoRA."
        )
    config = copy.deepcopy(config)
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or []), *model.new_modules(), *also_train]))
    embeddings = {"embed_tokens", "lm_head"}
    if getattr(model.config, "tie_word_embeddings", False) and embeddings & set(config.modules_to_save):
        config.modules_to_save = sorted(embeddings | set(config.modules_to_save))
    if hasattr(config, "target_modules") and not config.target_modules:
        config.target_modules = "all-linear"
    return attach_adapter(model, config)


def load_adapter(model: SCLPreTrainedModel, config: PeftConfig, name: str, *, trainable: bool, **hub: Any) -> Any:
    if not cached_file(name, SAFETENSORS_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False, **hub):
        raise InputError(f"{name} has no {SAFETENSORS_WEIGHTS_NAME}, and pickled weights are not loaded. Convert them.")
    config.inference_mode = False  # so that `requires_grad` marks the adapter, and it can be trained further
    adapted = attach_adapter(model, config)
    adapted.load_adapter(name, adapted.active_adapter, is_trainable=True, **hub)
    return adapted.train(trainable)


def adopt_adapter(model: PeftModel) -> SCLPeftModel:
    """Accept a PEFT model that the caller built, if it will save everything that training changes."""
    _check(model)
    model.__class__ = SCLPeftModel
    return model


def attach_adapter(model: SCLPreTrainedModel, config: PeftConfig) -> SCLPeftModel:
    config.base_model_name_or_path = model.name_or_path or None
    try:
        adapted = SCLPeftModel(model, config)
    except ValueError as error:
        targets = getattr(config, "target_modules", None)
        raise InputError(f"An adapter on {targets} does not fit this model: {error}") from error
    _check(adapted)
    for name in model.new_modules():
        model.get_submodule(name).modules_to_save.to(torch.promote_types(model.dtype, torch.float32))
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    if model.config.tie_word_embeddings and all(isinstance(x, ModulesToSaveWrapper) for x in (inputs, outputs)):
        # PEFT copies the two apart. Its own way to tie them would replace our `lm_head` with a plain one.
        name = adapted.active_adapter
        outputs.modules_to_save[name].weight = inputs.modules_to_save[name].weight
    return adapted


def _check(adapted: PeftModel) -> None:
    model = adapted.get_base_model()
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        raise InputError(
            "An adapter on lm_head would be skipped by the fused loss. "
            "Move lm_head from the target modules to the modules to save."
        )
    for name in model.new_modules():
        if not isinstance(model.get_submodule(name), ModulesToSaveWrapper):
            raise InputError(
                f"This adapter would neither train nor save {name}. Add it to modules_to_save, or give SCLTrainer "
                "the model without an adapter and a peft_config."
            )

"""Plain PEFT adapters on the backbone, with the head beside them."""

import copy
import logging
import os
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.utils import ModulesToSaveWrapper
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers.pytorch_utils import Conv1D

from scl_hf.compat.modules import view
from scl_hf.drafter import FOLDER
from scl_hf.errors import InputError
from scl_hf.lm import saving
from scl_hf.lm.backbone import embedding_layers, is_multimodal, name_of, original, text_side
from scl_hf.training import adapters
from scl_hf.training.adapters import SCLPeftModel
from scl_hf.training.paths import without_home
from scl_hf.training.sharding import gathered

logger = logging.getLogger(__name__)


class CausalLMAdapter(SCLPeftModel):
    """A `PeftModel` around an `SCLForCausalLM`. PEFT itself only ever adapts, saves and loads the backbone."""

    pushing = False
    hides_embeddings = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "drafter":  # `generate` is the wrapped model's
            self.get_base_model().drafter = value
        else:
            super().__setattr__(name, value)

    def prepare_for_fsdp(self, plugin: Any) -> None:
        model = self.get_base_model()
        if model.config.has_head and "FULL_STATE_DICT" not in str(plugin.state_dict_type):
            raise InputError(
                "An adapter's sharded checkpoint would lack the head. Set fsdp_state_dict_type: FULL_STATE_DICT."
            )
        # Accelerate does not see that embeddings with trainable tokens are tied, and would shard their weight twice.
        # If it finds none, they are sharded with the outermost module.
        self.hides_embeddings = _tied(model) and hasattr(model.get_input_embeddings(), "token_adapter")

    def get_input_embeddings(self) -> Any:
        hidden = self.hides_embeddings and not isinstance(self, FSDPModule)  # until it is sharded
        return None if hidden else self.get_base_model().get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return None if self.get_input_embeddings() is None else self.get_base_model().get_output_embeddings()

    def stock(self) -> PeftModel:
        """The same adapter around the backbone alone."""
        stock: PeftModel = view(self, {"base_model.model": self.get_base_model().backbone}, PeftModel)
        return stock

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        model, config, folder = self.get_base_model(), self.active_peft_config, Path(save_directory)
        # Stock loaders need a local base's whole path, and what is uploaded must not name its owner.
        base = model.config.backbone_name
        config.base_model_name_or_path = base and (without_home if self.pushing else os.path.expanduser)(base)
        config.revision = model.config.backbone_revision or config.revision
        # Without a task, PEFT records the base's class. The causal one may be the text side alone, named otherwise.
        config.task_type = None if is_multimodal(model.backbone.config) else "CAUSAL_LM"
        state_dict = kwargs.pop("state_dict", None)
        state_dict = self.state_dict() if state_dict is None else state_dict
        stock = view(self.stock(), {}, _Uncarded)
        # PEFT's own test for changed embeddings asks the Hub at every save.
        kwargs.setdefault("save_embedding_layers", model.origin.keeps_embeddings)
        stock.save_pretrained(str(folder), state_dict=state_dict, **kwargs)
        if kwargs.get("is_main_process", True):
            quantization: Any = getattr(model.backbone.config, "quantization_config", None)
            saving.save_head(
                model,
                folder,
                state_dict,
                vocab_size=model.config.vocab_size,
                keeps_embeddings=model.origin.keeps_embeddings,
                dtype=str(model.backbone.config.dtype or torch.float32).removeprefix("torch."),
                quantization_config=quantization.to_dict() if hasattr(quantization, "to_dict") else quantization,
            )
            model.generation_config.save_pretrained(folder)
            if model.drafter is not None:
                model.drafter.save_pretrained(folder / FOLDER)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        uploaded = view(self, {})
        uploaded.pushing = True
        return PeftModel.push_to_hub(uploaded, *args, **kwargs)

    def load_adapter(self, model_id: str | os.PathLike[str], adapter_name: str, **kwargs: Any) -> Any:
        """Trainer resumes through this, so the active adapter brings its head along."""
        model, result = self.get_base_model(), self.stock().load_adapter(model_id, adapter_name, **kwargs)
        model.follow_backbone()
        if model.config.has_head and adapter_name == self.active_adapter and Path(model_id, saving.HEAD_FILE).exists():
            saving.load_head(model.scl_head, str(model_id))
        return result

    def merge_and_unload(self, *args: Any, **kwargs: Any) -> Any:
        self.stock().merge_and_unload(*args, **kwargs)
        self.get_base_model().follow_backbone()
        return self.get_base_model()

    def unload(self) -> Any:
        self.stock().unload()
        self.get_base_model().follow_backbone()
        return self.get_base_model()


class _Uncarded(PeftModel):
    create_or_update_model_card = SCLPeftModel.create_or_update_model_card


def add_adapter(model: Any, config: PeftConfig) -> SCLPeftModel:
    """Attach a new adapter to an `SCLForCausalLM`."""
    adapters.refuse_virtual_tokens(config)
    config = copy.deepcopy(config)
    if hasattr(config, "target_modules") and config.target_modules in (None, "all-linear"):
        _target_everything(model.backbone, config)
    whole = list(getattr(config, "modules_to_save", None) or [])
    names = [name_of(layer, model) for layer in embedding_layers(model)]
    grown = model.config.format_version == 1 and model.config.vocab_size > model.origin.vocab_size
    if grown or (_tied(model) and any(name.endswith(tuple(whole)) for name in names)):
        whole += [name for name in names if not name.endswith(tuple(whole))]
    config.modules_to_save = list(dict.fromkeys(whole)) or None
    adapted = adapters.add_adapter(model, config) if model.config.format_version == 1 else attach_adapter(model, config)
    return _tie_copies(adapted)


def _target_everything(backbone: Any, config: Any) -> None:
    """Every linear layer of the text side, and the experts, whose weights are stacked in bare parameters."""
    text = {module for part in text_side(backbone) for module in part.modules()} - {backbone.get_output_embeddings()}
    layers, experts = [], []
    for name, module in backbone.named_modules():
        parent, _, last = name.rpartition(".")
        if module not in text or last in ("gate", "router") or parent.endswith(("gate", "router")):
            continue  # a router's choices stay as they were learned
        if "experts" in last:
            stacked = module.named_parameters(name, recurse=False)
            experts += [key for key, weight in stacked if len(getattr(weight, "ds_shape", weight.shape)) == 3]
        # A state-space layer's kernels read these weights without calling their modules.
        bypassed = last in ("out_proj", "dt_proj") and hasattr(backbone.get_submodule(parent), "conv1d")
        if isinstance(module, nn.Linear | Conv1D) and not bypassed:
            layers.append(name)
    config.target_modules = set(layers)
    if experts and hasattr(config, "target_parameters") and config.target_parameters is None and not config.use_dora:
        config.target_parameters = experts


def attach_adapter(model: Any, config: PeftConfig) -> SCLPeftModel:
    if model.config.format_version == 1:  # its head is a part of the adapter
        return adapters.attach_adapter(model, config)
    if getattr(config, "target_parameters", None) and config.lora_dropout:
        logger.warning("lora_dropout is 0, because PEFT has no dropout for bare parameters, such as the experts.")
        config.lora_dropout = 0.0
    return adopt_adapter(adapters.new_peft_model(model.backbone, config), model)


def load_adapter(model: Any, config: PeftConfig, name: str, **hub: Any) -> SCLPeftModel:
    adapters.require_safetensors(name, **hub)
    config.inference_mode = False  # so that `requires_grad` marks the adapter, and it can be trained further
    adapted = attach_adapter(model, config)
    adapted.load_adapter(name, adapted.active_adapter, is_trainable=True, **hub)
    return _tie_copies(adapted)


def adopt_adapter(adapted: PeftModel, model: Any = None) -> SCLPeftModel:
    """Accept a PEFT model that the caller built, around an `SCLForCausalLM` or around the backbone of `model`."""
    model = adapted.get_base_model() if model is None else model
    if isinstance(adapted, SCLPeftModel):
        return adapted
    if model.config.format_version == 1:
        return adapters.adopt_adapter(adapted)
    config = adapted.active_peft_config
    adapters.refuse_virtual_tokens(config)
    if getattr(config, "alora_invocation_tokens", None):
        raise InputError("Activated LoRA is not supported. Leave out alora_invocation_tokens.")
    model.follow_backbone()
    if isinstance(model.scl_head, ModulesToSaveWrapper):
        model.scl_head = model.scl_head.modules_to_save[adapted.active_adapter]
        config.modules_to_save = [name for name in config.modules_to_save if name != "scl_head"] or None
    if model.scl_head is not None:
        model.scl_head.requires_grad_(True).to(torch.promote_types(model.scl_head.down.dtype, torch.float32))
    ours: SCLPeftModel = view(adapted, {"base_model.model": model}, CausalLMAdapter)
    return ours.record_ties()


def _tied(model: Any) -> bool:
    inputs, outputs = map(original, embedding_layers(model))
    return inputs.weight is outputs.weight


def _tie_copies(adapted: SCLPeftModel) -> SCLPeftModel:
    """PEFT copies tied embeddings apart. Copies that are equal become one again; both are saved, for any loader."""
    model = adapted.get_base_model()
    wrappers = embedding_layers(model)
    if _tied(model) and all(isinstance(wrapper, ModulesToSaveWrapper) for wrapper in wrappers):
        inputs, outputs = (wrapper.modules_to_save[wrapper.active_adapters[0]] for wrapper in wrappers)
        with gathered(inputs.weight), gathered(outputs.weight):
            equal = inputs.weight.is_meta or torch.equal(inputs.weight, outputs.weight)
        if equal:
            outputs.weight = inputs.weight
    return adapted.record_ties()

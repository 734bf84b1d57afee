"""What trains in a classifier's place, where that is not the whole of it: its head, or a copy with an adapter."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.modeling_outputs import ImageClassifierOutput
from transformers.trainer_utils import TrainOutput

from scl_hf.compat.weight_loading import WeightLoadingTrainer
from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.features import Backbone
from scl_hf.training.adapters import new_peft_model

ADAPTER = "unmerged.safetensors"


class Head(nn.Module):
    """A classifier's own last layer, as a model of features."""

    main_input_name = "pixel_values"  # of which it gets none, so Trainer counts no operations

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.layer, self.config = backbone.head, backbone.classifier.config

    def forward(self, features: Tensor) -> ImageClassifierOutput:
        with torch.autocast(features.device.type, enabled=False):  # rounding would pass for inconsistency
            return ImageClassifierOutput(logits=self.layer(features.to(self.layer.weight)))


def adapted_copy(backbone: Backbone, config: PeftConfig) -> PeftModel:
    """A copy of the backbone with a new adapter, under the classifier's own head."""
    classifier, config = backbone.classifier, copy.deepcopy(config)
    model = copy.deepcopy(classifier, {id(backbone.head): nn.Identity(), id(classifier.config): classifier.config})
    of_the_head = {backbone.head_name, *backbone.head_name.split(".")}  # it trains in any case
    config.modules_to_save = [name for name in config.modules_to_save or [] if name not in of_the_head] or None
    if hasattr(config, "target_modules") and not config.target_modules:
        layers = dict(model.named_modules())
        convolutions = [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d) and layer.groups == 1]
        has_linear = any(isinstance(layer, nn.Linear) for layer in layers.values())
        config.target_modules = "all-linear" if has_linear else convolutions
    adapted = new_peft_model(model, config)
    if not hasattr(adapted.base_model, "merge_and_unload"):
        raise InputError(f"{type(config).__name__} cannot be merged into an ordinary classifier. Use LoRA.")
    model.set_submodule(backbone.head_name, backbone.head)
    return adapted


def changing_state(model: nn.Module) -> dict[str, Tensor]:
    """The weights that train, and the statistics."""
    state = model.state_dict(keep_vars=True)
    return {name: each for name, each in state.items() if each.requires_grad or not isinstance(each, nn.Parameter)}


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    copies = {name: value.detach().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
    save_file(copies, path, metadata)


class StudentTrainer(WeightLoadingTrainer):
    """`model` is the `student` inside the training loop, and the ordinary `classifier` outside it and on disk.

    Comes last among a trainer's bases, so that the others check and record the files of a classifier.
    """

    model: Any
    model_wrapped: Any
    classifier: Any
    student: Any
    adapted: PeftModel | None = None  # around the student

    def files_beside_the_model(self) -> dict[str, dict[str, Tensor]]:
        return {}

    @contextmanager
    def _as_model(self, model: nn.Module) -> Iterator[None]:
        before = self.model, self.model_wrapped
        if model is self.model:
            yield
            return
        self.model = self.model_wrapped = model
        try:
            yield
        finally:
            self.model, self.model_wrapped = before

    def _merge(self) -> None:
        if self.adapted is not None and self.model is self.student:
            self.classifier.load_state_dict(copy.deepcopy(self.adapted).merge_and_unload().state_dict())

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: Any) -> TrainOutput:
        with self._as_model(self.student):
            try:
                return super().train(resume_from_checkpoint, **kwargs)
            finally:
                self._merge()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        files = self.files_beside_the_model()
        if self.adapted is not None and self.model is self.student:  # a checkpoint
            files[ADAPTER] = changing_state(self.student)
        self._merge()
        with self._as_model(self.classifier):
            super().save_model(output_dir, _internal_call)
        for name, tensors in files.items() if self.args.should_save else ():
            save_tensors(tensors, Path(output_dir or str(self.args.output_dir), name))

    def load_weights(self, checkpoint: Path) -> bool:
        if isinstance(self.classifier, PeftModel):  # the caller's own, which is saved as an adapter
            return False
        if self.adapted is None:  # Trainer would skip each weight that transformers renames when it saves
            saved = type(self.classifier).from_pretrained(checkpoint, use_safetensors=True)
            self.classifier.load_state_dict(saved.state_dict())
            return True
        state = load_file(checkpoint / ADAPTER) if (checkpoint / ADAPTER).exists() else {}
        if state.keys() != changing_state(self.student).keys():
            raise InputError(f"{checkpoint} was not trained with this adapter. Give the same PEFT settings.")
        self.student.load_state_dict(state, strict=False)
        return True
